"""Logs and counts each change between two snapshots, and remembers what a scrape could miss."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from fastdp.health.counters import Counters
from fastdp.inventory.kind import Item
from fastdp.inventory.placement import NOTHING, Placement, Skipped
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Fault, explain

log = logging.getLogger(__name__)


class State(NamedTuple):
    faults: tuple[Fault, ...] = ()
    withheld: str | None = None  # Why it is, if it is. Empty while that is too brief to be news.


class Change(NamedTuple):
    """None means that the device is not in its resource."""

    item: Item
    before: State | None
    after: State | None


_States = dict[tuple[str, str, str], tuple[Item, State]]


class ChangeLog:
    """One thread calls `note`. Others may read its tables, which are replaced and never changed."""

    def __init__(self, counters: Counters) -> None:
        self.last_faults: Mapping[tuple[str, str, str | None], Mapping[str, float]] = {}
        """When each check last began to fail, by resource, device name and address."""
        self._counters, self._placement, self._states = counters, NOTHING, _States()
        self._subscribers: list[Callable[[Change], object]] = []

    def subscribe(self, subscriber: Callable[[Change], object]) -> None:
        self._subscribers.append(subscriber)

    def note(self, snapshot: Snapshot) -> None:
        if snapshot.placement is not self._placement:
            _log_skips(self._placement, snapshot.placement)
        earlier = self._states
        self._placement, self._states = snapshot.placement, _states(snapshot, earlier)
        for change in _changes(earlier, self._states):
            self._remember(change)
            _log(change)
            for subscriber in self._subscribers:
                subscriber(change)

    def _remember(self, change: Change) -> None:
        item, before, after = change
        unit, resource = item.unit, item.resource.name
        device = resource, unit.name, unit.address
        if after is None:
            self._counters.forget(resource, unit.name)
            self.last_faults = {
                key: each for key, each in self.last_faults.items() if key != device
            }
            return
        if before and bool(before.faults) != bool(after.faults):
            to = "unhealthy" if after.faults else "healthy"
            self._counters.count(resource, "transition", unit.name, to)
        if after.faults:
            began = {each.check: each.since for each in sorted(after.faults, key=lambda f: f.since)}
            known = self.last_faults.get(device, {})
            self.last_faults = {**self.last_faults, device: {**known, **began}}


def _changes(old: _States, new: _States) -> Iterator[Change]:
    """Removals come first, since a GPU may return under another name, or another take its name."""
    for key, (item, state) in old.items():
        if key not in new:
            yield Change(item, state, None)
    for key, (item, after) in new.items():
        if (before := old[key][1] if key in old else None) != after:
            yield Change(item, before, after)


def _states(snapshot: Snapshot, earlier: _States) -> _States:
    states = {}
    for item in snapshot.placement.items:
        key, reason = (item.resource.name, item.unit.key, item.unit.name), None
        if wait := snapshot.withheld.get(item.unit.key):
            last = earlier[key][1].withheld if key in earlier else None
            reason = (last or "") if wait.is_brief else wait.reason
        states[key] = item, State(snapshot.faults_of(item), reason)
    return states


def _log(change: Change) -> None:
    item, before, after = change
    resource, unit, earlier = item.resource.name, item.unit, before or State()
    if after is None:
        log.info("%s: no longer offering %s", resource, unit)
        return
    if after.withheld and after.withheld != earlier.withheld:
        log.info("%s: withholding %s: %s", resource, unit, after.withheld)
    elif after.withheld is None and (earlier.withheld is not None or not before):
        log.info("%s: offering %s", resource, unit)
    if after.faults and [f[:3] for f in after.faults] != [f[:3] for f in earlier.faults]:
        log.warning("%s: %s is unhealthy: %s", resource, unit, explain(after.faults))
    elif earlier.faults and not after.faults:
        log.info("%s: %s is healthy again", resource, unit)


def _log_skips(old: Placement, new: Placement) -> None:
    logged = _skips(old)
    for skip, entry in _skips(new).items():
        if skip not in logged:
            # Hardware that nobody asked for is normal. Any other unit was asked for by name.
            is_normal = entry.kind.is_hardware and not entry.warn
            log.log(logging.INFO if is_normal else logging.WARNING, "skipping %s: %s", *skip)


def _skips(placement: Placement) -> dict[tuple[str, str], Skipped]:
    in_use = set(placement.resources.values())
    skipped = (entry for entry in placement.entries if isinstance(entry, Skipped))
    return {(str(each.unit), each.reason): each for each in skipped if each.kind in in_use}
