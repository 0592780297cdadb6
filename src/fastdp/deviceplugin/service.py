"""The five calls of the device plugin API, v1beta1."""

import logging
from collections.abc import Iterator, Sequence
from typing import NoReturn

import grpc

from fastdp.allocations import replay
from fastdp.allocations.gate import Refused
from fastdp.allocations.state import NodeState
from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.deviceplugin import policies
from fastdp.deviceplugin.catalog import Catalog, encode_edits
from fastdp.deviceplugin.lister import Lister
from fastdp.deviceplugin.topology import Scores
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Listed
from fastdp.kubelet.link import Link
from fastdp.model import Device, combine
from fastdp.runtime.watchdog import Watched

log = logging.getLogger(__name__)

VERSION = "v1beta1"
_SERVICE = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
_CODES = {
    "unknown": grpc.StatusCode.NOT_FOUND,
    "unhealthy": grpc.StatusCode.FAILED_PRECONDITION,
    "withheld": grpc.StatusCode.FAILED_PRECONDITION,
    "other": grpc.StatusCode.INTERNAL,
}


class DevicePlugin:
    def __init__(self, name: str, state: NodeState, link: Link) -> None:
        self.handlers = [rpc.handler(_SERVICE, self)]
        self._name, self._state, self._link = name, state, link
        self._admitting = Watched(f"admitting a container to {name}")
        self._catalog = Catalog(())  # The latest one, which all streams share.
        self._replies: dict[str, tuple[Device, bytes]] = {}  # For a device alone, by its name.

    def GetDevicePluginOptions(
        self, _request: object, context: grpc.ServicerContext
    ) -> pb.DevicePluginOptions:
        self._link.options_requested(context)
        return pb.DevicePluginOptions(
            pre_start_required=replay.is_checked(self._name, self._state.snapshot().placement),
            get_preferred_allocation_available=True,
        )

    def ListAndWatch(self, _request: object, context: grpc.ServicerContext) -> Iterator[bytes]:
        return Lister(context, self._name, self._state, self._catalog_of, self._link).lists()

    def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, _context: object
    ) -> pb.PreferredAllocationResponse:
        """Never fails: the kubelet would reject the pod."""
        self._link.note_call()
        snapshot = self._state.snapshot()
        items = snapshot.placement.of_plugin(self._name)
        owners = {
            each: index
            for index, item in enumerate(items)
            if item.unit.key not in snapshot.faults and item.unit.key not in snapshot.withheld
            for each in item.ids
        }
        places = [(item.device.numa_node, *item.unit.hardware.pci_path) for item in items]
        policy, scores = (items and items[0].resource.policy) or "none", _scores(items)
        response = pb.PreferredAllocationResponse()
        for each in request.container_requests:
            wanted = each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size
            with self._admitting:
                ids = policies.choose(policy, owners, *wanted, places, scores)
            response.container_responses.add(deviceIDs=ids)
        return response

    def Allocate(self, request: pb.AllocateRequest, context: grpc.ServicerContext) -> bytes:
        self._link.note_call()
        replies = []
        for container in request.container_requests:
            ids = container.devices_ids[:]
            try:
                with self._state.gate.admit(self._name, ids) as items, self._admitting:
                    replies.append(self._reply(items))
            except Refused as refusal:
                self._refuse(context, refusal)
            self._state.counters.count(self._name, "allocation")
            log.debug("%s: allocated %s", self._name, ids)
        return b"".join(replies)

    def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> pb.PreStartContainerResponse:
        """The kubelet calls it before each start of a container, and tries again if it fails."""
        self._link.note_call()
        try:
            held = self._state.gate.admit_start(self._name, request.devices_ids[:])
        except Refused as refusal:
            self._refuse(context, refusal)
        try:
            with self._admitting:
                self._state.editor.before_start(held)
        except Refused as refusal:
            self._state.counters.count(self._name, "refusal", refusal.cause)
            self._refuse(context, refusal)
        return pb.PreStartContainerResponse()

    def healthy_ids(self) -> Iterator[str]:
        snapshot = self._state.snapshot()
        return self._catalog_of(snapshot.lists.get(self._name, ())).healthy_ids(snapshot.faults)

    def _catalog_of(self, rows: Sequence[Listed]) -> Catalog:
        if (catalog := self._catalog).rows != rows:
            catalog = self._catalog = Catalog(rows, catalog)
        return catalog

    def _reply(self, items: Sequence[Item]) -> bytes:
        if len(items) != 1 or not self._state.editor.adds_nothing(items[0]):
            return encode_edits(self._state.editor.for_plugin(items))
        device = items[0].device
        known, reply = self._replies.get(device.name, (None, b""))
        if known is not device:
            _, reply = self._replies[device.name] = device, encode_edits(combine([device]))
        return reply

    def _refuse(self, context: grpc.ServicerContext, refusal: Refused) -> NoReturn:
        log.warning("%s: refusing a container: %s", self._name, refusal)
        context.abort(_CODES[refusal.cause], f"{self._name}: {refusal}"[:1000])


def _scores(items: Sequence[Item]) -> Scores:
    linked = {item.unit.key: index for index, item in enumerate(items) if item.unit.hardware.links}
    return {
        (index, linked[key]): score
        for index in linked.values()
        for key, score in items[index].unit.hardware.links
        if key in linked
    }
