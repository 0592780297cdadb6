"""DRAPlugin and DRAResourceHealth, each in two versions from one implementation."""

import logging
import time
from collections.abc import Iterator

import grpc

from fastdp.api import dra_pb2 as pb
from fastdp.api import drahealth_pb2 as health_pb
from fastdp.api import rpc
from fastdp.dra.pool import Pool
from fastdp.dra.prepare import Preparer
from fastdp.health.counters import Counters
from fastdp.kubelet.handshake import Handshake
from fastdp.model import Error, explain
from fastdp.runtime.text import describe

log = logging.getLogger(__name__)

# The kubelet takes the first of each kind that it knows.
VERSIONS = (
    "v1.DRAPlugin",
    "v1beta1.DRAPlugin",
    "v1.DRAResourceHealth",
    "v1alpha1.DRAResourceHealth",
)
RESEND = 10.0  # The kubelet forgets a device's health after 30 s.


class DraPlugin:
    def __init__(self, node: str, pool: Pool, preparer: Preparer, link: Handshake) -> None:
        self._node, self._pool, self._preparer = node, pool, preparer
        self.link = link
        plugin = pb.DESCRIPTOR.services_by_name["DRAPlugin"]
        health = health_pb.DESCRIPTOR.services_by_name["DRAResourceHealth"]
        self.handlers = [
            rpc.handler(service, self, package)
            for service, package in (
                (plugin, "k8s.io.kubelet.pkg.apis.dra.v1"),
                (plugin, "k8s.io.kubelet.pkg.apis.dra.v1beta1"),
                (health, "v1"),
                (health, "v1alpha1"),
            )
        ]

    def has_devices(self) -> bool:
        return any(offer.inventory.snapshot.present() for offer in self._pool.offers())

    def NodePrepareResources(
        self, request: pb.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodePrepareResourcesResponse:
        reply = pb.NodePrepareResourcesResponse()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            answer.Clear()
            try:
                self._preparer.forget_if_moved(asked.uid)
                claim = self._preparer.prepare(asked.uid, asked.namespace, asked.name, context)
            except Exception as error:  # An odd reply about one claim must not fail the others.
                answer.error = _failure("prepare", asked, error)
                continue
            for index, each in enumerate(claim.devices):
                answer.devices.add(
                    request_names=[each.request],
                    pool_name=each.pool,
                    device_name=each.device,
                    cdi_device_ids=[self._preparer.specs.device(claim, index), *each.cdi_devices],
                    share_id=each.share_id,
                )
            log.debug("prepared %s/%s", claim.namespace, claim.name)
        return reply

    def NodeUnprepareResources(
        self, request: pb.NodeUnprepareResourcesRequest, _context: object
    ) -> pb.NodeUnprepareResourcesResponse:
        reply = pb.NodeUnprepareResourcesResponse()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            try:
                self._preparer.unprepare(asked.uid)
            except Error as error:
                answer.error = _failure("unprepare", asked, error)
        return reply

    def NodeWatchResources(
        self, _request: object, context: grpc.ServicerContext
    ) -> Iterator[health_pb.NodeWatchResourcesResponse]:
        stream = self.link.open(context)
        causes = self._causes()
        while stream.wait(RESEND):
            known, causes = causes, self._causes()
            message, now = health_pb.NodeWatchResourcesResponse(), int(time.time())
            for name, entry in self._pool.entries().items():
                message.devices.add(
                    device={"pool_name": self._node, "device_name": name},
                    health=health_pb.UNHEALTHY if entry.faults else health_pb.HEALTHY,
                    last_updated_time=now,
                    message=explain(entry.faults)[:1024],
                )
            yield message
            for counters, caused_at in causes.items() - known.items():
                counters.sent(time.monotonic() - caused_at)

    def _causes(self) -> dict[Counters, float]:
        return {offer.counters: offer.inventory.caused_at for offer in self._pool.offers()}


def _failure(verb: str, claim: pb.Claim, error: Exception) -> str:
    log.warning("cannot %s %s/%s: %s", verb, claim.namespace, claim.name, describe(error))
    return describe(error)
