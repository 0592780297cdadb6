"""The kubelet's side of the device plugin API, over one connection."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import grpc

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.model import Mount, Node, StrPath

_TIMEOUT = 30.0


class Refused(Exception):
    """The plugin answered with an error, or is not connected."""


@dataclass(frozen=True)
class DeviceList:
    """One ListAndWatch message.

    `received` is `time.perf_counter()` when its bytes arrived, before any decoding.
    """

    received: float
    _data: bytes = field(repr=False)

    @cached_property
    def health(self) -> Mapping[str, bool]:
        """Whether each ID is healthy."""
        devices = pb.ListAndWatchResponse.FromString(self._data).devices
        return {device.ID: device.health == "Healthy" for device in devices}

    @property
    def healthy(self) -> list[str]:
        return [each for each, healthy in self.health.items() if healthy]

    @property
    def numa_nodes(self) -> Mapping[str, int]:
        """Of the IDs that have a hint."""
        devices = pb.ListAndWatchResponse.FromString(self._data).devices
        return {device.ID: node.ID for device in devices for node in device.topology.nodes}


@dataclass(frozen=True)
class Allocation:
    """What Allocate gave a container."""

    nodes: list[Node]
    mounts: list[Mount]
    env: dict[str, str]
    cdi_devices: list[str]
    annotations: dict[str, str] = field(default_factory=dict)


class Client:
    def __init__(self, path: StrPath) -> None:
        self.channel = rpc.connect(path, "kubelet-stand-in")
        self._service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
        self.pre_start_required = False  # As of the last call of `options`.

    def close(self) -> None:
        self.channel.close()

    def options(self) -> pb.DevicePluginOptions:
        options: pb.DevicePluginOptions = self._call("GetDevicePluginOptions", pb.Empty())
        self.pre_start_required = options.pre_start_required
        return options

    def lists(self) -> Iterator[DeviceList]:
        """Ends with the stream, however that ends."""

        def stamp(data: bytes) -> DeviceList:
            return DeviceList(time.perf_counter(), data)

        try:
            yield from rpc.method(self.channel, self._service, "ListAndWatch", stamp)(pb.Empty())
        except (grpc.RpcError, ValueError):  # ValueError: the channel was closed first
            return

    def prefer(self, size: int, available: Iterable[str], must_include: Iterable[str]) -> list[str]:
        choice = pb.ContainerPreferredAllocationRequest(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        request = pb.PreferredAllocationRequest(container_requests=[choice])
        reply = self._call("GetPreferredAllocation", request)
        return list(reply.container_responses[0].deviceIDs)

    def allocate(self, ids: Iterable[str]) -> Allocation:
        request = pb.AllocateRequest(
            container_requests=[pb.ContainerAllocateRequest(devices_ids=ids)]
        )
        edits = self._call("Allocate", request).container_responses[0]
        return Allocation(
            [Node(n.host_path, n.container_path, permissions=n.permissions) for n in edits.devices],
            [Mount(m.host_path, m.container_path, read_only=m.read_only) for m in edits.mounts],
            dict(edits.envs),
            [device.name for device in edits.cdi_devices],
            dict(edits.annotations),
        )

    def pre_start(self, ids: Iterable[str]) -> None:
        self._call("PreStartContainer", pb.PreStartContainerRequest(devices_ids=ids))

    def _call(self, method: str, request: object) -> Any:
        try:
            return rpc.method(self.channel, self._service, method)(request, timeout=_TIMEOUT)
        except grpc.RpcError as error:
            raise Refused(error.details()) from None
        except ValueError:
            raise Refused("the connection is closed") from None
