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

    def lasting(self, now: float) -> "Patient":
        """With only the causes to act on."""

        def counts(fault: Fault) -> bool:
            return fault.drains or (_matters(fault) and now >= fault.since + SETTLE)

        return self._replace(causes=[each for each in self.causes if counts(each.fault)])

    @property
    def is_drained(self) -> bool:
        """Whether an operator has asked for every pod to go that must."""
        drained = {key for fault, keys in self.causes if fault.drains for key in keys}
        return bool(drained) and drained == self.doomed()

    def doomed(self, *, drained: bool = True) -> set[str]:
        """The keys of the units whose pods must go."""
        causes = (c for c in self.causes if c.fault.loses_work or (drained and c.fault.drains))
        return {key for each in causes for key in each.keys}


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
        if any(each.loses_work and _matters(each) for each in faults)
        and not _is_slice(name, placement)
    }
    for name, faults in (*own, *cordons):
        for fault in (each for each in faults if each.check != "cordon" or each.drains):
            reached = [
                unit
                for unit in placement.reach.get(name, ())
                if as_seen_by(unit, name, fault) in snapshot.faults.get(unit.key, ())
                # A monitor has no fault of its own, and looks ill during the last GPU's repair.
                and (fault.drains or not placement.by_key[unit.key].kind.monitors)
            ]
            if reached:
                home = _home(min(reached, key=lambda unit: _rank(unit, name, placement)), dead)
                causes[home].append(Cause(fault, {unit.key for unit in reached}))
    # A lost GPU is listed for only a few minutes, and its pods may be kept for longer.
    unlisted = missing - snapshot.causes.get("scan", {}).keys()
    for key, case in cases.items():
        if case.began and (gone := unlisted & {key, *case.doomed}):
            fault = Fault(PRESENCE, case.fault, case.began, loses_work=bool(case.doomed))
            causes[key].append(Cause(fault, gone & set(case.doomed)))
    return {key: _patient(key, causes[key], snapshot, cases) for key in {*causes, *cases}}


def holders(snapshot: Snapshot, keys: Iterable[str]) -> list[Allocation]:
    """A claim with admin access only looks at its device."""
    return [each for key in sorted(keys) for each in snapshot.allocations.get(key, ()) if each.part]


def card_of(key: str, placement: Placement) -> str:
    """The physical GPU that a VF, partition or slice is a part of."""
    entry = placement.by_key.get(key)
    return (entry and placement.parent(entry.unit)) or key


def _rank(unit: Unit, name: str, placement: Placement) -> tuple[bool, bool]:
    """Two kinds may have one GPU. The name means the one that offers it."""
    is_named = name in (unit.key, unit.address, *unit.hardware.aliases)
    return not is_named, not isinstance(placement.by_key[unit.key], Item)


def _matters(fault: Fault) -> bool:
    """A hot GPU slows down, and its work goes on."""
    is_grave = bool(fault.loses_work or fault.cure) and fault.check != "temperature"
    return is_grave and not (fault.is_passing or fault.is_tentative)


def _is_slice(key: str, placement: Placement) -> bool:
    return key in placement.by_key and bool(placement.by_key[key].unit.hardware.cut_from)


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
