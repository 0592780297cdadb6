"""Wires the parts together, and brings them into line with each set of resources."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fastdp.allocations.edits import Editor
from fastdp.allocations.offer import Offer
from fastdp.allocations.promises import Promises
from fastdp.daemon.advice import advisor
from fastdp.daemon.features import Features
from fastdp.daemon.health import Health
from fastdp.daemon.hostfiles import HostFiles
from fastdp.daemon.plan import expand, place_checked
from fastdp.daemon.sources import Kinds, Sources, found_by
from fastdp.deviceplugin.server import PluginOffer
from fastdp.health.board import Board
from fastdp.health.changelog import ChangeLog
from fastdp.health.counters import Counters
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.inventory.capabilities import (
    AddsResources,
)
from fastdp.inventory.inventory import Inventory
from fastdp.inventory.placement import place
from fastdp.runtime.latency import HEAD_START
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import Watched
from fastdp.settings import Config, DraConfig, Resource

if TYPE_CHECKING:
    from fastdp.dra.driver import Driver


def run(config: Config, on_started: Callable[[], None] = lambda: None) -> None:
    """Serves the configured resources until a signal comes."""

    def start_up() -> None:
        starting = Watched("starting up")
        starting.begin()
        _Daemon(config, supervisor).start()
        on_started()
        starting.end()

    with Supervisor() as supervisor:
        supervisor.run(start_up)


class _Daemon:
    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self._config, self._kinds, self._supervisor = config, Kinds(config), supervisor
        self._configured: Sequence[Resource] = ()
        self._resources: Sequence[Resource] = ()  # The configured ones, as the kinds expand them.
        self._applying = threading.RLock()
        self._expander: Periodic | None = None
        self._offers: dict[str, Offer] = {}  # Replaced, never changed in place.
        self._drivers: dict[str, Driver] = {}
        self._promises, self._board = Promises(config), Board(self._on_units)
        self._advisor = advisor(self._board)
        self._health = health = Health(config, self._board, supervisor)
        self._features = Features(
            config,
            self._kinds,
            self._board,
            health,
            self._all_offers,
            self._refresh_pods,
            supervisor,
        )
        self._files = HostFiles(config, self._kinds, self._board, self._all_offers, supervisor)
        self._journal = ChangeLog(self._features.on_change)
        self._sources = Sources(self._kinds, self._board, health.ledger, supervisor)

    def start(self) -> None:
        config = self._config
        if config.files:
            from fastdp.daemon.reload import Reloader  # The default daemon does without PyYAML.

            reloader = Reloader(config, self._kinds, self._features, self.apply)
            self._supervisor.start("config", reloader.worker)
        else:
            self.apply(config.resources)
        self._supervisor.start("journal", self._journal)
        self._supervisor.start("advice", self._advisor)

    def apply(self, configured: Sequence[Resource]) -> None:
        """Touches only what differs. On Error, nothing has changed."""
        with self._applying:
            self._apply(configured)
            self._advisor.wake()
            self._configured = configured
            if not self._expander and any(
                isinstance(self._kinds[r.kind], AddsResources) for r in configured
            ):
                self._expander = Periodic("add resources", self._expand, RESCAN_PERIOD, HEAD_START)
                self._supervisor.start("resources", self._expander)

    def _on_units(self) -> None:
        self._advisor.wake()
        if self._expander:
            self._expander.wake()

    def _expand(self) -> None:
        with self._applying:
            if expand(found_by(self._sources.running), self._configured) != self._resources:
                self._apply(self._configured)

    def _apply(self, configured: Sequence[Resource]) -> None:
        sources = self._sources.prepare(configured)
        resources = expand(found_by(sources), configured)
        placement = place_checked(found_by(sources), resources, self._config)
        # Devices have come and gone since the last edit.
        self._promises.record(place(found_by(self._sources.running), self._resources))
        self._features.check_free(self._promises.stakes(placement))
        offers = {r.name: self._offer(r) for r in resources}

        self._promises.record(placement)
        removed = [offer for name, offer in self._offers.items() if offers.get(name) is not offer]
        self._resources, self._offers = resources, offers
        for offer in removed:
            offer.close()
        self._health.prepare(resources)
        outlets = {r: (self._kinds[r.kind], offers[r.name].inventory) for r in resources}
        self._board.configure(outlets, [source.roster for source in sources.values()])
        self._sources.switch_to(sources)
        self._features.before_offering()
        self._files.start()
        for offer in offers.values():
            offer.open()
        self._features.start()
        # This comes last, so that a refusal to start is the only line that we print.
        if any(kind.is_hardware for kind, _ in outlets.values()):
            self._health.wedges.warn_if_unwritable()

    def _all_offers(self) -> list[Offer]:
        return list(self._offers.values())

    def _refresh_pods(self) -> None:
        for driver in list(self._drivers.values()):
            driver.reservations.refresh()

    def _offer(self, resource: Resource) -> Offer:
        config = self._config.for_resource(resource)
        if (old := self._offers.get(resource.name)) and self._api_stays(old, resource):
            return old
        inventory = Inventory(resource, self._kinds[resource.kind])
        editor, counters = Editor(inventory, config.cdi), Counters(self._features.on_allocation)
        self._journal.follow(inventory, counters)
        if not (config.dra and (name := config.dra_driver(resource))):
            return PluginOffer(inventory, editor, counters, config.kubelet, self._supervisor)
        from fastdp.dra.driver import DraOffer

        return DraOffer(
            inventory, editor, counters, self._driver(name, config.dra), self._supervisor
        )

    def _api_stays(self, offer: Offer, resource: Resource) -> bool:
        return self._driver_of(offer) == self._config.dra_driver(resource)

    def _driver_of(self, offer: Offer) -> str | None:
        return self._config.dra_driver(offer.inventory.snapshot.resource)

    def _driver(self, name: str, dra: DraConfig) -> "Driver":
        from fastdp.dra.driver import Driver

        def offers() -> list[Offer]:
            return [offer for offer in self._offers.values() if self._driver_of(offer) == name]

        if name not in self._drivers:
            api, on_prepared = self._features.connect().api, self._features.on_prepared
            self._drivers[name] = Driver(name, self._config, dra, api, offers, on_prepared)
        return self._drivers[name]
