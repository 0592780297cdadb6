"""Tells of each change of an inventory, a moment after the kubelet has heard of it."""

import logging
import queue
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastdp.health.counters import Counters
from fastdp.inventory.inventory import Inventory, Snapshot
from fastdp.inventory.kind import Item
from fastdp.model import Fault, explain
from fastdp.runtime.latency import HEAD_START

log = logging.getLogger(__name__)


class Change(NamedTuple):
    """A device's faults before and after. None means that it is not in the list."""

    item: Item
    before: tuple[Fault, ...] | None
    after: tuple[Fault, ...] | None


class ChangeLog:
    """Logs and counts each change, then passes it to `on_change`."""

    def __init__(self, on_change: Callable[[Change], object]) -> None:
        self._on_change = on_change
        self._snapshots: queue.SimpleQueue[tuple[Counters, Snapshot] | None] = queue.SimpleQueue()

    def follow(self, inventory: Inventory, counters: Counters) -> None:
        inventory.subscribe(lambda snapshot: self._snapshots.put((counters, snapshot)))

    def run(self) -> None:
        last: dict[Counters, Snapshot] = {}
        backlog = False
        while entry := self._snapshots.get():
            if not backlog:
                time.sleep(HEAD_START)
            counters, new = entry
            for change in _changes(last.pop(counters, new._replace(items=())), new):
                _count(counters, change)
                _log(change)
                self._on_change(change)
            if new.items:
                last[counters] = new
            backlog = not self._snapshots.empty()

    def stop(self) -> None:
        self._snapshots.put(None)


def _changes(old: Snapshot, new: Snapshot) -> Iterator[Change]:
    """Removals come first, since a GPU may return under another name, or another take its name."""
    earlier, current = ({(i.unit.key, i.unit.name): i for i in each.items} for each in (old, new))
    for (key, name), item in earlier.items():
        if (key, name) not in current:
            yield Change(item, old.faults.get(name, ()), None)
    for (key, name), item in current.items():
        before = old.faults.get(name, ()) if (key, name) in earlier else None
        if before != (after := new.faults.get(name, ())):
            yield Change(item, before, after)


def _count(counters: Counters, change: Change) -> None:
    item, before, after = change
    if after is None:
        counters.forget(item.unit.name)
        return
    counters.history.note(item.unit, after)
    if before is not None and bool(before) != bool(after):
        counters.count("transition", item.unit.name, "unhealthy" if after else "healthy")


def _log(change: Change) -> None:
    item, before, after = change
    resource, unit = item.resource.name, item.unit
    if before is None:
        log.info("%s: offering %s", resource, unit)
    if after is None:
        log.info("%s: no longer offering %s", resource, unit)
    elif after:
        log.warning("%s: %s is unhealthy: %s", resource, unit, explain(after))
    elif before:
        log.info("%s: %s is healthy again", resource, unit)
