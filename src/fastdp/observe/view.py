"""The daemon's state as plain records: what /devices and /usage return, and metrics are made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastdp.allocations import shares
from fastdp.allocations.setup import in_hardware
from fastdp.allocations.shares import TOLERANCE, Enforcement, Tenant
from fastdp.health.changelog import ChangeLog
from fastdp.health.counters import Counters, Key
from fastdp.health.notices import Notices
from fastdp.health.roster import Roster
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot, Wait
from fastdp.inventory.terms import Allocation, pods_of
from fastdp.model import Container, Fault, Refusal, Unserved, Use
from fastdp.runtime.text import iso_time

if TYPE_CHECKING:
    from fastdp.observe.telemetry import Meters

Record = dict[str, Any]
_container = itemgetter(*Container._fields)


class Healing(Protocol):
    def report(self) -> Record: ...

    def counts(self) -> Mapping[Key, int]: ...


class View(NamedTuple):
    snapshot: Callable[[], Snapshot]
    counters: Counters
    changes: ChangeLog
    roster: Roster
    notices: Notices
    unserved: Callable[[Snapshot], Iterable[Unserved]]
    is_listening: Callable[[str], bool]
    refusal: Callable[[], Refusal | None]
    uses: Callable[[], Sequence[Use]] | None = None  # None unless usage is sampled.
    enforcement: Enforcement | None = None
    healing: Healing | None = None
    meters: "Meters | None" = None

    def without_pods(self) -> "View":
        def anonymous() -> Snapshot:
            return self.snapshot()._replace(allocations={}, knows_pods=False)

        return self._replace(snapshot=anonymous, uses=None, enforcement=None)

    def state(self) -> Record:
        refusal, snapshot = self.refusal(), self.snapshot()
        offered = {item.unit.key for item in snapshot.placement.items}
        unoffered = {key: held for key, held in snapshot.allocations.items() if key not in offered}
        return {
            "devices": self.devices(snapshot),
            "other_holders": [
                {
                    "name": held[0].terms.device,
                    "faults": list(map(fault_record, snapshot.faults.get(key, ()))),
                    **self._holders(held, held[0].terms.device),
                }
                for key, held in unoffered.items()
                if any(each.is_recorded and each.is_ours for each in held)
            ],
            "missing": [
                {"name": gpu.name, "address": gpu.address or None, "resource": gpu.resource}
                for gpu in self.roster.missing(snapshot)
            ],
            "unserved": [each._asdict() for each in self.unserved(snapshot)],
            "notices": [
                {"reason": notice.reason, "message": notice.message, "since": iso_time(since)}
                for notice, since in self.notices.current().items()
            ],
            "healing": self.healing and self.healing.report(),
            "refused_edit": refusal
            and {"reason": refusal.reason, "since": iso_time(refusal.since)},
        }

    def uses_of(self, devices: Sequence[Record]) -> Record:
        usage = self.usage(devices)
        found = {"sampled": bool(self.uses), "usage": usage, "evictions": self.evictions()}
        return found | ({"gpus": self.meters.report(self.snapshot())} if self.meters else {})

    def devices(self, snapshot: Snapshot) -> list[Record]:
        by_resource = snapshot.placement.by_resource.values()
        return [self._device(item, snapshot) for items in by_resource for item in items]

    def usage(self, devices: Sequence[Record]) -> list[Record]:
        by_address = {device["address"]: device for device in devices}
        by_name = {device["name"]: device for device in devices}
        knows_pods = self.snapshot().knows_pods
        return [
            self._usage(use, by_address.get(use.address) or by_name.get(use.device), knows_pods)
            for use in (self.uses() if self.uses else ())
        ]

    def evictions(self) -> list[Record]:
        return [
            {**each.tenant._asdict(), "of": each.of, "time": iso_time(each.time)}
            for each in (self.enforcement.evictions() if self.enforcement else ())
        ]

    def _device(self, item: Item, snapshot: Snapshot) -> Record:
        unit, facts, faults = item.unit, item.facts(), snapshot.faults_of(item)
        held, wait = snapshot.allocations.get(unit.key, ()), snapshot.withheld.get(unit.key)
        in_use = round((shares.part_of(held) + _cut_away(item, snapshot)) * len(item.device.ids), 4)
        is_known = snapshot.knows_pods or item.terms.is_dra
        return {
            "resource": item.resource.name,
            "name": unit.name,
            "address": unit.address,
            "model": facts.model,
            "driver": facts.driver,
            "vram_bytes": facts.memory,
            "numa_node": item.device.numa_node,
            "pci_path": unit.address and list(unit.hardware.pci_path),
            "healthy": not faults,
            "faults": list(map(fault_record, faults)),
            "withheld": wait and _withheld(wait),
            "shares": len(item.device.ids),
            "shares_in_use": (in_use if in_use % 1 else int(in_use)) if is_known else None,
            **self._holders(held, unit.name, facts.memory, item.terms.naming),
        }

    def _holders(
        self,
        held: Sequence[Allocation],
        device: str,
        vram: int | None = None,
        naming: str | None = None,
    ) -> Record:
        containers = shares.by_container(held).items()
        return {
            "pods": [
                self._pod(container, own, device, vram, naming) for container, own in containers
            ],
            "claims": [claim for each in held if each.is_recorded and (claim := _claim(each))],
        }

    def _usage(self, use: Use, device: Record | None, knows_pods: bool) -> Record:
        who, name = use.container, device["name"] if device else use.address
        share, over, own = None, [], None
        if device and knows_pods:
            own = next((pod for pod in device["pods"] if _container(pod) == who), None)
            share = own["share"] if own else 0
            if device["claims"] and not share:  # Older kubelets do not say who has which claim.
                share = None
        limit, enforced = own and own["memory_limit_bytes"], own or self._enforced(who, name, ())
        if device and share is not None:
            if max(use.engines.values(), default=0) > share + TOLERANCE:
                over.append("compute")
            if device["vram_bytes"] and (shares.vram_in(use.memory) or 0) > (limit or 0):
                over.append("memory")
        return {
            **_names(who),
            "device": device and name,
            "address": use.address,
            "engines": {engine: round(busy, 4) for engine, busy in use.engines.items()},
            "memory_bytes": use.memory,
            "claims": own.get("claims", []) if own else [],
            "share": share,
            "over_share": over,
            "memory_limit_bytes": limit,
            "enforced_by": enforced["enforced_by"],
            "enforcement_notes": enforced["enforcement_notes"],
        }

    def _pod(
        self,
        container: Container,
        own: Sequence[Allocation],
        device: str,
        vram: int | None,
        naming: str | None,
    ) -> Record:
        record: Record = {
            **_names(container),
            "held_as": own[0].terms.plugin,
            "on_earlier_terms": any(each.terms.naming != naming for each in own),
            "share": round(shares.part_of(own), 9),
            "memory_limit_bytes": shares.memory_of(own, vram),
        }
        if claims := [each.holder.share for each in own if each.holder.share]:
            record["claims"] = sorted({each.claim for each in claims})
            record["share_memory_bytes"] = sum(each.memory or 0 for each in claims) or None
        else:
            record["ids"] = [one for each in own for one in each.ids]
        return record | self._enforced(container, device, own)

    def _enforced(self, container: Container, device: str, own: Sequence[Allocation]) -> Record:
        by, notes = in_hardware(own, self.snapshot().placement)
        if self.enforcement:
            status = self.enforcement.status(Tenant(container.namespace, container.pod, device))
            by, notes = by + status.by, notes + status.notes
        return {"enforced_by": by, "enforcement_notes": notes}


def _names(who: Container) -> Record:
    return {"namespace": who.namespace, "pod": who.pod, "container": who.container}


def _cut_away(item: Item, snapshot: Snapshot) -> float:
    """The part of a GPU that claims have as slices on demand."""
    hardware, parts = item.unit.hardware, item.terms.parts
    if not hardware.cut or hardware.cut_from:
        return 0
    others = (each for each in snapshot.every_allocation() if each.terms.key != item.unit.key)
    return len({part for each in others if each.part for part in each.terms.parts & parts}) / len(
        parts
    )


def _withheld(wait: Wait) -> Record:
    return {"reason": wait.reason, "pods": [pod._asdict() for pod in pods_of(wait.allocations)]}


def _claim(allocation: Allocation) -> Record | None:
    if not (share := allocation.holder.share):
        return None
    names = {"namespace": share.namespace, "claim": share.claim, "device": allocation.ids[0]}
    return names | {"share": allocation.part, "memory_bytes": share.memory}


def fault_record(fault: Fault) -> Record:
    return {
        "check": fault.check,
        "reason": fault.reason,
        "since": iso_time(fault.since),
        "loses_work": fault.loses_work,
        "cure": fault.cure,
    }
