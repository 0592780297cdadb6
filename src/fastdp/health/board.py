"""The one place where every kind's units and faults meet, and become inventories."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from fastdp.inventory.inventory import Inventory, Snapshot
from fastdp.inventory.kind import Item, Kind
from fastdp.inventory.placement import NOTHING, Skipped, as_seen_by, place, reached_by
from fastdp.inventory.roster import Roster
from fastdp.inventory.unit import Unit
from fastdp.model import Fault, Faults
from fastdp.settings import Resource

log = logging.getLogger(__name__)

Outlets = Mapping[Resource, tuple[Kind, Inventory]]
"""Each resource's kind and inventory, in the order in which the resources pick units."""


class Board:
    """Thread-safe. `_lock` covers only table updates, so a fault never waits for a placement."""

    def __init__(self, on_units: Callable[[], object] = lambda: None) -> None:
        """`on_units` is called after a roster's units have changed, and must not block."""
        self.placement, self._on_units = NOTHING, on_units
        self._placing, self._lock = threading.Lock(), threading.Lock()
        self._outlets: Outlets = {}
        self._units: dict[Roster, tuple[Unit, ...]] = {}
        self._lost: dict[Roster, Faults] = {}
        # A device's faults keep this order. The first one names a DRA taint.
        self._faults: dict[str, Faults] = {
            "health": {},
            "extra": {},
            "cordon": {},
            "annotation": {},
        }
        self._lists: dict[Inventory, _List] = {}
        self._subscribers: list[Callable[[], object]] = []
        self._logged_skips: set[tuple[str, str]] = set()

    def configure(self, outlets: Outlets, rosters: Iterable[Roster]) -> None:
        """Sets the resources, and the rosters whose units they pick from."""
        with self._placing:
            self._outlets = outlets
            self._place({roster: self._units.get(roster, roster.units) for roster in rosters})

    def update(self, roster: Roster) -> None:
        """Takes a roster's changes, from the thread that makes them."""
        if self._units.get(roster) is roster.units:
            with self._lock:
                if roster in self._lost:
                    self._lost[roster] = roster.lost
                    self._publish()
        elif roster in self._units:
            with self._placing:
                if roster in self._units:
                    self._place({**self._units, roster: roster.units}, roster)
            self._on_units()

    def lose(self, roster: Roster, key: str, reason: str) -> None:
        """Takes a loss from the roster's thread. The kubelet hears first, and the tables follow."""
        if key in roster.lost or key not in roster.listed:
            return
        with self._lock:
            for inventory, listed in self._lists.items() if roster in self._lost else ():
                if key in listed.alone:
                    inventory.announce_loss(listed.alone[key], listed.kind.is_hardware)
            roster.lose(key, reason, time.monotonic())
            if roster in self._lost:
                self._lost[roster] = roster.lost
                self._publish()

    def set_faults(self, source: str, faults: Faults) -> None:
        """Replaces one source's faults. Their keys are matched with `reached_by`."""
        with self._lock:
            self._faults[source] = faults
            self._publish()

    def subscribe(self, subscriber: Callable[[], object]) -> None:
        """It is called after each change of any inventory, and must not block."""
        self._subscribers.append(subscriber)

    def snapshots(self) -> list[Snapshot]:
        """Waits for any loss that is being published, so a subscriber must not call it."""
        return [inventory.settled() for inventory in self._lists]

    def _place(self, units: dict[Roster, tuple[Unit, ...]], changed: Roster | None = None) -> None:
        found = [(roster.kind, each) for roster, each in units.items()]
        self.placement = place(found, list(self._outlets), self.placement)
        placed, lists = self.placement.items, {}
        for resource, (kind, inventory) in self._outlets.items():
            items = tuple(item for item in placed if item.resource is resource)
            old = self._lists.get(inventory)
            unchanged = old and old.resource is resource and old.items == items
            lists[inventory] = old if old and unchanged else _List(resource, kind, items, old)
        with self._lock:
            for dropped in self._lists.keys() - lists.keys():
                dropped.publish(dropped.snapshot._replace(items=(), faults={}))
            # Another thread's roster may be midway through a change, so its last report stands.
            self._lost = {r: r.lost if r is changed else self._lost.get(r, r.lost) for r in units}
            self._units, self._lists = units, lists
            self._publish()
        self._log_skips()

    def _publish(self) -> None:
        sources = [each for each in (*self._lost.values(), *self._faults.values()) if each]
        changed = False
        for inventory, listed in self._lists.items():
            changed |= inventory.publish(listed.snapshot(sources))
        for subscriber in self._subscribers if changed else ():
            subscriber()

    def _log_skips(self) -> None:
        in_use = {kind for kind, _ in self._outlets.values()}
        skips = {
            (str(entry.unit), entry.reason): entry
            for entry in self.placement.entries
            if isinstance(entry, Skipped) and entry.kind in in_use
        }
        for skip, entry in skips.items():
            if skip not in self._logged_skips:
                # Hardware that nobody asked for is normal. Any other unit was asked for by name.
                normal = entry.kind.is_hardware and not entry.warn
                log.log(logging.INFO if normal else logging.WARNING, "skipping %s: %s", *skip)
        self._logged_skips = set(skips)


class _List:
    """One resource's items, indexed so that applying faults costs nothing for healthy ones."""

    def __init__(
        self, resource: Resource, kind: Kind, items: tuple[Item, ...], old: "_List | None"
    ) -> None:
        self.resource, self.items, self.kind = resource, items, kind
        self._reached: dict[str, list[Unit]] = {}
        self._own_faults: dict[str, tuple[Fault, ...]] = {}
        for unit, _, _, device in items:
            for name in reached_by(unit, resource):
                self._reached.setdefault(name, []).append(unit)
            if device.fault:
                known = old and old._own_faults.get(unit.name)
                new = (Fault("source", str(device.fault), time.time()),)
                self._own_faults[unit.name] = known if known and known[0][:2] == new[0][:2] else new
        # The names of the units that nothing else here sits on, by key.
        self.alone = {u.key: u.name for u, *_ in items if len(self._reached[u.key]) == 1}

    def snapshot(self, sources: Sequence[Faults]) -> Snapshot:
        items, faults = self.items, dict(self._own_faults)
        for source in sources:
            for name, found in source.items():
                for unit in self._reached.get(name, ()):
                    if name == unit.key and not self.kind.is_hardware:
                        # Only hardware stays listed when it is lost.
                        items = tuple(item for item in items if item.unit is not unit)
                    elif (
                        name == unit.key
                        or name not in (unit.address, *unit.hardware.aliases)
                        or found[0].check == "cordon"
                    ):
                        # A unit with a key of its own ignores what another kind says of its GPU.
                        added = tuple([as_seen_by(unit, name, fault) for fault in found])
                        faults[unit.name] = faults.get(unit.name, ()) + added
        return Snapshot(self.resource, self.kind, items, faults)
