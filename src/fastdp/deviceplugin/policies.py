"""Which shares to prefer.

A built-in policy gets each device's free IDs and how many of its IDs the container already has. It
yields device indexes, one for each share to take, and is not asked for more than there are.
"""

import bisect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fastdp.deviceplugin.topology import Place, Scores, best_connected, closest_first
from fastdp.model import PolicyFunction
from fastdp.runtime.calls import Call

log = logging.getLogger(__name__)

_USER_TIMEOUT = 5.0  # Seconds. The kubelet admits no other pod while it waits for a policy.
_SEARCHED = 8  # `packed` searches for this many devices; any more are simply the emptiest

Policy = Callable[[Sequence[int], Sequence[int], int], Iterator[int]]


def choose(
    policy: str | PolicyFunction,
    owners: Mapping[str, int],
    available: Sequence[str],
    must_include: Sequence[str],
    size: int,
    places: Sequence[Place],
    scores: Scores | None = None,
) -> list[str]:
    """`owners` maps each usable ID to its device's index, in the order of the list.

    IDs that it lacks come last: the kubelet may not have heard yet that they are unhealthy.
    """
    chosen = list(dict.fromkeys(must_include))
    if not isinstance(policy, str):
        # The default policy makes up for whatever the user's function leaves open.
        chosen = _ask(policy, owners, available, chosen, size)
        policy = "none"
    # A set of the available IDs would keep a copy of each, and there may be 160,000.
    unavailable, unknown = dict(owners), set()
    for each in available:
        if each in owners:
            unavailable.pop(each, None)
        else:
            unknown.add(each)
    unavailable.update(dict.fromkeys(chosen, 0))
    count = len(places)
    free: list[list[str]] = [[] for _ in range(count)]
    for each, owner in owners.items():
        if each not in unavailable:
            free[owner].append(each)
    held = [0] * count
    for each in chosen:
        if each in owners:
            held[owners[each]] += 1

    counts = [len(ids) for ids in free]
    wanted = max(0, min(size - len(chosen), sum(counts)))
    queues = [iter(ids) for ids in free]
    picks = _pick(policy, counts, held, wanted, places, scores)
    chosen += [next(queues[device]) for device in picks]
    return chosen + sorted(unknown.difference(chosen))[: max(0, size - len(chosen))]


def _ask(
    policy: PolicyFunction,
    owners: Iterable[str],
    available: Sequence[str],
    needed: list[str],
    size: int,
) -> list[str]:
    """The IDs that must be included, then those of a user's choices that are usable."""
    offered = set(available)
    usable = [each for each in owners if each in offered]
    offered.intersection_update(usable)
    try:
        call = Call(lambda: list(policy(usable, list(needed), size)), _USER_TIMEOUT)
        preferred = [each for each in call.answer() if each in offered]
    except Exception as error:
        log.warning("the allocation policy failed, so the default one chooses: %r", error)
        preferred = []
    return list(dict.fromkeys([*needed, *preferred]))[: max(size, len(needed))]


def _pick(
    policy: str,
    free: Sequence[int],
    held: Sequence[int],
    wanted: int,
    places: Sequence[Place],
    scores: Scores | None,
) -> list[int]:
    """Policies break ties by order, so a second run, closest first, settles them by topology."""

    def run(order: Sequence[int]) -> list[int]:
        picks = POLICIES[policy]([free[d] for d in order], [held[d] for d in order], wanted)
        return [order[index] for index in itertools.islice(picks, wanted)]

    def worth(device: int) -> int:
        return 0 if policy == "none" else free[device]

    picks = run(range(len(free)))
    used = {*picks, *(device for device, count in enumerate(held) if count)}
    alike = set(map(worth, picks))
    tied = [device for device, count in enumerate(free) if count and worth(device) in alike]
    spare = {worth(device) for device in tied if device not in used}
    # The policy leaves no choice of a device that has no equal to stand in for it.
    fixed = sorted(device for device in used if held[device] or worth(device) not in spare)
    if len(fixed) == len(used) or not (scores or len(used) > 1):
        return picks
    if scores:
        best = best_connected(scores, tied, fixed, len(used))
        return run([*best, *(device for device in range(len(free)) if device not in best)])
    return run(closest_first(places, tied, fixed, len(used)))


def _distinct(free: Sequence[int], held: Sequence[int], wanted: int) -> Iterator[int]:
    """A device that the container has least of."""
    return _lowest_first(held, free, wanted, lambda _: 0)


def _distributed(free: Sequence[int], held: Sequence[int], wanted: int) -> Iterator[int]:
    """Of the devices that the container has least of, the one with the most free shares."""
    return _lowest_first(held, free, wanted, lambda device: -free[device])


def _balanced(free: Sequence[int], held: Sequence[int], wanted: int) -> Iterator[int]:
    """Of the devices with the most free shares, the one that the container has least of."""
    return _lowest_first([-count for count in free], free, wanted, lambda d: held[d] + free[d])


def _lowest_first(
    scores: Sequence[int], free: Sequence[int], wanted: int, tie: Callable[[int], int]
) -> Iterator[int]:
    """Each share taken raises its device's score by one."""
    by_score = defaultdict(list)
    for device in sorted(range(len(free)), key=tie):
        for score in range(scores[device], scores[device] + min(free[device], wanted)):
            by_score[score].append(device)
    return (device for score in sorted(by_score) for device in by_score[score])


def _packed(free: Sequence[int], held: Sequence[int], wanted: int) -> Iterator[int]:
    """The fewest devices, and of those the tightest fit."""
    for owned in (True, False):  # Devices that the container already has come first.
        devices = [d for d, count in enumerate(free) if count and bool(held[d]) == owned]
        devices.sort(key=lambda device: -free[device])
        totals = list(itertools.accumulate(free[device] for device in devices))
        needed = bisect.bisect_left(totals, wanted) + 1
        if wanted and needed <= len(devices):
            fixed = max(0, needed - _SEARCHED)
            rest = wanted - (totals[fixed - 1] if fixed else 0)
            devices[fixed:] = _tightest(free, devices[fixed:], needed - fixed, rest)
        for device in devices:
            taken = min(free[device], wanted)
            wanted -= taken
            yield from itertools.repeat(device, taken)


def _tightest(free: Sequence[int], devices: Sequence[int], count: int, wanted: int) -> list[int]:
    """The `count` devices whose free shares add up to the least that is enough."""
    # Bit s of sums[i][k] says that k of the first i devices have s free shares between them.
    sums = [[1] + [0] * count]
    for device in devices:
        last = sums[-1]
        sums.append([1] + [last[k + 1] | last[k] << free[device] for k in range(count)])
    total = next(s for s in itertools.count(wanted) if sums[-1][count] >> s & 1)
    chosen: list[int] = []
    for index in reversed(range(len(devices))):
        if not sums[index][count - len(chosen)] >> total & 1:
            chosen.append(devices[index])
            total -= free[devices[index]]
    return chosen[::-1]


POLICIES: Mapping[str, Policy] = {
    "none": _distinct,
    "balanced": _balanced,
    "packed": _packed,
    "distributed": _distributed,
}
