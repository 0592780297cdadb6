"""What a snapshot says of each GPU that may need healing. Pure functions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from fastdp.heal.case import Case, Identity
from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement, as_seen_by
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation
from fastdp.inventory.unit import Unit
from fastdp.model import PRESENCE, Fault

SETTLE = 0.15  # Seconds in which a node may return, and GPUs that fail together show as such.
_ANNOUNCED = {PRESENCE, "wedge", "xid", "aer", "source"}  # All other checks are polled.
_OWN = ("scan", "device", "health")  # The origins of faults that are in the device itself.


class Cause(NamedTuple):
    fault: Fault
    keys: Set[str]  # Of the units that it reaches.


class Patient(NamedTuple):
    """A GPU with all that is cut from it. One fault on it is one case, whatever it reaches."""

    gpu: Identity
    unit: Unit | None = None  # None if it is not listed.
    causes: Sequence[Cause] = ()  # Its own faults, and each drain.
    items: Sequence[Item] = ()

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault, _ in self.causes if not fault.drains]

    def lasting(self, now: float, poll_period: float) -> "Patient":
        """With only the causes to act on. A polled fault must outlast the next poll."""

        def counts(fault: Fault) -> bool:
            wait = SETTLE + 1.5 * poll_period * (fault.check not in _ANNOUNCED)
            # A hot GPU slows down, and its work goes on.
            matters = (fault.loses_work or fault.cure) and fault.check != "temperature"
            return bool(matters) and not fault.is_passing and now >= fault.since + wait

        return self._replace(causes=[c for c in self.causes if c.fault.drains or counts(c.fault)])

    def doomed(self) -> set[str]:
        """The keys of the units whose pods must go."""
        return {k for fault, keys in self.causes if fault.loses_work or fault.drains for k in keys}


def examine(snapshot: Snapshot, cases: Mapping[str, Case], missing: Set[str]) -> dict[str, Patient]:
    """By key: each GPU that has a fault, a drain or a case."""
    placement, causes = snapshot.placement, defaultdict[str, list[Cause]](list)
    own = [pair for origin in _OWN for pair in snapshot.causes.get(origin, {}).items()]
    cordons = [
        pair for by in ("cordon", "annotation") for pair in snapshot.causes.get(by, {}).items()
    ]
    dead = {
        name
        for name, faults in own
        if any(fault.loses_work for fault in faults)
        and not (name in placement.by_key and placement.by_key[name].unit.hardware.cut_from)
    }
    for name, faults in (*own, *cordons):
        for fault in (each for each in faults if each.check != "cordon" or each.drains):
            reached = [
                unit
                for unit in placement.reach.get(name, ())
                if as_seen_by(unit, name, fault) in snapshot.faults.get(unit.key, ())
            ]
            if reached:
                home = _home(min(reached, key=lambda unit: _rank(unit, name, placement)), dead)
                causes[home].append(Cause(fault, {unit.key for unit in reached}))
    # A lost GPU is listed for only a few minutes, and its pods may be kept for longer.
    for key in missing & cases.keys() - snapshot.causes.get("scan", {}).keys():
        case = cases[key]
        fault = Fault(PRESENCE, case.fault, case.began, loses_work=case.loses_work)
        causes[key] += [Cause(fault, {key})] if case.began else []
    return {key: _patient(key, causes[key], snapshot, cases) for key in {*causes, *cases}}


def holders(snapshot: Snapshot, keys: Iterable[str]) -> list[Allocation]:
    """A claim with admin access only looks at its device."""
    return [each for key in sorted(keys) for each in snapshot.allocations.get(key, ()) if each.part]


def count_gpus(placement: Placement) -> int:
    units = (item.unit for item in placement.items if item.kind.is_hardware)
    return len({unit.hardware.cut_from or unit.address or unit.key for unit in units})


def _rank(unit: Unit, name: str, placement: Placement) -> tuple[bool, bool]:
    """Two kinds may have one GPU. The name means the one that offers it."""
    is_named = name in (unit.key, unit.address, *unit.hardware.aliases)
    return not is_named, not isinstance(placement.by_key[unit.key], Item)


def _home(unit: Unit, dead: Set[str]) -> str:
    """A slice has no repair of its own, and a VF that fails with its PF needs none."""
    return unit.hardware.cut_from or next((key for key in unit.on if key in dead), unit.key)


def _patient(
    key: str, causes: Sequence[Cause], snapshot: Snapshot, cases: Mapping[str, Case]
) -> Patient:
    placement = snapshot.placement
    if not (entry := placement.by_key.get(key)):
        return Patient(cases[key].gpu if key in cases else Identity(key, key), None, causes)
    keys = {unit.key for unit in placement.reach[key]}.union(*(each.keys for each in causes))
    items = [item for item in placement.items if item.unit.key in keys]
    # Another daemon on the node may have it, and this one only scans it.
    resources = [item.resource.name for item in items]
    resources += [each.terms.resource for each in holders(snapshot, keys) if each.is_ours]
    resources += [cases[key].gpu.resource] if key in cases else []
    unit, resource = entry.unit, next(iter(resources), "")
    gpu = Identity(key, unit.name, unit.address or "", resource, entry.kind.name)
    return Patient(gpu, unit, causes, items)
