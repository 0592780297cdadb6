"""Describes the node for `kubectl fastdp`. The default daemon never imports this."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from fastdp import __version__, model
from fastdp.allocations import shares
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.unit import Unit
from fastdp.observe.view import Record, View
from fastdp.report import Device, Fault, Healing, Holder, Report
from fastdp.runtime.text import one_line
from fastdp.settings import Config

if TYPE_CHECKING:
    from fastdp.heal.desk import Desk

_MAX_TEXT, _MAX_NOTICES, _MAX_HISTORY, _MAX_HOLDERS = 512, 8, 10, 128
_UNSEEN = "is left alone: its GPU vanished while no fastdp was healing it"
_ANY_ADDRESS = ("*", "0.0.0.0", "::")


class Author:
    def __init__(
        self,
        config: Config,
        view: View,
        desk: "Desk | None",
        cordons: Callable[[], Mapping[str, Sequence[str]]],
    ) -> None:
        """`cordons` gives the names under which each annotation cordons."""
        self._config, self._view, self._desk, self._read_cordons = config, view, desk, cordons
        self._cordons: Mapping[str, Sequence[str]] = {}
        self._emptied: dict[str, list[model.Fault]] = {}  # The drains that have ended, by key.

    def describe(self) -> Report:
        self._cordons = self._read_cordons()  # The snapshot must not be older than these.
        observe, heal, refusal = self._config.observe, self._config.heal, self._view.refusal()
        features = {
            "telemetry": observe.telemetry,
            "usage": self._view.uses,
            "dry-run": heal.dry_run,
        }
        snapshot = self._view.snapshot()
        cases = {each["key"]: each for each in self._desk.report()["devices"]} if self._desk else {}
        devices = tuple(self._devices(snapshot, cases))
        notices = [each.message for each in self._view.notices.current()]
        notices += [f"a config edit is refused: {refusal.reason}"] if refusal else []
        return Report(
            version=__version__,
            pod=_text(self._config.cluster.pod),
            port=observe.query_port if observe.query_addr in _ANY_ADDRESS else 0,
            features=(*sorted(heal.means), *(name for name, is_on in features.items() if is_on)),
            devices=devices,
            divided=tuple(self._divided(devices, snapshot, cases)),
            notices=tuple(map(_text, sorted(notices)[:_MAX_NOTICES])),
        )

    def _devices(self, snapshot: Snapshot, cases: Mapping[str, Record]) -> Iterator[Device]:
        view = self._view
        items = [item for of_one in snapshot.placement.by_resource.values() for item in of_one]
        for item, record in zip(items, view.devices(snapshot), strict=True):
            unit = item.unit
            case = cases.get(unit.hardware.cut_from or unit.key)
            yield self._offered(item, record, snapshot, case)
        listed = {item.unit.key for item in items}
        missing = [gpu for gpu in view.roster.missing(snapshot) if gpu.key not in listed]
        for gpu in missing:
            names = {gpu.key, gpu.address}
            faults = [f for by in snapshot.causes.values() for n in names for f in by.get(n, ())]
            holders, waits = self._holders([gpu.key], snapshot), self._waits(gpu.key, faults)
            if waits and gpu.key not in cases:
                waits = {f"{each.pod} {_UNSEEN}": True for each in holders}
            yield Device(
                _text(gpu.name),
                gpu.resource,
                gpu.address,
                "" if gpu.address else gpu.dra_name,
                used=None,
                holders=holders,
                faults=tuple(map(_fault, faults)),
                missing=True,
                cordons=self._annotated(names),
                waits=waits,
                healing=_healing(cases.get(gpu.key)),
            )
        for count in view.roster.never_seen(snapshot):
            yield Device("", count.resource, faults=(Fault("expect", str(count)),), missing=True)
        addresses = {gpu.address for gpu in missing}
        for each in view.unserved(snapshot):
            if each.address not in addresses:
                is_fault, reason = each.cause == "unusable", _text(each.reason)
                faults_of = (Fault("unserved", f"it is not served: {reason}"),) * is_fault
                yield Device(
                    each.address,
                    address=each.address,
                    faults=faults_of,
                    unserved=reason,
                    cordons=self._annotated({each.address}),
                )

    def _divided(
        self, devices: Sequence[Device], snapshot: Snapshot, cases: Mapping[str, Record]
    ) -> Iterator[Device]:
        placement = snapshot.placement
        parents = {u.address: u for item in placement.items if (u := _parent(item, snapshot))}
        for address in sorted({d.parent for d in devices} - {"", *(d.address for d in devices)}):
            unit = parents[address]
            faults, parts = snapshot.faults.get(unit.key, ()), placement.reach[address]
            yield Device(
                _text(unit.name),
                address=address,
                holders=self._holders([each.key for each in parts], snapshot),
                faults=tuple(map(_fault, faults)),
                missing=model.is_lost(faults),
                cordons=self._annotated({unit.key, address, *unit.hardware.aliases}),
                waits=self._waits(address, faults),
                healing=_healing(cases.get(unit.key)),
            )

    def _offered(
        self, item: Item, record: Record, snapshot: Snapshot, case: Record | None
    ) -> Device:
        unit, faults = item.unit, snapshot.faults_of(item)
        last = self._view.changes.last_faults.get((item.resource.name, unit.name, unit.address), {})
        wait = snapshot.withheld.get(unit.key)
        own = {unit.key, unit.address or unit.name, *unit.hardware.aliases, *unit.paths()}
        parent = _parent(item, snapshot)
        is_shared = item.terms.is_dra and self._config.dra and self._config.dra.share
        is_pci = ":" in (unit.address or "")  # The number of a partition's address is not stable.
        return Device(
            _text(unit.name),
            item.resource.name,
            unit.address or "",
            "" if is_pci else item.dra_names()[0],
            driver=item.terms.plugin if item.terms.is_dra else "",
            dra_name=item.dra_names()[0] if is_pci and item.terms.is_dra else "",
            parent=(parent and parent.address) or "",
            is_divisible=bool(is_shared or (unit.hardware.cut and not parent)),
            model=_text(item.facts().product or ""),
            memory=record["vram_bytes"] or 0,
            shares=record["shares"],
            used=record["shares_in_use"],
            holders=self._holders([unit.key], snapshot),
            faults=tuple(map(_fault, faults)),
            last_faults={check: _time(since) for check, since in last.items()},
            withheld=_text(wait.reason) if wait else "",
            missing=model.is_lost(faults),
            cordons=self._annotated(own),
            waits=self._waits(unit.key, faults),
            healing=_healing(case),
        )

    def _holders(self, keys: Sequence[str], snapshot: Snapshot) -> tuple[Holder, ...]:
        idlers = self._view.meters.idlers() if self._view.meters else {}
        idle_since = {each.pod: _time(each.since) for key in keys for each in idlers.get(key, ())}
        held = [each for key in keys for each in snapshot.allocations.get(key, ())]
        for wait in filter(None, map(snapshot.withheld.get, keys)):
            held += wait.allocations
        return tuple(
            Holder(_text(str(pod)), 1 if share == 1 else round(share, 4), idle_since.get(pod, 0))
            for pod, share in list(shares.by_pod(held).items())[:_MAX_HOLDERS]
        )

    def _annotated(self, names: Set[str]) -> tuple[str, ...]:
        return tuple(name for name, targets in self._cordons.items() if names & {*targets})

    def _waits(self, key: str, faults: Sequence[model.Fault]) -> dict[str, bool] | None:
        if not (self._desk and (drains := [fault for fault in faults if fault.drains])):
            return None
        # Asking the desk calls the kubelet, whose answer wakes the reporter. That must not go on.
        if self._emptied.get(key) == drains:
            return {}
        if not (waits := sorted(self._desk.drain(key)["waits"].items(), key=lambda w: w[::-1])):
            self._emptied[key] = drains
        return {_text(why): is_final for why, is_final in waits[:_MAX_HISTORY]}


def _parent(item: Item, snapshot: Snapshot) -> Unit | None:
    entry = snapshot.placement.by_key.get(snapshot.placement.parent(item.unit))
    return entry.unit if entry else None


def _healing(case: Record | None) -> Healing | None:
    if not case:
        return None
    entries = case["history"][-_MAX_HISTORY:]
    history = tuple((_time(each["unix_time"]), _text(each["text"])) for each in entries)
    return Healing(case["state"], _text(case["note"]), history)


def _fault(fault: model.Fault) -> Fault:
    return Fault(fault.check, _text(fault.reason), _time(fault.since), fault.cure or "")


def _time(unix: float) -> int:
    return int(min(max(unix, 0), 2**37))


def _text(text: str) -> str:
    """A name from the disk may have bytes that JSON cannot hold."""
    return one_line(text)[:_MAX_TEXT]
