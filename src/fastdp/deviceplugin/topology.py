"""Which devices are closest to each other. Pure functions."""

from collections import Counter
from collections.abc import Sequence

Place = tuple[object, ...]
"""A device's NUMA node, then its PCI root and each bridge on the way down to it."""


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
