"""Finds what stands in the way of a repair, and makes repairs in threads of their own.

What must be put back stays in STATE_DIR/heal-v1/restore/GPU.json until that is done.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

from fastdp.heal.case import Case, Identity, Phase
from fastdp.heal.diagnosis import holders
from fastdp.heal.machine import Outcome
from fastdp.heal.store import file_name
from fastdp.host import Host, boot_id, files, statefile
from fastdp.host.openers import Openers
from fastdp.inventory.capabilities import Repairs
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import pods_of
from fastdp.inventory.unit import Unit
from fastdp.model import CURES, Error, is_lost
from fastdp.runtime.calls import Call
from fastdp.runtime.text import describe

Settings = Mapping[str, str]


class Inspection(NamedTuple):
    obstacle: str
    reach: tuple[str, ...] = ()
    is_on_offer: bool = False


class _Found(NamedTuple):
    kind: Repairs
    unit: Unit | None  # None if it has gone.
    units: Sequence[Unit]  # All of that kind.


class Workshop:
    """For one thread at a time."""

    def __init__(self, state_dir: str, host: Host) -> None:
        self._folder, self._boot_id = f"{state_dir}/heal-v1/restore", boot_id(host)
        self._openers = Openers(host)
        self.calls: dict[str, Call[None]] = {}  # By key, until the outcome has been stored.

    def cures(self, gpu: Identity, snapshot: Snapshot) -> tuple[str, ...]:
        try:
            return _find(gpu, snapshot).kind.cures
        except Error:
            return ()

    def inspect(self, case: Case, snapshot: Snapshot) -> Inspection:
        try:
            kind, unit, units = _find(gpu := case.gpu, snapshot)
            if not (unit or self._load(gpu)):  # Otherwise our last repair has left it unbound.
                raise Error("it has gone, or has no driver: bind that by hand")
            reach = {gpu.key, *(kind.reach(unit, units) if unit else case.reach)}
            reached = {u.key: u for name in reach for u in snapshot.placement.reach.get(name, ())}
            _check_pods(reach | reached.keys(), snapshot)
            # A lost unit's nodes may be another GPU's by now.
            there = [each for each in reached.values() if _is_there(each, snapshot)]
            nodes = {node for each in there if each.address for node in each.nodes}
            if opened := self._openers.first(nodes, kind.helpers):
                raise Error(opened)
        except (Error, OSError) as error:
            return Inspection(str(error))
        entries = (
            snapshot.placement.by_key[key] for key in reached.keys() - snapshot.faults.keys()
        )
        return Inspection("", tuple(sorted(reach)), any(isinstance(e, Item) for e in entries))

    def repair(self, case: Case, snapshot: Snapshot) -> Call[None]:
        return self._start(case.gpu, partial(self._repair, case.gpu, case.cure, snapshot))

    def restore(self, gpu: Identity, snapshot: Snapshot) -> Call[None]:
        def work() -> None:
            if settings := self._load(gpu):
                self._restore(gpu, _find(gpu, snapshot).kind, settings)
            raise Error("fastdp was stopped during the repair")

        return self._start(gpu, work)

    def is_unrestored(self, gpu: Identity) -> bool:
        return bool(self._load(gpu))

    def unrestored(self) -> Iterator[Case]:
        """A case for each repair that was left unfinished, for when its own has been lost."""

        def to_case(record: dict[str, Any]) -> Case | None:
            gpu, cure = Identity(*map(str, record["gpu"])), CURES[CURES.index(record["cure"])]
            case = Case(gpu, phase=Phase.REPAIRING, began=time.time(), cure=cure, is_owed=True)
            return case if record["boot_id"] == self._boot_id else None

        names = (name for name in files.list_folder(self._folder) if name.endswith(".json"))
        return filter(None, (statefile.load(f"{self._folder}/{name}", to_case) for name in names))

    def outcome(self, key: str) -> Outcome | None:
        if not (call := self.calls.get(key)):
            return None
        if not call.done():
            return Outcome(is_running=True)
        error = call.exception()
        return Outcome(False, describe(error) if isinstance(error, Exception) else "")

    def forget(self, gpu: Identity) -> None:
        """All has been put back, or an operator has taken over."""
        statefile.save(self._path(gpu), None)

    def _start(self, gpu: Identity, work: Callable[[], None]) -> Call[None]:
        self.calls[gpu.key] = Call(work, math.inf)
        return self.calls[gpu.key]

    def _repair(self, gpu: Identity, cure: str, snapshot: Snapshot) -> None:
        kind, unit, units = _find(gpu, snapshot)
        if not (settings := self._load(gpu) or (unit and kind.settings(unit, units))):
            raise Error("it has gone")
        record = {"boot_id": self._boot_id, "gpu": gpu, "cure": cure, "settings": settings}
        statefile.save(self._path(gpu), record)
        try:
            kind.repair(settings, cure)
        finally:
            self._restore(gpu, kind, settings)

    def _restore(self, gpu: Identity, kind: Repairs, settings: Settings) -> None:
        kind.restore(settings)
        self.forget(gpu)

    def _load(self, gpu: Identity) -> Settings | None:
        return statefile.load(
            self._path(gpu),
            lambda r: dict(r["settings"]) if r["boot_id"] == self._boot_id else None,
        )

    def _path(self, gpu: Identity) -> str:
        return f"{self._folder}/{file_name(gpu.key)}.json"


def _find(gpu: Identity, snapshot: Snapshot) -> _Found:
    for kind, units in snapshot.placement.found:
        if kind.name == gpu.kind and isinstance(kind, Repairs):
            there = [each for each in units if _is_there(each, snapshot)]
            return _Found(kind, next((each for each in there if each.key == gpu.key), None), there)
    raise Error(f"fastdp cannot repair a device of the kind {gpu.kind}")


def _is_there(unit: Unit, snapshot: Snapshot) -> bool:
    return not is_lost(snapshot.faults.get(unit.key, ()))


def _check_pods(keys: Set[str], snapshot: Snapshot) -> None:
    if not snapshot.knows_pods or snapshot.placement.pending:
        raise Error("the kubelet does not say which pods have which devices")
    if held := holders(snapshot, keys):
        pods = ", ".join(map(str, pods_of(held)[:8])) or "a pod that has just started"
        names = ", ".join(sorted({each.terms.device for each in held})[:8])
        raise Error(f"{names} is held by {pods}")
    for key in keys & snapshot.withheld.keys():
        raise Error(snapshot.withheld[key].reason)
