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
from fastdp.kubelet.link import Handshake
from fastdp.model import Error, explain
from fastdp.tally import Tally

log = logging.getLogger(__name__)

# The kubelet takes the first of each kind that it knows.
VERSIONS = (
    "v1.DRAPlugin",
    "v1beta1.DRAPlugin",
    "v1.DRAResourceHealth",
    "v1alpha1.DRAResourceHealth",
)
RESEND = 10.0  # the kubelet forgets a device's health after 30 s


class DraPlugin:
    def __init__(self, node: str, pool: Pool, preparer: Preparer) -> None:
        self._node, self._pool, self._preparer = node, pool, preparer
        self.link = Handshake()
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

    def NodePrepareResources(self, request: pb.Claims, _context: object) -> pb.Prepared:
        reply = pb.Prepared()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            answer.Clear()
            try:
                claim = self._preparer.prepare(asked.uid, asked.namespace, asked.name)
            except Error as error:
                answer.error = _failure("prepare", asked, error)
                continue
            for index, each in enumerate(claim.devices):
                answer.devices.add(
                    requests=[each.request],
                    pool=each.pool,
                    device=each.device,
                    cdi_devices=[self._preparer.specs.device(claim, index)],
                    share_id=each.share_id,
                )
            log.debug("prepared %s/%s", claim.namespace, claim.name)
        return reply

    def NodeUnprepareResources(self, request: pb.Claims, _context: object) -> pb.Unprepared:
        reply = pb.Unprepared()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            try:
                self._preparer.unprepare(asked.uid)
            except Error as error:
                answer.error = _failure("unprepare", asked, error)
        return reply

    def NodeWatchResources(
        self, _request: object, context: grpc.ServicerContext
    ) -> Iterator[health_pb.HealthList]:
        stream = self.link.open(context)
        causes = self._causes()
        while stream.wait(RESEND):
            known, causes = causes, self._causes()
            message, now = health_pb.HealthList(), int(time.time())
            for name, entry in self._pool.entries().items():
                message.devices.add(
                    device={"pool": self._node, "device": name},
                    health=health_pb.UNHEALTHY if entry.faults else health_pb.HEALTHY,
                    updated=now,
                    message=explain(entry.faults)[:1024],
                )
            yield message
            for tally, caused_at in causes.items() - known.items():
                tally.sent(time.monotonic() - caused_at)

    def _causes(self) -> dict[Tally, float]:
        return {each.tally: each.inventory.caused_at for each in self._pool.members.values()}


def _failure(verb: str, claim: pb.Claim, error: Error) -> str:
    log.warning("cannot %s %s/%s: %s", verb, claim.namespace, claim.name, error)
    return str(error)
