"""The state of the whole node at one moment. The reconciler makes it, and all others read it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastdp.inventory.kind import Item
from fastdp.inventory.placement import NOTHING, Placement, as_seen_by
from fastdp.inventory.terms import Allocation, Terms
from fastdp.model import NO_FAULTS, Fault, Faults, is_lost

ORIGINS = ("scan", "device", "health", "extra", "heal", "cordon", "annotation")
"""Where faults come from. A device's faults keep this order, and the first names a DRA taint."""


class Reservation(NamedTuple):
    """Terms that were on offer until lately, so that a pod may hold them unseen."""

    until: float  # A reading that begins after this moment shows every such pod.
    is_elsewhere: bool = False  # Another instance of fastdp offers them.


class Wait(NamedTuple):
    """Why a device is withheld."""

    reason: str
    allocations: Sequence[Allocation]
    reservations: Mapping[Terms, Reservation]
    is_brief: bool  # It ends with the next look at the kubelet's records, so it is no news.

    def terms(self) -> list[Terms]:
        return [*self.reservations, *(each.terms for each in self.allocations)]


class Listed(NamedTuple):
    """IDs in a device plugin's list that share one health."""

    key: str
    ids: Sequence[str]
    numa_node: int | None
    is_held: bool = (
        False  # They are listed only for their holders, who keep them if work can go on.
    )
    lingers: bool = True  # They stay listed for a while when the device is lost.


class Snapshot(NamedTuple):
    placement: Placement = NOTHING
    causes: Mapping[str, Faults] = {}
    """By origin. Each fault is under a name that `reached_by` gives."""
    faults: Faults = NO_FAULTS
    """What the causes mean for each unit, by its key."""
    allocations: Mapping[str, Sequence[Allocation]] = {}
    """By the key of their unit, which may be gone or have other terms by now."""
    reservations: Mapping[Terms, Reservation] = {}
    withheld: Mapping[str, Wait] = {}
    """By unit key."""
    lists: Mapping[str, tuple[Listed, ...]] = {}
    """Each resource to serve through the device plugin API."""
    drivers: frozenset[str] = frozenset()
    """Each DRA driver to serve."""
    knows_pods: bool = False
    """Whether the kubelet named its pods when last asked."""
    failed: frozenset[str] = frozenset()
    """The kinds that cannot tell which units exist."""
    caused_at: float = math.inf
    """When the event behind it was received."""

    def with_causes(self, causes: Mapping[str, Faults]) -> "Snapshot":
        """This costs nothing for healthy devices, so the thread that hears a fault can do it."""
        faults: dict[str, tuple[Fault, ...]] = {}
        for origin in ORIGINS:
            for name, found in causes.get(origin, {}).items():
                for unit in self.placement.reach.get(name, ()):
                    # A unit with a key of its own ignores what another kind says of its GPU.
                    is_alias = name != unit.key and name in (unit.address, *unit.hardware.aliases)
                    if not is_alias or found[0].check == "cordon":
                        added = tuple([as_seen_by(unit, name, fault) for fault in found])
                        faults[unit.key] = faults.get(unit.key, ()) + added
        return self._replace(causes=causes, faults=faults)

    def faults_of(self, item: Item) -> tuple[Fault, ...]:
        return self.faults.get(item.unit.key, ())

    def present(self, items: Iterable[Item]) -> list[Item]:
        """Those that exist, healthy or not. A lost one's nodes may be another's by now."""
        return [item for item in items if not is_lost(self.faults_of(item))]

    def every_allocation(self) -> list[Allocation]:
        return [each for of_one in self.allocations.values() for each in of_one]

    def offers_the_same_as(self, other: "Snapshot") -> bool:
        """Whether they differ at most in who holds what."""
        mine, its = ((s.placement, s.faults, s.withheld.keys()) for s in (self, other))
        return mine == its

    def waits_for_pods(self) -> set[object]:
        """What is withheld or listed only until a pod ends, and so calls for frequent readings."""
        held = {(name, row.key) for name, rows in self.lists.items() for row in rows if row.is_held}
        return {*self.withheld, *held}

    def waits_for_peer(self, plugin: str) -> bool:
        """Whether another instance offers any of the plugin's devices on other terms."""
        keys = {item.unit.key for item in self.placement.of_plugin(plugin)} & self.withheld.keys()
        return any(r.is_elsewhere for key in keys for r in self.withheld[key].reservations.values())

    def takes_over_from(self, plugin: str) -> bool:
        """Whether another instance offers under this name what we have under another."""
        reserved = (each for wait in self.withheld.values() for each in wait.reservations.items())
        return any(terms.plugin == plugin and each.is_elsewhere for terms, each in reserved)
