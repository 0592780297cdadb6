"""The daemon's state as plain records: what /devices and /usage return, and metrics are made of."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from fastdp.allocations.holders import Holder, Holders
from fastdp.allocations.offer import Offer
from fastdp.allocations.shares import (
    TOLERANCE,
    Enforcement,
    Status,
    Tenant,
    memory_of_part,
    memory_of_shares,
    vram_in,
)
from fastdp.model import Container, Fault, Refusal, Share, Use

Record = dict[str, Any]


class View:
    def __init__(
        self,
        offers: Callable[[], Sequence[Offer]],
        holders: Holders,
        uses: Callable[[], Sequence[Use]] | None,
        enforcement: Enforcement | None,
        refusal: Callable[[], Refusal | None],
    ) -> None:
        """`uses` is None unless usage is sampled."""
        self._enforcement, self.enforces = enforcement, enforcement is not None
        self.offers, self._holders, self.uses, self.refusal = offers, holders, uses, refusal

    def without_pods(self) -> "View":
        return View(self.offers, Holders(list), None, None, self.refusal)

    def state(self) -> Record:
        refusal = self.refusal()
        edit = refusal and {"reason": refusal.reason, "since": _time(refusal.since)}
        return {"devices": self.devices(), "refused_edit": edit}

    def uses_of(self, devices: Sequence[Record]) -> Record:
        usage = self.usage(devices)
        return {"sampled": bool(self.uses), "usage": usage, "evictions": self.evictions()}

    def devices(self) -> list[Record]:
        return [record for offer in self.offers() for record in self._devices(offer)]

    def usage(self, devices: Sequence[Record]) -> list[Record]:
        by_address = {device["address"]: device for device in devices}
        by_name = {device["name"]: device for device in devices}
        return [
            self._usage(use, by_address.get(use.address) or by_name.get(use.device))
            for use in (self.uses() if self.uses else ())
        ]

    def evictions(self) -> list[Record]:
        return [
            {**each.tenant._asdict(), "of": each.of, "time": _time(each.time)}
            for each in (self._enforcement.evictions() if self._enforcement else ())
        ]

    def _devices(self, offer: Offer) -> Iterator[Record]:
        snapshot = offer.inventory.settled()
        holdings = self._holders.holdings(snapshot, offer.shares())
        for item in snapshot.items:
            unit, facts = item.unit, item.facts()
            faults, holding = snapshot.faults.get(unit.name, ()), holdings[unit.name]
            yield {
                "resource": offer.name,
                "name": unit.name,
                "address": unit.address,
                "model": facts.model,
                "driver": facts.driver,
                "vram_bytes": facts.memory,
                "numa_node": item.device.numa_node,
                "pci_path": unit.address and list(unit.hardware.pci_path),
                "healthy": not faults,
                "faults": list(map(fault_record, faults)),
                "shares": len(item.device.ids),
                "shares_in_use": holding.in_use,
                "pods": [self._pod(each, unit.name, facts.memory) for each in holding.holders],
                "claims": list(map(_claim, holding.claims)),
            }

    def _usage(self, use: Use, device: Record | None) -> Record:
        who = use.container._asdict()
        share, over, own = None, [], []
        if device and self._holders.known:
            own = [pod for pod in device["pods"] if who.items() <= pod.items()]
            share = sum(pod["share"] for pod in own)
            if device["claims"] and not share:  # Older kubelets do not say who has which claim.
                share = None
        if device and share is not None:
            if max(use.engines.values(), default=0) > share + TOLERANCE:
                over.append("compute")
            allowed = sum(pod["memory_limit_bytes"] or 0 for pod in own)
            if device["vram_bytes"] and (vram_in(use.memory) or 0) > allowed:
                over.append("memory")
        return {
            **who,
            "device": device and device["name"],
            "address": use.address,
            "engines": {name: round(busy, 4) for name, busy in use.engines.items()},
            "memory_bytes": use.memory,
            "claims": [claim for pod in own for claim in pod.get("claims", ())],
            "share": share,
            "over_share": over,
            "memory_limit_bytes": own[0]["memory_limit_bytes"] if own else None,
            **self._enforced(use.container, device["name"] if device else use.address),
        }

    def _pod(self, holder: Holder, device: str, vram: int | None) -> Record:
        record: Record = {**holder.container._asdict(), "share": holder.part}
        if shares := holder.shares:
            record["claims"] = sorted({share.claim for share in shares})
            record["share_memory_bytes"] = sum(share.memory or 0 for share in shares) or None
            record["memory_limit_bytes"] = memory_of_shares(shares, vram)
        else:
            record |= {"ids": holder.ids, "memory_limit_bytes": memory_of_part(holder.part, vram)}
        return record | self._enforced(holder.container, device)

    def _enforced(self, container: Container, device: str) -> Record:
        tenant = Tenant(container.namespace, container.pod, device)
        status = self._enforcement.status(tenant) if self._enforcement else Status()
        return {"enforced_by": status.by, "enforcement_notes": status.notes}


def _claim(share: Share) -> Record:
    names = {"namespace": share.namespace, "claim": share.claim, "device": share.dra_device}
    return names | {"share": share.part, "memory_bytes": share.memory}


def fault_record(fault: Fault) -> Record:
    return {"check": fault.check, "reason": fault.reason, "since": _time(fault.since)}


def _time(unix: float) -> str:
    return datetime.fromtimestamp(min(max(unix, 0), 2**37), UTC).isoformat("T", "seconds")
