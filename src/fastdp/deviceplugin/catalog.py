"""A set of devices prepared for the wire, so that a change of health costs only a join."""

import logging
from functools import cached_property
from typing import NamedTuple

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.deviceplugin.topology import Place
from fastdp.limits import MAX_LIST_BYTES
from fastdp.model import Device, Faults

log = logging.getLogger(__name__)


class _Encoded(NamedTuple):
    """A device's part of a list. Encoded messages add up to the message with all their items."""

    device: Device
    healthy: bytes
    unhealthy: bytes


class Catalog:
    def __init__(self, devices: tuple[Device, ...], previous: "Catalog | None" = None) -> None:
        self.devices = devices
        self.left_out: list[str] = []
        self._encoded: dict[str, _Encoded] = {}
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

    def listing(self, faults: Faults) -> bytes:
        return b"".join(
            [e.unhealthy if name in faults else e.healthy for name, e in self._encoded.items()]
        )

    @cached_property
    def places(self) -> list[Place]:
        return [device._place for device in self.devices]

    @cached_property
    def owners(self) -> dict[str, int]:
        """Each listed ID's device, as an index into `devices`."""
        return {
            each: index
            for index, device in enumerate(self.devices)
            if device.name in self._encoded
            for each in device.ids
        }


def _listed_alike(old: Device, new: Device) -> bool:
    return old is new or (old.ids == new.ids and old.numa_node == new.numa_node)


def _encode(device: Device, health: str) -> bytes:
    numa_node = device.numa_node
    topology = None if numa_node is None else pb.Topology(nodes=[pb.NumaNode(id=numa_node)])
    message = pb.DeviceList()
    for each in device.ids:
        message.devices.add(id=each, health=health, topology=topology)
    return message.SerializeToString()
