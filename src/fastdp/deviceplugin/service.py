"""The five calls of the device plugin API, v1beta1."""

import logging
from collections.abc import Iterator, Sequence
from typing import NoReturn

import grpc

from fastdp.allocations.edits import Editor
from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.deviceplugin import policies
from fastdp.deviceplugin.catalog import Catalog, Catalogs, encode_edits
from fastdp.deviceplugin.lister import Lister
from fastdp.deviceplugin.topology import Scores
from fastdp.health.counters import Counters
from fastdp.inventory.inventory import Inventory, Snapshot
from fastdp.inventory.kind import Item
from fastdp.kubelet.link import Link
from fastdp.model import Faults, explain
from fastdp.runtime.watchdog import Watched

log = logging.getLogger(__name__)

VERSION = "v1beta1"
_SERVICE = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
_CODES = {
    "unknown": grpc.StatusCode.NOT_FOUND,
    "unhealthy": grpc.StatusCode.FAILED_PRECONDITION,
    "other": grpc.StatusCode.INTERNAL,
}


class DevicePlugin:
    def __init__(
        self, inventory: Inventory, editor: Editor, counters: Counters, link: Link
    ) -> None:
        self.handlers = [rpc.handler(_SERVICE, self)]
        self._name = inventory.snapshot.resource.name
        self._inventory, self._editor, self._counters, self._link = (
            inventory,
            editor,
            counters,
            link,
        )
        self._admitting = Watched(f"admitting a container to {self._name}")
        self._catalogs = Catalogs()

    def has_devices(self) -> bool:
        return bool(self._inventory.snapshot.present())

    def GetDevicePluginOptions(
        self, _request: object, context: grpc.ServicerContext
    ) -> pb.DevicePluginOptions:
        self._link.options_requested(context)
        return pb.DevicePluginOptions(
            pre_start_required=self._inventory.snapshot.resource.pre_start is not None,
            get_preferred_allocation_available=True,
        )

    def ListAndWatch(self, _request: object, context: grpc.ServicerContext) -> Iterator[bytes]:
        return Lister(context, self._inventory, self._catalogs, self._counters, self._link).lists()

    def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, _context: object
    ) -> pb.PreferredAllocationResponse:
        """Never fails: the kubelet would reject the pod."""
        (resource, _, items, faults), catalog = self._current()
        owners = catalog.owners
        if faults:
            owners = {k: i for k, i in owners.items() if items[i].unit.name not in faults}
        places = [(item.device.numa_node, *item.unit.hardware.pci_path) for item in items]
        scores = _scores(items)
        response = pb.PreferredAllocationResponse()
        for each in request.container_requests:
            wanted = each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size
            with self._admitting:
                ids = policies.choose(resource.policy, owners, *wanted, places, scores)
            response.container_responses.add(deviceIDs=ids)
        return response

    def Allocate(self, request: pb.AllocateRequest, context: grpc.ServicerContext) -> bytes:
        replies = []
        for container in request.container_requests:
            ids = container.devices_ids[:]
            items, faults, catalog = self._resolve(ids, context)
            for *_, device in items if faults else ():
                if device.name in faults:
                    asked = next(each for each in ids if each in device.ids)
                    reason = f"{asked} is unhealthy: {explain(faults[device.name])}"
                    self._refuse(context, "unhealthy", reason)
            if objection := self._editor.objection(ids):
                self._refuse(context, "other", objection)
            with self._admitting:
                if len(items) == 1 and self._editor.adds_nothing(items):
                    replies.append(catalog.reply(items[0].device))
                else:
                    replies.append(encode_edits(self._editor.grant(items)))
            self._counters.allocated()
            log.debug("%s: allocated %s", self._name, ids)
        return b"".join(replies)

    def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> pb.PreStartContainerResponse:
        if pre_start := self._inventory.snapshot.resource.pre_start:
            items, _, _ = self._resolve(request.devices_ids, context)
            try:
                with self._admitting:
                    pre_start([item.device for item in items])
            except Exception as error:
                self._refuse(context, "other", f"pre-start failed: {error}")
        return pb.PreStartContainerResponse()

    def _current(self) -> tuple[Snapshot, Catalog]:
        snapshot = self._inventory.settled()
        return snapshot, self._catalogs.of(snapshot.items)

    def _resolve(
        self, ids: Sequence[str], context: grpc.ServicerContext
    ) -> tuple[list[Item], Faults, Catalog]:
        """The items behind the IDs, each once and in the list's order."""
        snapshot, catalog = self._current()
        try:
            indexes = sorted(set(map(catalog.owners.__getitem__, ids)))
        except KeyError as error:
            self._refuse(context, "unknown", f"unknown device ID {error}")
        return [snapshot.items[index] for index in indexes], snapshot.faults, catalog

    def _refuse(self, context: grpc.ServicerContext, kind: str, why: str) -> NoReturn:
        log.warning("%s: refusing a container: %s", self._name, why)
        self._counters.count("refusal", kind)
        context.abort(_CODES[kind], f"{self._name}: {why}"[:1000])


def _scores(items: Sequence[Item]) -> Scores:
    linked = {item.unit.key: index for index, item in enumerate(items) if item.unit.hardware.links}
    return {
        (index, linked[key]): score
        for index in linked.values()
        for key, score in items[index].unit.hardware.links
        if key in linked
    }
