"""Remembers each GPU that was on offer, so that one which goes is missed even after a reboot.

Each has a file of its own, STATE_DIR/roster-v1/KEY.json, so overlapping instances need no lock.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from fastdp.host import files, statefile
from fastdp.inventory.expected import Count, shortfalls
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import is_lost
from fastdp.runtime.watchdog import unwatched


class Gpu(NamedTuple):
    key: str
    name: str
    address: str  # Empty for a MIG slice.
    resource: str
    kind: str
    parent: str  # The key or address of what it is a part of, such as a VF's PF. Often empty.
    dra_name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.address else self.name


class Roster:
    """Thread-safe. Only its constructor touches the disk."""

    @unwatched()
    def __init__(self, state_dir: str, writer: statefile.Writer) -> None:
        self._folder, self._writer = state_dir and os.path.join(state_dir, "roster-v1"), writer
        names = (name for name in files.list_folder(self._folder) if name.endswith(".json"))
        stored = (statefile.load(f"{self._folder}/{name}", _decode) for name in names)
        self._gpus = {gpu.key: gpu for gpu in stored if gpu}  # Replaced, never changed in place.
        self._lock, self._subscribers = threading.Lock(), list[Callable[[], object]]()

    def subscribe(self, subscriber: Callable[[], object]) -> None:
        """It is called when a GPU is added or forgotten, and must not block."""
        self._subscribers.append(subscriber)

    def note(self, snapshot: Snapshot) -> None:
        placement, present = snapshot.placement, _present(snapshot)
        items = snapshot.present(item for item in placement.items if item.kind.is_hardware)
        offered = {item.unit.key: _describe(item, snapshot) for item in items}
        # Another daemon may serve a GPU that this one sees and does not offer.
        resources = {*placement.by_resource, *(each.plugin for each in snapshot.reservations)}
        with self._lock:
            kept = {
                key: gpu
                for key, gpu in self._gpus.items()
                # A PF goes just after its VFs do, so those count for as long as they are listed.
                if gpu.resource not in resources
                or _is_gone(gpu, present)
                or is_lost(snapshot.faults.get(key, ()))
            }
            self._store(kept | offered)

    def missing(self, snapshot: Snapshot) -> list[Gpu]:
        """Nothing is known of a kind that is not scanned."""
        scanned = {kind.name for kind, _ in snapshot.placement.found} - snapshot.placement.pending
        gpus, present = sorted(self._gpus.values()), _present(snapshot)
        return [gpu for gpu in gpus if gpu.kind in scanned and _is_gone(gpu, present)]

    def never_seen(self, snapshot: Snapshot) -> list[Count]:
        """An entry for each GPU that a resource expects, and that is neither there nor missing."""
        found = []
        for count in shortfalls(snapshot):
            resources = snapshot.placement.resources
            names = {r.name for r in resources if r.expects == (count.resource, count.expected)}
            gone = {g.parent or g.key for g in self.missing(snapshot) if g.resource in names}
            found += [count] * (count.expected - count.found - len(gone))
        return found

    def forget(self, key: str) -> None:
        with self._lock:
            self._store({each: gpu for each, gpu in self._gpus.items() if each != key})

    def _store(self, gpus: dict[str, Gpu]) -> None:
        earlier, self._gpus = self._gpus, gpus
        for key in earlier.keys() | gpus.keys() if self._folder else ():
            if (gpu := gpus.get(key)) != earlier.get(key):
                path = f"{self._folder}/{quote(key, safe=':+@,=')}.json"
                self._writer.save(path, gpu and gpu._asdict(), "which GPUs are missing")
        for subscriber in self._subscribers if gpus != earlier else ():
            subscriber()


def _present(snapshot: Snapshot) -> set[str | None]:
    """The keys and addresses of the hardware that is there, whoever has it."""
    entries = (entry for entry in snapshot.placement.entries if entry.kind.is_hardware)
    units = (entry.unit for entry in entries if not entry.unit.hardware.defect)
    there = (unit for unit in units if not is_lost(snapshot.faults.get(unit.key, ())))
    return {name for unit in there for name in (unit.key, unit.address, *unit.hardware.aliases)}


def _is_gone(gpu: Gpu, present: set[str | None]) -> bool:
    """A part that goes while its GPU stays was removed on purpose."""
    return present.isdisjoint((gpu.key, gpu.address, gpu.parent))


def _describe(item: Item, snapshot: Snapshot) -> Gpu:
    unit, parent = item.unit, snapshot.placement.parent(item.unit)
    names = item.resource.name, item.kind.name, parent, unit.hardware.dra_name or ""
    return Gpu(unit.key, unit.name, unit.address or "", *names)


def _decode(record: dict[str, Any]) -> Gpu:
    return Gpu(*(str(record[field]) for field in Gpu._fields))
