"""Who holds which device, from the kubelet's pod resources and the prepared DRA claims."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from fastdp.inventory.inventory import Snapshot
from fastdp.inventory.kind import Item
from fastdp.model import Container, Device, Error, Held, Pod, Share


class Holder(NamedTuple):
    """What one container holds of one device."""

    container: Container
    part: float  # From 0 to 1.
    ids: Sequence[str] = ()  # Under the device plugin API.
    shares: Sequence[Share] = ()  # Under DRA.
    is_complete: bool = True  # False if its pod has a claim that we have no record of.


class Holding(NamedTuple):
    """Everything that is held of one device."""

    holders: list[Holder]
    claims: list[Share]
    in_use: float | None  # Counted in IDs. None if that is unknown.


class Holders:
    def __init__(self, list_held: Callable[[], Sequence[Held]]) -> None:
        self._list_held = list_held
        self._held: Sequence[Held] | None = None
        self._refreshing = threading.Lock()  # An older answer must not replace a newer one.

    @property
    def known(self) -> bool:
        """Whether the kubelet answered when last asked."""
        return self._held is not None

    def refresh(self) -> None:
        with self._refreshing:
            try:
                self._held = self._list_held()
            except Error:
                self._held = None
                raise

    def pods_with(self, resource: str) -> set[str]:
        """Each as namespace/name."""
        if (known := self._held) is None:
            raise Error("the kubelet has not said who holds what")
        return {"/".join(held.container[:2]) for held in known if resource in held.ids}

    def pods_on(self, item: Item, shares: Sequence[Share] | None) -> list[Pod]:
        """`shares` is None under the device plugin API."""
        if shares is None:
            return self.pods_with_ids(item.resource.name, set(item.device.ids))
        # Older kubelets do not say who has which claim, and a claim's record lacks later pods.
        holders, claims, _ = self._by_claims([item.device], shares)[item.device.name]
        recorded = {Pod(share.namespace, name) for share in claims for _, name in share.pods}
        return sorted(recorded.union(Pod(*holder.container[:2]) for holder in holders))

    def pods_with_ids(self, resource: str, ids: Set[str]) -> list[Pod]:
        found = (
            held for held in self._held or () if not ids.isdisjoint(held.ids.get(resource, ()))
        )
        return sorted({Pod(held.container.namespace, held.container.pod) for held in found})

    def holdings(self, snapshot: Snapshot, shares: Sequence[Share] | None) -> dict[str, Holding]:
        """By device name. `shares` is None under the device plugin API."""
        devices = [item.device for item in snapshot.items]
        if shares is None:
            return self._by_ids(snapshot.resource.name, devices)
        return self._by_claims(devices, shares)

    def _by_ids(self, resource: str, devices: Sequence[Device]) -> dict[str, Holding]:
        known = self._held
        relevant = [held for held in known or () if resource in held.ids]
        owners = {each: device for device in devices for each in device.ids} if relevant else {}
        holders: dict[str, list[Holder]] = {device.name: [] for device in devices}
        for held in relevant:
            by_device = defaultdict(list)
            for each in sorted(owners.keys() & held.ids[resource]):
                by_device[owners[each].name].append(each)
            for name, ids in by_device.items():
                holders[name].append(
                    Holder(held.container, len(ids) / len(owners[ids[0]].ids), ids)
                )
        # An init container's IDs pass to the pod's other containers, so each ID counts once.
        return {
            name: Holding(own, [], None if known is None else len({i for h in own for i in h.ids}))
            for name, own in holders.items()
        }

    def _by_claims(self, devices: Sequence[Device], shares: Sequence[Share]) -> dict[str, Holding]:
        claims, by_claim = defaultdict(list), defaultdict(list)
        for share in shares:
            claims[share.device].append(share)
            by_claim[share.namespace, share.claim, share.dra_device].append(share)
        known = self._held or ()
        unrecorded = {
            (held.container[:2], key[2])
            for held in known
            for key in _keys(held)
            if key not in by_claim
        }
        holders = defaultdict(list)
        for held in known:
            by_device = defaultdict(list)
            for share in (each for key in sorted(_keys(held)) for each in by_claim.get(key, ())):
                by_device[share.device].append(share)
            for name, own in by_device.items():
                is_complete = (held.container[:2], own[0].dra_device) not in unrecorded
                part = sum(share.part for share in own)
                holders[name].append(Holder(held.container, part, (), own, is_complete))
        return {
            device.name: Holding(
                holders[device.name],
                claims[device.name],
                round(sum(share.part for share in claims[device.name]) * len(device.ids), 4),
            )
            for device in devices
        }


def _keys(held: Held) -> set[tuple[str, str, str]]:
    """The namespace, claim and DRA device of each thing that the container holds."""
    namespace = held.container.namespace
    return {(namespace, claim, each) for claim, devices in held.claims.items() for each in devices}
