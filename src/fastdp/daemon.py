"""Wires the parts together and starts their threads."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fastdp import model
from fastdp.config import (
    Config,
    DummyFile,
    Extra,
    Groups,
    KubeletConfig,
    Monitor,
    Resource,
    Selector,
)
from fastdp.features import Features
from fastdp.follow import RESCAN_PERIOD, Follower
from fastdp.grants.gpu import GpuGranter, monitoring_grant
from fastdp.health.cordons import Cordons
from fastdp.health.ledger import Ledger
from fastdp.health.poller import Poller
from fastdp.health.wedges import Wedges
from fastdp.inventory import EMPTY, HEAD_START, Inventory
from fastdp.journal import Journal
from fastdp.model import Device, Error, Grant, Granter
from fastdp.offer import Offer, PluginOffer
from fastdp.periodic import Periodic
from fastdp.sources import dummy
from fastdp.sources.gpus import Gpus
from fastdp.sources.scanner import Scanner
from fastdp.sources.survey import Placement, Promises, check_shares, survey
from fastdp.supervisor import Supervisor, Worker

if TYPE_CHECKING:
    from fastdp.driver import Driver
    from fastdp.library import Plugin
    from fastdp.sources.nodes import Nodes

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serves the configured resources until a signal comes."""

    def start_up() -> None:
        journal = Journal()
        daemon = _Daemon(config, supervisor, journal)
        if config.file:
            supervisor.start("config", _follow_config(config.file, config, daemon.apply))
        else:
            daemon.apply(config.resources)
        supervisor.start("journal", journal)
        gc.freeze()  # or a full collection could hold up an event for milliseconds
        gc.enable()

    with Supervisor() as supervisor:
        supervisor.run(start_up)


def run_plugins(plugins: Sequence["Plugin"], kubelet: KubeletConfig) -> None:
    """Serves a library user's plugins until a signal comes."""

    def start_up() -> None:
        journal = supervisor.start("journal", Journal())
        offers = [PluginOffer(plugin.resource, kubelet, supervisor) for plugin in plugins]
        for plugin, offer in zip(plugins, offers, strict=True):
            journal.follow(plugin.resource, offer.inventory, offer.tally)
            offer.service.policy, offer.service.pre_start = plugin.policy, plugin.pre_start
            refresh = partial(_report, offer.inventory, plugin._scan)
            supervisor.start("scan", Follower(plugin._paths, refresh, plugin.rescan_period))
        for offer in offers:
            offer.open()

    with Supervisor() as supervisor:
        supervisor.run(start_up)


