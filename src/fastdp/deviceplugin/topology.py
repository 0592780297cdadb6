"""Which devices are closest to each other. Pure functions."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

Place = tuple[object, ...]
"""A device's NUMA node, then its PCI root and each bridge on the way down to it."""

Scores = Mapping[tuple[int, int], int]
"""How well each pair of devices is connected, for hardware that says so. Higher is better."""

Taken = tuple[tuple[int, int], ...]
"""Groups of devices, each with how many to take from it."""

_MAX_SETS = 20_000  # The search stops here. Sixteen GPUs have fewer sets of any size.


def best_connected(
    scores: Scores, candidates: Sequence[int], held: Sequence[int], count: int
) -> list[int]:
    """`count` devices, those held among them, with the highest sum of pair scores."""
    others = [device for device in candidates if device not in held]
    groups = _interchangeable(scores, others, held)
    between = [[scores.get((a[0], b[-1]), 0) for b in groups] for a in groups]
    to_held = [sum(scores.get((group[0], each), 0) for each in held) for group in groups]
    to_others = [sum(scores.get((group[0], each), 0) for each in others) for group in groups]

    def merit(taken: Taken) -> tuple[int, int]:
        inside = sum(n * to_held[g] + math.comb(n, 2) * between[g][g] for g, n in taken)
        inside += sum(m * n * between[g][h] for (g, m), (h, n) in itertools.combinations(taken, 2))
        # Of two equal sets, take the one that leaves the better connections for the next pod.
        return inside, -sum(n * to_others[g] for g, n in taken)

    sets = _sets(list(map(len, groups)), min(count - len(held), len(others)))
    best = max(itertools.islice(sets, _MAX_SETS), key=merit)
    return [*held, *(device for g, n in best for device in groups[g][:n])]


def _interchangeable(
    scores: Scores, devices: Sequence[int], held: Sequence[int]
) -> list[list[int]]:
    """Groups those that are each other's best match and alike to the rest, as partitions are."""

    def are_twins(a: int, b: int) -> bool:
        rest = (each for each in (*devices, *held) if each not in (a, b))
        together = scores.get((a, b), 0)
        return all(together >= scores.get((a, c), 0) == scores.get((b, c), 0) for c in rest)

    groups: list[list[int]] = []
    for device in devices:
        if group := next((each for each in groups if are_twins(each[0], device)), None):
            group.append(device)
        else:
            groups.append([device])
    return groups


def _sets(
    sizes: Sequence[int], wanted: int, at: int = 0, may_split: bool = True
) -> Iterator[Taken]:
    """Those that take whole groups and a part of at most one. A best set is always among them."""
    if not wanted:
        yield ()
    elif sum(sizes[at:]) >= wanted:
        for count in range(min(sizes[at], wanted), -1, -1):
            if (is_whole := count in (0, sizes[at])) or may_split:
                for rest in _sets(sizes, wanted - count, at + 1, may_split and is_whole):
                    yield ((at, count), *rest) if count else rest


def closest_first(
    places: Sequence[Place], candidates: Sequence[int], held: Sequence[int], count: int
) -> list[int]:
    """Every device, ordered so that the first `count` candidates share the smallest subtree."""
    below = Counter(prefix for device in candidates for prefix in _prefixes(places[device]))

    def promise(device: int) -> tuple[int, int, list[int]]:
        sizes = [below[prefix] for prefix in _prefixes(places[device])]
        depth = max(level for level, size in enumerate(sizes) if size >= count or not level)
        # The deepest subtree that has enough; of those the smallest, to keep larger ones whole.
        return depth, -sizes[depth], sizes[depth:]

    seeds = held or [max(candidates, key=promise)]
    near = {prefix for seed in seeds for prefix in _prefixes(places[seed])}

    def distance(device: int) -> tuple[int, list[int]]:
        prefixes = _prefixes(places[device])
        return -sum(prefix in near for prefix in prefixes), [-below[each] for each in prefixes]

    return sorted(range(len(places)), key=distance)


def _prefixes(place: Place) -> list[Place]:
    return [place[:length] for length in range(len(place) + 1)]
