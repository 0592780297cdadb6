"""Resources on offer through DRA: wires one driver's parts, and starts their threads."""

import contextlib
from collections.abc import Iterable, Iterator

from fastdp.api.registration_pb2 import PluginInfo
from fastdp.cluster.api import Api
from fastdp.config import Config, DraConfig, Resource
from fastdp.dra.claims import Claim, Store
from fastdp.dra.describe import MILLICORES, Style
from fastdp.dra.pool import Member, Pool
from fastdp.dra.prepare import Preparer
from fastdp.dra.resourceapi import ResourceApi
from fastdp.dra.service import VERSIONS, DraPlugin
from fastdp.dra.slices import Publisher
from fastdp.dra.specs import Specs
from fastdp.follow import RESCAN_PERIOD
from fastdp.inventory import HEAD_START
from fastdp.kubelet.endpoint import Endpoint
from fastdp.kubelet.registration import AwaitWatcher
from fastdp.model import Error, Granter, Share
from fastdp.offer import Offer
from fastdp.periodic import Periodic
from fastdp.sources.facts import Facts
from fastdp.supervisor import Supervisor


class Driver:
    """Once open it stays so, whatever the config becomes: prepared claims need unpreparing."""

    def __init__(self, name: str, config: Config, dra: DraConfig, api: Api, facts: Facts) -> None:
        node = config.cluster.node
        self.name, self.pool, self.store = name, Pool(), Store(config.state_dir, name)
        self._api, specs = ResourceApi(api), Specs(name, dra.cdi)
        self._preparer = Preparer(
            name, node, api=self._api, pool=self.pool, store=self.store, specs=specs
        )
        self._publisher = Publisher(
            self._api, node, self.pool, facts, Style(name, dra.share, dra.evict)
        )
        service = DraPlugin(node, self.pool, self._preparer)
        self.link = service.link
        # One socket does for both: an empty endpoint means the registration socket itself.
        info = PluginInfo(type="DRAPlugin", name=name, supported_versions=VERSIONS)
        registration = AwaitWatcher(config.kubelet.registry, info, self.link)
        try:
            self._endpoint = Endpoint(name, service.handlers, registration, self.link, [])
        except Error as error:
            raise Error(f"--kubelet-dir {config.kubelet.root}: {error}") from None
        self._endpoint.on_registered = self._registered
        self._specs = Periodic(
            f"keep the CDI specs of {name}", self._keep_specs, RESCAN_PERIOD, HEAD_START
        )
        self._slices = Periodic(
            f"publish the slices of {name}", self._publish, 10 * RESCAN_PERIOD, 0.05
        )
        self._unpublished: str | None = "its slices are not published yet"
        self._opened = False

    def open(self, supervisor: Supervisor) -> None:
        if self._opened:
            return
        self._opened = True
        with contextlib.suppress(Error):  # the worker will say so
            self._preparer.sync()  # before the kubelet starts containers that need them
        watch = Periodic(f"watch the slices of {self.name}", self._watch, 1.0)
        for worker in (self._endpoint, self._specs, self._slices, watch):
            supervisor.start(self.name, worker)

    def changed(self, _: object = None) -> None:
        self.link.ring()
        self._specs.wake()
        self._slices.wake()

    def unready(self) -> str | None:
        return self._endpoint.unready() or self._unpublished

    def _registered(self) -> None:
        for member in self.pool.members.values():
            member.tally.count("registration")

    def _watch(self) -> None:
        self._publisher.watch(self._slices.wake)

    def _defer(self) -> None:
        """Two instances that differ would undo each other's work."""
        if self._endpoint.has_successor():
            raise Error("a newer instance does that")

    def _keep_specs(self) -> None:
        self._defer()
        self._preparer.sync()

    def _publish(self) -> None:
        self._defer()
        try:
            self._publisher.sync()
        except Error as error:
            self._unpublished = self._unpublished and str(error)  # a later outage is no unreadiness
            raise
        self._unpublished = None
        # Before 1.33 the kubelet knows one instance of a driver, and forgets it when any goes.
        self.link.exclusive = self._api.known_version == "v1beta1"


class DraOffer(Offer):
    def __init__(self, name: str, driver: Driver, supervisor: Supervisor) -> None:
        super().__init__(name)
        self._driver, self._supervisor = driver, supervisor

    @property
    def listening(self) -> bool:
        return self._driver.link.listening

    def unready(self) -> str | None:
        return self._driver.unready()

    def configure(self, resource: Resource, grant: Granter) -> None:
        driver, member = self._driver, Member(resource, self.inventory, grant, self.tally)
        driver.pool.members = {**driver.pool.members, self.name: member}
        self.inventory.unsubscribe(driver.changed)
        self.inventory.subscribe(driver.changed)

    def open(self, *, on_demand: bool = False) -> None:
        self._driver.open(self._supervisor)
        self._driver.changed()

    def close(self) -> None:
        pool = self._driver.pool
        pool.members = {name: each for name, each in pool.members.items() if name != self.name}
        self._driver.changed()

    def shares(self) -> list[Share]:
        store, claims = self._driver.store, []
        for uid in store.uids():
            with contextlib.suppress(Error, OSError):  # the keeper of the specs says so
                claims.append(store.get(uid))
        return list(self._shares(filter(None, claims)))

    def _shares(self, claims: Iterable[Claim]) -> Iterator[Share]:
        entries = self._driver.pool.entries()
        for claim in claims:
            for each in claim.devices:
                entry = entries.get(each.device)
                if entry and entry.member.resource.name == self.name:
                    part = 0 if each.admin else (each.millicores or MILLICORES) / MILLICORES
                    part /= len(entry.device.ids)
                    yield Share(
                        entry.device.name,
                        each.device,
                        claim.namespace,
                        claim.name,
                        part,
                        each.memory,
                    )