class _Daemon:
    """Brings what is running into line with a list of resources, touching only what differs."""

    def __init__(self, config: Config, supervisor: Supervisor, journal: Journal) -> None:
        self._config, self._supervisor, self._journal = config, supervisor, journal
        self._gpus = Gpus(config.host, config.bypath)
        self._features = Features(config, supervisor)
        self._features.cards = lambda: self._gpus.cards
        self._wedges = Wedges(config.state_dir, config.host)
        self._scanning = False
        self._promises = Promises()
        self._resources: Sequence[Resource] = ()
        self._offers: dict[str, Offer] = {}
        self._drivers: dict[str, Driver] = {}
        self._followers = ExitStack()

    def apply(self, resources: Sequence[Resource]) -> None:
        """Raises Error, having changed nothing, if they are unusable or unsafe."""
        if not self._scanning and any(isinstance(each.source, Selector) for each in resources):
            self._start_scanning()
        self._check(resources)
        offers = {
            name: self._offers.get(name) or self._offer(name)
            for name in (resource.name for resource in resources)
        }
        inventories = {resource: offers[resource.name].inventory for resource in resources}
        granters = {each: self._granter(each, inventory) for each, inventory in inventories.items()}

        self._followers.close()
        for name in self._offers.keys() - offers.keys():
            self._offers[name].close()
            self._offers[name].inventory.publish(EMPTY)
        for name in offers.keys() - self._offers.keys():
            self._journal.follow(name, offers[name].inventory, offers[name].tally)
        self._offers, self._resources = offers, resources

        self._gpus.offer(inventories)
        if any(isinstance(resource.source, Groups) for resource in resources):
            nodes = self._nodes
            nodes.offer(inventories)
            self._follow("nodes", Follower(nodes.directories, nodes.refresh, lose=nodes.lose))
        for resource, granter in granters.items():
            self._serve(resource, offers[resource.name], granter)
        for resource in resources:  # only now, since several may be behind one DRA driver
            offers[resource.name].open(on_demand=resource.on_demand)
        self._features.serve({resource: offers[resource.name] for resource in resources})
        if self._scanning:  # only now, so that a refusal to start is the one line that we print
            self._wedges.warn_if_unwritable()

    @cached_property
    def _nodes(self) -> "Nodes":
        from fastdp.sources.nodes import Nodes

        return Nodes(self._config.host)

    def _offer(self, name: str) -> Offer:
        config, features = self._config, self._features
        if not config.dra:
            return PluginOffer(name, config.kubelet, self._supervisor)
        from fastdp.driver import DraOffer, Driver

        domain = config.dra.driver or name.partition("/")[0]
        if len(domain) > 63:
            raise Error(f"{domain} is too long for a DRA driver's name: pass --dra-driver")
        if domain not in self._drivers:
            self._drivers[domain] = Driver(domain, config, config.dra, features.api, features.facts)
        return DraOffer(name, self._drivers[domain], self._supervisor)

    def _start_scanning(self) -> None:
        """Each part reports once as it is made, so the first list has every card and fault."""
        config, supervisor = self._config, self._supervisor
        ledger = Ledger(config.health, self._wedges, self._gpus.update)
        if "cordon" in config.health.checks:
            cordons = Cordons(config.state_dir)
            supervisor.start(
                "cordons", Follower(cordons.paths, lambda: ledger.cordon(cordons.read()))
            )
        supervisor.start("scanner", Scanner(config.host, ledger))
        supervisor.start("health", Poller(ledger, config.host.sys, config.health))
        self._scanning = True

    def _check(self, resources: Sequence[Resource]) -> None:
        cards, host = self._gpus.cards, self._config.host
        placements = survey(resources, cards, host)
        check_shares(resources, placements, dra=bool(self._config.dra))
        # Devices have come and gone since the last edit. An old dummy file may have gone too.
        dummies = [each for each in self._resources if isinstance(each.source, DummyFile)]
        self._promises.record(survey([r for r in self._resources if r not in dummies], cards, host))
        for each in dummies:
            devices = self._offers[each.name].inventory.snapshot.devices
            self._promises.record([Placement(device, each) for device in devices])
        self._promises.check(placements)
        self._promises.record(placements)

    def _granter(self, resource: Resource, inventory: Inventory) -> Granter:
        match resource.source:
            case Selector():
                return GpuGranter(resource.name, inventory, self._config)
            case Monitor() as monitor:
                return lambda _: monitoring_grant(self._gpus.monitored(monitor), self._config.host)
            case _:
                return model.grant

    def _serve(self, resource: Resource, offer: Offer, granter: Granter) -> None:
        offer.configure(
            resource, partial(_with, resource.extra, granter) if resource.extra else granter
        )
        if isinstance(resource.source, DummyFile):
            path = resource.source.path
            refresh = partial(_report, offer.inventory, partial(dummy.read, path, resource.shares))
            self._follow("dummy", Follower(lambda: [path], refresh))
        if isinstance(granter, GpuGranter) and granter.has_files:
            granter.sync()  # before the kubelet can replay a reply that names them
            keeper = Periodic("write files", granter.sync, RESCAN_PERIOD, gap=HEAD_START)
            offer.inventory.subscribe(keeper.wake, last=True)
            self._followers.callback(offer.inventory.unsubscribe, keeper.wake)
            self._follow("files", keeper)

    def _follow(self, name: str, follower: Worker) -> None:
        self._followers.callback(self._supervisor.stop, self._supervisor.start(name, follower))


def _follow_config(
    path: str, config: Config, apply: Callable[[Sequence[Resource]], None]
) -> Worker:
    from fastdp.config import file  # the default daemon does without PyYAML

    applied: str | None = None
    paths = [path]

    def refresh() -> None:
        nonlocal applied
        if (text := file.read(path)) == applied:
            return
        resources = file.resources(text, path, config)
        # An edit that is refused for a bad dummy file is tried again when that file changes.
        paths[1:] = [r.source.path for r in resources if isinstance(r.source, DummyFile)]
        try:
            apply(resources)
        except Error as error:
            named = applied is None or str(error).startswith(path)
            raise Error(str(error) if named else f"{path}: {error}") from None
        if applied is not None:
            log.info("applied %s", path)
        applied = text

    return Follower(lambda: paths, refresh)


def _report(inventory: Inventory, scan: Callable[[], Sequence[Device]]) -> None:
    inventory.report(scan())


def _with(extra: Extra, granter: Granter, devices: Sequence[Device]) -> Grant:
    grant = granter(devices)
    both = model.grant(
        [Device("", nodes=each.nodes, mounts=each.mounts) for each in (grant, extra)]
    )
    return Grant(both.nodes, both.mounts, {**grant.env, **dict(extra.env)}, grant.cdi_devices)
