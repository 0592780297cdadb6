"""A set of devices prepared for the wire, so that a change of health costs only a join."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.inventory.kind import Item
from fastdp.inventory.limits import MAX_LIST_BYTES
from fastdp.model import ContainerEdits, Device, Faults, combine

log = logging.getLogger(__name__)

_MAX_PREPARED_BYTES = 256 << 10  # For the lists that would follow each device's loss.


class _Encoded(NamedTuple):
    """A device's part of a list. Encoded messages add up to the message with all their items."""

    device: Device
    healthy: bytes
    unhealthy: bytes


class Catalog:
    def __init__(self, devices: list[Device], previous: "Catalog | None" = None) -> None:
        self.devices = devices
        self.left_out: list[str] = []
        self._encoded: dict[str, _Encoded] = {}
        self._replies: dict[str, bytes] = {}
        known = previous._encoded if previous else {}
        room = MAX_LIST_BYTES
        for device in devices:
            encoded = known.get(device.name)
            if not (encoded and _listed_alike(encoded.device, device)):
                encoded = _Encoded(device, _encode(device, "Healthy"), _encode(device, "Unhealthy"))
            if len(encoded.unhealthy) <= room:
                room -= len(encoded.unhealthy)
                self._encoded[device.name] = encoded
            else:
                self.left_out.append(device.name)
        if self.left_out and not (previous and previous.left_out == self.left_out):
            log.error(
                "leaving out %s: the list would pass the kubelet's 4 MiB; use fewer shares",
                ", ".join(self.left_out),
            )
        self._all_healthy: bytes = b"".join([each.healthy for each in self._encoded.values()])
        self._first_losses: dict[str, bytes] = {}  # What that list becomes, by the lost device.
        if previous and known == self._encoded and previous._all_healthy == self._all_healthy:
            self._first_losses = previous._first_losses
        elif len(self._encoded) * len(self._all_healthy) <= _MAX_PREPARED_BYTES:
            self._first_losses = {
                name: self._all_healthy.replace(each.healthy, each.unhealthy, 1)
                for name, each in self._encoded.items()
            }

    def listing(self, faults: Faults) -> bytes:
        if not faults:
            return self._all_healthy
        return b"".join(
            [e.unhealthy if name in faults else e.healthy for name, e in self._encoded.items()]
        )

    def after_loss(self, listing: bytes, name: str, stays_listed: bool) -> bytes:
        """What one of this catalog's listings becomes when a healthy device is lost."""
        if listing is self._all_healthy and stays_listed and name in self._first_losses:
            return self._first_losses[name]
        if not (encoded := self._encoded.get(name)):
            return listing
        return listing.replace(encoded.healthy, encoded.unhealthy if stays_listed else b"", 1)

    def reply(self, device: Device) -> bytes:
        """The part of an Allocate reply that gives a container this device and nothing else."""
        if device.name not in self._replies:
            self._replies[device.name] = encode_edits(combine([device]))
        return self._replies[device.name]

    @cached_property
    def owners(self) -> dict[str, int]:
        """Each listed ID's device, as an index into `devices`."""
        return {
            each: index
            for index, device in enumerate(self.devices)
            if device.name in self._encoded
            for each in device.ids
        }


class Catalogs:
    """Remembers the catalog of a resource's latest items. Any thread may ask."""

    def __init__(self) -> None:
        self._latest: tuple[Sequence[Item], Catalog] = (), Catalog([])

    def of(self, items: Sequence[Item]) -> Catalog:
        if not (catalog := self.ready(items)):
            catalog = Catalog([item.device for item in items], self._latest[1])
            self._latest = items, catalog
        return catalog

    def ready(self, items: Sequence[Item]) -> Catalog | None:
        """The latest catalog, if it has these devices. It often does when a GPU has returned."""
        known, catalog = self._latest
        if known is not items:
            if [item.device for item in items] != catalog.devices:
                return None
            self._latest = items, catalog
        return catalog


def _listed_alike(old: Device, new: Device) -> bool:
    return old is new or (old.ids == new.ids and old.numa_node == new.numa_node)


def _encode(device: Device, health: str) -> bytes:
    numa_node = device.numa_node
    topology = None if numa_node is None else pb.TopologyInfo(nodes=[pb.NUMANode(ID=numa_node)])
    message = pb.ListAndWatchResponse()
    for each in device.ids:
        message.devices.add(ID=each, health=health, topology=topology)
    return message.SerializeToString()


def encode_edits(grant: ContainerEdits) -> bytes:
    """One container's part of an Allocate reply."""
    message = pb.AllocateResponse()
    edits = message.container_responses.add(envs=grant.env, annotations=grant.annotations)
    for node in grant.nodes:
        edits.devices.add(**vars(node))
    for mount in grant.mounts:
        edits.mounts.add(**vars(mount))
    for name in grant.cdi_devices:
        edits.cdi_devices.add(name=name)
    return message.SerializeToString()
