"""Serves one DRA driver to the kubelet: wires its parts, and starts their threads."""

import contextlib
import logging
from collections import deque
from collections.abc import Sequence

from fastdp.allocations.claims import Claim
from fastdp.allocations.gate import Refused
from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.shares import Limits
from fastdp.allocations.state import NodeState
from fastdp.api.registration_pb2 import PluginInfo
from fastdp.cluster.api import Api
from fastdp.dra.abandoned import AbandonedClaims
from fastdp.dra.active import ActiveInstance
from fastdp.dra.describe import Style
from fastdp.dra.eviction import Evictions
from fastdp.dra.prepare import Preparer
from fastdp.dra.resourceapi import ResourceApi
from fastdp.dra.service import VERSIONS, DraPlugin
from fastdp.dra.slices import Publisher
from fastdp.host.files import ensure_folder
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.host.watch import Watcher
from fastdp.inventory.kind import Item
from fastdp.inventory.terms import Holder
from fastdp.kubelet import podresources
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.handover.peers import Peer, Status
from fastdp.kubelet.handshake import Handshake
from fastdp.kubelet.registration import AwaitWatcher
from fastdp.model import Error
from fastdp.runtime.calls import Call
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config

log = logging.getLogger(__name__)

_EVICT_AFTER = 5.0  # Seconds that a fault must last, besides one health period.
_FIRST_SPECS = 2.0  # Seconds that registration waits for the specs.


class Driver:
    """With no `api`, it only lets earlier claims be prepared again and be unprepared."""

    def __init__(
        self,
        name: str,
        config: Config,
        state: NodeState,
        claims: PreparedClaims,
        api: Api | None,
        supervisor: Supervisor,
        limits: Limits | None,
    ) -> None:
        self.name, self._supervisor, self._kubelet_root = name, supervisor, config.kubelet.root
        node, self._api, self._store = config.cluster.node, ResourceApi(api), claims.store(name)
        try:
            with unwatched():
                ensure_folder(self._store.folder)
        except OSError as error:
            raise Error(f"--dra needs --state-dir {config.state_dir}: {error.strerror}") from None
        self._preparer = Preparer(
            name,
            config,
            state,
            claims,
            self._api,
            on_refused=self._on_refused,
            limits=limits,
        )
        self.reservations = self._preparer.reservations
        abandoned = AbandonedClaims(
            self._api, self._store, self._preparer.release, config.check_period
        )
        # Each look costs a call for every claim, so it is rare unless a new claim is kept waiting.
        self._releaser = Periodic(
            f"check the claims of {name}", abandoned.release, 20 * config.check_period, 1.0
        )
        self._evictions, notices = None, state.notices
        if config.dra and config.dra.evict:
            # A polled fault needs a second reading to show its end.
            grace = _EVICT_AFTER + config.health.period
            self._evictions = Evictions(name, self._api, notices, grace)
        style = Style(name, bool(config.dra and config.dra.share))
        self._publisher = Publisher(
            self._api, node, state.snapshot, style, notices, self._evictions
        )
        self._active = active = ActiveInstance(self._api, node, self._publisher.sync)
        watcher = Watcher(group="kubelet")
        link = Handshake(watcher.wake, exclusive=lambda: active.exclusive)
        # One socket does for both: an empty endpoint means the registration socket itself.
        info = PluginInfo(type="DRAPlugin", name=name, supported_versions=VERSIONS)
        self._plugin = DraPlugin(name, node, state, self._preparer, link)
        try:
            self.endpoint = Endpoint(
                name,
                self._plugin.handlers,
                state,
                registration=AwaitWatcher(config.kubelet.registry, info, link),
                link=link,
                watcher=watcher,
                on_peers=self._on_peers,
                obstacle=lambda: active.obstacle,
                writing=lambda: active.writing,
            )
        except Error as error:
            raise Error(f"--kubelet-dir {config.kubelet.root}: {error}") from None
        self._specs = Periodic(f"keep the CDI specs of {name}", self._keep_specs, RESCAN_PERIOD)
        self._slices = Periodic(
            f"publish the slices of {name}", self._publish, 10 * RESCAN_PERIOD, 0.05
        )
        watch = Periodic(f"watch the slices of {name}", self._watch, 1.0)
        # It has a thread of its own, since keeping the specs waits for the state disk.
        self._guard = Periodic(f"check the CDI specs of {name}", self._withdraw, 3600)
        self._workers = [
            self._guard,
            self._specs,
            *([self._slices, self._releaser, watch] if api else []),
        ]
        self._is_open, self._refused = False, deque[Holder](maxlen=256)
        if not api:
            log.warning(
                "%s: serving its claims until they end, but cannot withdraw its slices", name
            )

    def open(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        # The kubelet may start containers that need the specs. The worker says if this fails.
        with unwatched(), contextlib.suppress(Error, OSError):
            self._preparer.specs.withdraw()
            Call(self._keep_specs, _FIRST_SPECS).answer()
        self._supervisor.start(self.name, self.endpoint, self.endpoint.begin_stopping)
        for worker in self._workers:
            self._supervisor.start(self.name, worker)

    def close(self) -> None:
        self._supervisor.stop(self.endpoint)
        for worker in self._workers:
            self._supervisor.stop(worker, wait=False)  # A watch ends only with its next event.

    def is_listening(self) -> bool:
        """Only a kubelet that watches health has a stream, whose end shows that it has gone."""
        link = self.endpoint.link
        return link.listening and bool(
            link.stream_count or not podresources.is_down(self._kubelet_root)
        )

    def is_needed(self) -> bool:
        return self._plugin.is_needed()

    def shows_fault(self, item: Item) -> bool:
        """Whether the slices that we last wrote keep new claims from the device."""
        return item.unit.key in self._publisher.shown.faults

    def turned_away(self, item: Item) -> list[Holder]:
        """The claims that were lately refused the device, since it was unhealthy."""
        return [holder for holder in self._refused.copy() if holder.ids[0] in item.ids]

    def check_specs(self) -> None:
        self._guard.wake()

    def changed(self, _: object) -> None:
        self._guard.wake()
        self._slices.wake()

    def unready(self) -> str | None:
        if (why := self.endpoint.unready()) or not self.endpoint.has_devices():
            return why
        if not self.is_listening():
            return "the kubelet is down"
        return self._active.unpublished or self._active.failure

    def _on_refused(self, claim: Claim, device: str, refusal: Refused) -> None:
        if refusal.cause != "unhealthy":
            self._releaser.wake()
            return
        new = set(claim.holders(self.name)) - set(self._refused.copy())
        self._refused.extend([each for each in new if each.ids == (device,)])
        if self._evictions:
            self._evictions.note_refused(device, (claim.namespace, claim.name))
            self._slices.wake()

    def _withdraw(self) -> None:
        try:
            self._preparer.specs.withdraw()
        finally:
            self._specs.wake()

    def _watch(self) -> None:
        self._publisher.watch(self._slices.wake)

    def _on_peers(self, ours: Status, peers: Sequence[Peer]) -> None:
        if self._active.is_out_of_date(ours, peers):
            self._slices.wake()

    def _keep_specs(self) -> None:
        if self._active.keeps_specs(self.endpoint.status(), self.endpoint.peers()):
            self._preparer.sync()

    def _publish(self) -> float | None:
        before = self._active.writing, self._active.checked
        try:
            self._active.publish(self.endpoint.status, self.endpoint.peers)
        finally:
            if before != (self._active.writing, self._active.checked):
                self._specs.wake()
        return self._evictions.next_look if self._evictions else None
