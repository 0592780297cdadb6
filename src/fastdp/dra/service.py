"""DRAPlugin and DRAResourceHealth, each in two versions from one implementation."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import grpc

from fastdp.allocations.state import NodeState
from fastdp.api import dra_pb2 as pb
from fastdp.api import drahealth_pb2 as health_pb
from fastdp.api import rpc
from fastdp.dra.describe import pool_of
from fastdp.dra.prepare import ANSWER_TIME, Preparer
from fastdp.inventory.snapshot import Snapshot
from fastdp.kubelet.handshake import Handshake
from fastdp.kubelet.sockets import WORKERS
from fastdp.model import Error, explain
from fastdp.runtime.calls import Pool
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
_DEADLINE = 45.0  # Seconds, for a client that sets none. The kubelet's is the same.
_LINGER = 2.0  # Seconds in which the kubelet has surely read a reply.

T = TypeVar("T")


class DraPlugin:
    def __init__(
        self, driver: str, node: str, state: NodeState, preparer: Preparer, link: Handshake
    ) -> None:
        self._driver, self._node, self._state = driver, node, state
        self._preparer, self._link, self._workers = preparer, link, Pool(WORKERS, "claims")
        self._asked_for: set[str] = set()  # The kubelet unprepares these UIDs, even if refused.
        self._unprepared_at = -_LINGER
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

    def is_needed(self) -> bool:
        """A driver that closed with its last claim could lose that reply, and gets no retry."""
        return bool(self._asked_for) or time.monotonic() < self._unprepared_at + _LINGER

    def NodePrepareResources(
        self, request: pb.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodePrepareResourcesResponse:
        reply = pb.NodePrepareResourcesResponse()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            answer.Clear()
            self._asked_for.add(asked.uid)
            try:
                prepare = partial(
                    self._preparer.prepare, asked.uid, asked.namespace, asked.name, context
                )
                claim, names = self._in_time(prepare, context)
            except Exception as error:  # An odd reply about one claim must not fail the others.
                answer.error = _failure("prepare", asked, error)
                continue
            for each, own in zip(claim.devices, names, strict=True):
                answer.devices.add(
                    request_names=[each.request],
                    pool_name=each.pool,
                    device_name=each.device,
                    cdi_device_ids=own,
                    share_id=each.share_id,
                )
            log.debug("prepared %s/%s", claim.namespace, claim.name)
        return reply

    def NodeUnprepareResources(
        self, request: pb.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> pb.NodeUnprepareResourcesResponse:
        reply = pb.NodeUnprepareResourcesResponse()
        for asked in request.claims:
            answer = reply.claims.get_or_create(asked.uid)
            self._asked_for.add(asked.uid)
            try:
                self._in_time(partial(self._preparer.unprepare, asked.uid), context)
                self._unprepared_at = time.monotonic()
                self._asked_for.discard(asked.uid)
            except Error as error:
                answer.error = _failure("unprepare", asked, error)
        return reply

    def NodeWatchResources(
        self, _request: object, context: grpc.ServicerContext
    ) -> Iterator[health_pb.NodeWatchResourcesResponse]:
        stream, sent = self._link.open(context), self._state.snapshot()

        def on_change(snapshot: Snapshot) -> None:
            if not snapshot.offers_the_same_as(sent):
                stream.wake()

        with self._state.streams.subscribed(self._driver, on_change):
            while stream.wait(RESEND):
                earlier, sent = sent, self._state.snapshot()
                if not self._state.snapshot().offers_the_same_as(sent):
                    stream.wake()  # It changed while `on_change` still saw the earlier one.
                yield self._health(sent)
                resources = sent.placement.plugins.get(self._driver, ())
                for each in resources if not sent.offers_the_same_as(earlier) else ():
                    self._state.counters.sent(each.name, time.monotonic() - sent.caused_at)

    def _in_time(self, work: Callable[[], T], context: grpc.ServicerContext) -> T:
        """Another thread does the work, so that a hung disk leaves no call unanswered."""
        seconds, working = min(context.time_remaining(), _DEADLINE), self._workers.submit(work)
        try:
            return working.result(max(seconds - ANSWER_TIME, seconds / 2))
        except TimeoutError:
            working.cancel()
            raise Error("it takes too long: the state disk or the API server may hang") from None

    def _health(self, snapshot: Snapshot) -> health_pb.NodeWatchResourcesResponse:
        message, now = health_pb.NodeWatchResourcesResponse(), int(time.time())
        for name, item in snapshot.placement.by_id(self._driver).items():
            faults = snapshot.faults_of(item)
            message.devices.add(
                device={"pool_name": pool_of(item, self._node), "device_name": name},
                health=health_pb.UNHEALTHY if faults else health_pb.HEALTHY,
                last_updated_time=now,
                message=explain(faults)[:1024],
            )
        return message


def _failure(verb: str, claim: pb.Claim, error: Exception) -> str:
    log.warning("cannot %s %s/%s: %s", verb, claim.namespace, claim.name, describe(error))
    return describe(error)
