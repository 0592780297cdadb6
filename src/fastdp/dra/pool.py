"""A driver's devices under their DRA names, from all of its resources."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fastdp.allocations.offer import Offer
from fastdp.inventory.inventory import Snapshot
from fastdp.inventory.kind import Item
from fastdp.model import Fault


class Entry(NamedTuple):
    offer: Offer
    item: Item
    faults: tuple[Fault, ...]


class Pool:
    def __init__(self, offers: Callable[[], Sequence[Offer]]) -> None:
        self.offers = offers
        self._named: dict[str, tuple[tuple[Item, ...], list[tuple[str, Item]]]] = {}
        self._latest: tuple[list[tuple[Offer, Snapshot]], dict[str, Entry]] = [], {}

    def entries(self) -> Mapping[str, Entry]:
        snapshots = [(offer, offer.inventory.snapshot) for offer in self.offers()]
        earlier, entries = self._latest
        if [id(each) for _, each in earlier] == [id(each) for _, each in snapshots]:
            return entries
        entries = {}
        for offer, (_, _, items, faults) in snapshots:
            known = self._named.get(offer.name)
            if not known or known[0] is not items:
                named = [(name, item) for item in items for name in item.dra_names()]
                known = self._named[offer.name] = items, named
            for name, item in known[1]:
                entries[name] = Entry(offer, item, faults.get(item.unit.name, ()))
        self._latest = snapshots, entries
        return entries
