"""The daemon's state as plain records: what /devices and /usage return, and metrics are made of."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Protocol

from fastdp.config import Resource
from fastdp.inventory import Inventory
from fastdp.kubelet.podresources import Held
from fastdp.model import Device, Fault, Share
from fastdp.sources.facts import Facts
from fastdp.sources.gpus import Gpu
from fastdp.tally import Tally

if TYPE_CHECKING:
    from fastdp.observe.usage import Use

Record = dict[str, Any]
_TOLERANCE = 0.02  # a pod that keeps exactly to its share still jitters around it


class Served(Protocol):
    inventory: Inventory
    tally: Tally

    @property
    def listening(self) -> bool: ...

    def shares(self) -> list[Share] | None: ...


class View:
    def __init__(self, served: Callable[[], Mapping[Resource, Served]], facts: Facts) -> None:
        self.served, self._facts = served, facts
        self.held: Sequence[Held] | None = None
        """None while the kubelet has not said."""
        self.uses: Callable[[], Sequence[Use]] | None = None

    def devices(self) -> list[Record]:
        return [record for each in self.served().items() for record in self._devices(*each)]

    def usage(self, devices: Sequence[Record]) -> list[Record]:
        by_address = {device["address"]: device for device in devices}
        return (
            [self._usage(use, by_address.get(use.address)) for use in self.uses()]
            if self.uses
            else []
        )

    def _devices(self, resource: Resource, served: Served) -> Iterator[Record]:
        snapshot = served.inventory.snapshot
        shares = served.shares()
        holders = (
            self._holders(resource, snapshot.devices) if shares is None else self._users(shares)
        )
        for device in snapshot.devices:
            faults = snapshot.faults.get(device.name, ())
            card = device.card if isinstance(device, Gpu) else None
            pods = holders.get(device.name, [])
            claims = [share for share in shares or () if share.device == device.name]
            in_use: float | None
            if shares is None:
                in_use = None if self.held is None else _in_use(pods)
            else:
                in_use = round(sum(share.part for share in claims) * len(device.ids), 4)
            yield {
                "resource": resource.name,
                "name": device.name,
                "address": card and card.address,
                "model": card and self._facts.model(card),
                "driver": card and card.driver,
                "vram_bytes": card and (self._facts.vram(card) or resource.memory),
                "numa_node": device.numa_node,
                "pci_path": card and list(card.ancestry),
                "healthy": not faults,
                "faults": list(map(_fault, faults)),
                "shares": len(device.ids),
                "shares_in_use": in_use,
                "pods": pods,
                "claims": list(map(_claim, claims)),
            }

    def _holders(self, resource: Resource, devices: Sequence[Device]) -> dict[str, list[Record]]:
        holding = [held for held in self.held or () if resource.name in held.ids]
        owners = {each: device for device in devices for each in device.ids} if holding else {}
        holders: dict[str, list[Record]] = {}
        for held in holding:
            ids = sorted(owners.keys() & held.ids[resource.name])
            for name in Counter(owners[each].name for each in ids):
                own = [each for each in ids if owners[each].name == name]
                share = len(own) / len(owners[own[0]].ids)
                record = {**held.container._asdict(), "ids": own, "share": share}
                holders.setdefault(name, []).append(record)
        return holders

    def _users(self, shares: Sequence[Share]) -> dict[str, list[Record]]:
        """The containers behind the claims. One that has several on a device has their sum."""
        users: dict[str, list[Record]] = {}
        for held in self.held or ():
            own = [
                share
                for share in shares
                if share.namespace == held.container.namespace
                and share.dra_device in held.claims.get(share.claim, ())
            ]
            for device in dict.fromkeys(share.device for share in own):
                here = [share for share in own if share.device == device]
                record = {
                    **held.container._asdict(),
                    "claims": sorted({share.claim for share in here}),
                    "share": sum(share.part for share in here),
                    "share_memory_bytes": sum(share.memory or 0 for share in here) or None,
                }
                users.setdefault(device, []).append(record)
        return users

    def _usage(self, use: "Use", device: Record | None) -> Record:
        who = use.container._asdict()
        share, over, own = None, [], []
        if device and self.held is not None:
            own = [pod for pod in device["pods"] if who.items() <= pod.items()]
            share = sum(pod["share"] for pod in own)
            if device["claims"] and not share:  # older kubelets do not say who has which claim
                share = None
        if device and share is not None:
            if max(use.engines.values(), default=0) > share + _TOLERANCE:
                over.append("compute")
            claimed = sum(pod.get("share_memory_bytes") or 0 for pod in own)
            vram = sum(size for region, size in use.memory.items() if _is_vram(region))
            if device["vram_bytes"] and vram > (claimed or share * device["vram_bytes"]):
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
        }


def _is_vram(region: str) -> bool:
    return region.startswith(("vram", "local"))


def _in_use(pods: Sequence[Record]) -> int:
    """An init container's IDs go on to the pod's other containers."""
    return len({each for pod in pods for each in pod["ids"]})


def _claim(share: Share) -> Record:
    names = {"namespace": share.namespace, "claim": share.claim, "device": share.dra_device}
    return names | {"share": share.part, "memory_bytes": share.memory}


def _fault(fault: Fault) -> Record:
    since = datetime.fromtimestamp(min(max(fault.since, 0), 2**37), UTC)
    return {"check": fault.check, "reason": fault.reason, "since": since.isoformat("T", "seconds")}
