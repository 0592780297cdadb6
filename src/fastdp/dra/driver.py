"""Resources on offer through DRA: wires one driver's parts, and starts their threads."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from fastdp.allocations.edits import Editor
from fastdp.allocations.offer import Offer
from fastdp.api.registration_pb2 import PluginInfo
from fastdp.cluster.api import Api
from fastdp.dra.abandoned import AbandonedClaims
from fastdp.dra.active import ActiveInstance
from fastdp.dra.claims import Claim
from fastdp.dra.describe import MILLICORES, Style
from fastdp.dra.pool import Entry, Pool
from fastdp.dra.prepare import Preparer
from fastdp.dra.resourceapi import ResourceApi
from fastdp.dra.service import VERSIONS, DraPlugin
from fastdp.dra.slices import Publisher
from fastdp.dra.specs import Specs
from fastdp.dra.store import Store
from fastdp.health.counters import Counters
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.host.watch import Watcher
from fastdp.inventory.inventory import Inventory
from fastdp.inventory.kind import Item
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.handover.peers import Peer, Status
from fastdp.kubelet.handshake import Handshake
from fastdp.kubelet.registration import AwaitWatcher
from fastdp.model import Error, Share
from fastdp.runtime.latency import HEAD_START
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config, DraConfig


class Driver:
    """Once open, it stays open through any config edit: its prepared claims need unpreparing."""

    def __init__(
        self,
        name: str,
        config: Config,
        dra: DraConfig,
        api: Api,
        offers: Callable[[], Sequence[Offer]],
        on_prepared: Callable[[Set[str]], object],
    ) -> None:
        node = config.cluster.node
        self.name, self.pool, self.store = name, Pool(offers), Store(config.state_dir, name)
        self._api, specs = ResourceApi(api), Specs(name, dra.cdi, config.host)
        self._preparer = Preparer(
            name,
            node,
            api=self._api,
            pool=self.pool,
            store=self.store,
            specs=specs,
            on_conflict=lambda: self._releaser.wake(),
            on_prepared=on_prepared,
            follows_pods=config.bypath == "links" or "limit" in config.enforce.means,
        )
        self.reservations = self._preparer.reservations
        abandoned = AbandonedClaims(
            self._api, self.store, self._preparer.release, config.check_period
        )
        # Each look costs a call for every claim, so it is rare unless a new claim is kept waiting.
        self._releaser: Periodic = Periodic(
            f"check the claims of {name}", abandoned.release, 20 * config.check_period, 1.0
        )
        self._publisher = Publisher(self._api, node, self.pool, Style(name, dra.share, dra.evict))
        watcher = Watcher(group="kubelet")
        self._active = active = ActiveInstance(self._api, node, self._publisher.sync)
        self.link = Handshake(watcher.wake, exclusive=lambda: active.exclusive)
        self.service = DraPlugin(node, self.pool, self._preparer, self.link)
        # One socket does for both: an empty endpoint means the registration socket itself.
        info = PluginInfo(type="DRAPlugin", name=name, supported_versions=VERSIONS)
        registration = AwaitWatcher(config.kubelet.registry, info, self.link)
        try:
            self._endpoint = Endpoint(
                name,
                self.service,
                registration=registration,
                link=self.link,
                watcher=watcher,
                on_registered=self._registered,
                on_peers=self._on_peers,
                obstacle=lambda: active.obstacle,
                writing=lambda: active.writing,
            )
        except Error as error:
            raise Error(f"--kubelet-dir {config.kubelet.root}: {error}") from None
        self._specs = Periodic(
            f"keep the CDI specs of {name}", self._keep_specs, RESCAN_PERIOD, HEAD_START
        )
        self._slices = Periodic(
            f"publish the slices of {name}", self._publish, 10 * RESCAN_PERIOD, 0.05
        )
        self._opened = False

    def open(self, supervisor: Supervisor) -> None:
        if self._opened:
            return
        self._opened = True
        # The kubelet may start containers that need the specs. The worker says if this fails.
        with unwatched(), contextlib.suppress(Error, OSError):
            with self.store.locked(wait=False):  # Another instance may be stuck with the lock.
                pass
            self._keep_specs()
        watch = Periodic(f"watch the slices of {self.name}", self._watch, 1.0)
        supervisor.start(self.name, self._endpoint, self._endpoint.begin_stopping)
        for worker in (self._specs, self._slices, self._releaser, watch):
            supervisor.start(self.name, worker)

    def changed(self, _: object = None) -> None:
        self.link.wake()
        self._specs.wake()
        self._slices.wake()

    def unready(self) -> str | None:
        unpublished = self._active.unpublished if self.service.has_devices() else None
        return self._endpoint.unready() or unpublished

    def defers(self) -> bool:
        return self._endpoint.defers()

    def _registered(self) -> None:
        for offer in self.pool.offers():
            offer.counters.count("registration")

    def _watch(self) -> None:
        self._publisher.watch(self._slices.wake)

    def _on_peers(self, ours: Status, peers: Sequence[Peer]) -> None:
        if self._active.is_out_of_date(ours, peers):
            self._slices.wake()

    def _keep_specs(self) -> None:
        if self._active.keeps_specs(self._endpoint.status(), self._endpoint.peers()):
            self._preparer.sync()

    def _publish(self) -> None:
        before = self._active.writing, self._active.checked
        try:
            self._active.publish(self._endpoint.status(), self._endpoint.peers())
        finally:
            if before != (self._active.writing, self._active.checked):
                self._specs.wake()


class DraOffer(Offer):
    def __init__(
        self,
        inventory: Inventory,
        editor: Editor,
        counters: Counters,
        driver: Driver,
        supervisor: Supervisor,
    ) -> None:
        super().__init__(inventory, editor, counters)
        self._driver, self._supervisor = driver, supervisor
        inventory.subscribe(driver.changed)

    @property
    def listening(self) -> bool:
        return self._driver.link.listening

    def unready(self) -> str | None:
        if self._driver.service.has_devices() and not self.inventory.snapshot.items:
            return None  # The driver's other resources give the reason.
        return self._driver.unready()

    def defers(self) -> bool:
        return self._driver.defers()

    def open(self) -> None:
        self._driver.open(self._supervisor)
        self._driver.changed()

    def close(self) -> None:
        self._driver.changed()

    def mounted(self) -> Set[str]:
        return self._driver.store.mounts()

    def shares(self, withdrawn: Sequence[Item] = ()) -> list[Share]:
        gone = {name: Entry(self, item, ()) for item in withdrawn for name in item.dra_names()}
        entries = {**gone, **self._driver.pool.entries()}
        return list(self._shares(self._driver.store.readable(), entries))

    def _shares(self, claims: Iterable[Claim], entries: Mapping[str, Entry]) -> Iterator[Share]:
        for claim in claims:
            for index, each in enumerate(claim.devices):
                entry = entries.get(each.device)
                if entry and entry.offer is self:
                    part = 0 if each.admin else (each.millicores or MILLICORES) / MILLICORES
                    part /= len(entry.item.device.ids)
                    yield Share(
                        entry.item.device.name,
                        each.device,
                        claim.namespace,
                        claim.name,
                        part,
                        each.memory,
                        (claim.uid, index),
                        claim.pods,
                        claim.uid in self._driver.reservations.stale,
                    )
