"""The five calls of the device plugin API, v1beta1."""

import logging
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NoReturn

import grpc

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.deviceplugin import policies
from fastdp.deviceplugin.catalog import Catalog
from fastdp.inventory import Inventory
from fastdp.kubelet.link import Link
from fastdp.model import Device, Faults, Grant, Granter, explain, grant
from fastdp.tally import Tally

log = logging.getLogger(__name__)

VERSION = "v1beta1"
_CODES = {
    "unknown": grpc.StatusCode.NOT_FOUND,
    "unhealthy": grpc.StatusCode.FAILED_PRECONDITION,
    "other": grpc.StatusCode.INTERNAL,
}

PreStart = Callable[[list[Device]], object]


class DevicePlugin:
    """`policy` and `grant` may be replaced while it serves; `pre_start` only before."""

    def __init__(self, name: str, inventory: Inventory, tally: Tally) -> None:
        self.name = name
        self.policy = "none"
        self.grant: Granter = grant
        self.pre_start: PreStart | None = None
        self.link = Link()
        self.handler = rpc.handler(pb.DESCRIPTOR.services_by_name["DevicePlugin"], self)
        self._inventory, self._tally = inventory, tally
        self._catalog = Catalog(())

    def GetDevicePluginOptions(self, _request: object, context: grpc.ServicerContext) -> pb.Options:
        self.link.greet(context)
        return pb.Options(
            pre_start_required=self.pre_start is not None,
            get_preferred_allocation_available=True,
        )

    def ListAndWatch(self, _request: object, context: grpc.ServicerContext) -> Iterator[bytes]:
        stream = self.link.open(context)
        self._inventory.subscribe(stream.ring)
        try:
            sent = None
            while stream.wait():
                caused_at = self._inventory.caused_at
                catalog, faults = self._current()
                listing = catalog.listing(faults)
                if listing != sent:
                    yield listing
                    if sent is not None and self.link.is_kubelets(stream):
                        self._tally.sent(monotonic() - caused_at)
                    sent = listing
        finally:
            self._inventory.unsubscribe(stream.ring)

    def GetPreferredAllocation(
        self, request: pb.PreferenceRequest, _context: object
    ) -> pb.PreferenceResponse:
        """Never fails: the kubelet would reject the pod."""
        catalog, faults = self._current()
        owners = catalog.owners
        if faults:
            owners = {k: i for k, i in owners.items() if catalog.devices[i].name not in faults}
        response = pb.PreferenceResponse()
        for each in request.containers:
            ids = policies.choose(
                self.policy, owners, each.available, each.must_include, each.size, catalog.places
            )
            response.containers.add(ids=ids)
        return response

    def Allocate(
        self, request: pb.AllocateRequest, context: grpc.ServicerContext
    ) -> pb.AllocateResponse:
        response = pb.AllocateResponse()
        for container in request.containers:
            devices, faults = self._resolve(container.ids, context)
            for device in devices if faults else ():
                if device.name in faults:
                    asked = next(each for each in container.ids if each in device.ids)
                    reason = f"{asked} is unhealthy: {explain(faults[device.name])}"
                    self._refuse(context, "unhealthy", reason)
            _fill(response.containers.add(), self.grant(devices))
            self._tally.allocated()
            log.debug("%s: allocated %s", self.name, container.ids)
        return response

    def PreStartContainer(self, request: pb.DeviceIds, context: grpc.ServicerContext) -> pb.Empty:
        if self.pre_start:
            devices, _ = self._resolve(request.ids, context)
            try:
                self.pre_start(devices)
            except Exception as error:
                self._refuse(context, "other", f"pre-start failed: {error}")
        return pb.Empty()

    def _current(self) -> tuple[Catalog, Faults]:
        devices, faults = self._inventory.snapshot
        catalog = self._catalog
        if catalog.devices is not devices:
            catalog = self._catalog = Catalog(devices, catalog)
        return catalog, faults

    def _resolve(
        self, ids: Sequence[str], context: grpc.ServicerContext
    ) -> tuple[list[Device], Faults]:
        """The devices behind the IDs, each once and in the list's order."""
        catalog, faults = self._current()
        try:
            indexes = {catalog.owners[each] for each in ids}
        except KeyError as error:
            self._refuse(context, "unknown", f"unknown device ID {error}")
        return [catalog.devices[index] for index in sorted(indexes)], faults

    def _refuse(self, context: grpc.ServicerContext, kind: str, why: str) -> NoReturn:
        log.warning("%s: refusing a container: %s", self.name, why)
        self._tally.count("refusal", kind)
        context.abort(_CODES[kind], f"{self.name}: {why}"[:1000])


def _fill(edits: pb.ContainerEdits, granted: Grant) -> None:
    for node in granted.nodes:
        edits.devices.add(**vars(node))
    for mount in granted.mounts:
        edits.mounts.add(**vars(mount))
    for name in granted.cdi_devices:
        edits.cdi_devices.add(name=name)
    for key, value in granted.env.items():
        edits.envs[key] = value
