"""Which shares to prefer. Pure functions.

A policy gets each device's free IDs and how many of its IDs the container already has. It yields
device indexes, one for each share to take, and is not asked for more than there are.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

Policy = Callable[[Sequence[int], Sequence[int], int], Iterator[int]]


def choose(
    policy: str,
    owners: Mapping[str, int],
    available: Sequence[str],
    must_include: Sequence[str],
    size: int,
) -> list[str]:
    """`owners` maps each usable ID to its device's index, in the order of the list.

    IDs that it lacks come last: the kubelet may not have heard yet that they are unhealthy.
    """
    chosen = list(dict.fromkeys(must_include))
    candidates = set(available).difference(chosen)
    count = max(owners.values(), default=-1) + 1
    free: list[list[str]] = [[] for _ in range(count)]
    for each, owner in owners.items():
        if each in candidates:
            free[owner].append(each)
    held = [0] * count
    for each in chosen:
        if each in owners:
            held[owners[each]] += 1

    counts = [len(ids) for ids in free]
    wanted = max(0, min(size - len(chosen), sum(counts)))
    queues = [iter(ids) for ids in free]
    picks = itertools.islice(POLICIES[policy](counts, held, wanted), wanted)
    chosen += [next(queues[device]) for device in picks]
    return chosen + sorted(candidates.difference(owners))[: max(0, size - len(chosen))]


def _distinct(free: Sequence[int], held: Sequence[int], _: int) -> Iterator[int]:
    """A device that the container has least of."""
    return _lowest_first(held, free)


def _balanced(free: Sequence[int], _held: Sequence[int], _: int) -> Iterator[int]:
    """The device with the most free shares."""
    return _lowest_first([-count for count in free], free)


def _lowest_first(scores: Sequence[int], free: Sequence[int]) -> Iterator[int]:
    """Each share taken raises its device's score by one."""
    ladders = (
        zip(range(score, score + count), itertools.repeat(device))
        for device, (score, count) in enumerate(zip(scores, free, strict=True))
    )
    return (device for _, device in heapq.merge(*ladders))


def _packed(free: Sequence[int], held: Sequence[int], wanted: int) -> Iterator[int]:
    """The fewest devices, and of those the tightest fit."""
    # What the container already has costs no further device.
    for owned in (True, False):
        devices = [d for d, count in enumerate(free) if count and bool(held[d]) == owned]
        devices.sort(key=lambda d: (free[d], -d))
        while devices and wanted:
            if free[devices[-1]] >= wanted:
                device = min((d for d in devices if free[d] >= wanted), key=lambda d: (free[d], d))
            else:
                device = devices.pop()
            taken = min(free[device], wanted)
            wanted -= taken
            yield from itertools.repeat(device, taken)


POLICIES: Mapping[str, Policy] = {"none": _distinct, "balanced": _balanced, "packed": _packed}
