"""Wires the opt-in features to a running daemon. Each imports its libraries only if it is on."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fastdp.config import Config, Resource
from fastdp.devscan import Card
from fastdp.model import Error
from fastdp.offer import Offer
from fastdp.periodic import Periodic
from fastdp.supervisor import Supervisor

if TYPE_CHECKING:
    from fastdp.cluster.api import Api
    from fastdp.observe.http import Routes
    from fastdp.sources.facts import Facts


class Features:
    """Made before anything is offered, so that a bad flag ends the process while that is cheap."""

    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self._config, self._supervisor = config, supervisor
        self._offers: Mapping[Resource, Offer] | None = None
        self._workers: dict[str, Periodic] = {}
        self.cards: Callable[[], Sequence[Card]] = tuple
        observe, cluster = config.observe, config.cluster
        if cluster.labels is not None:
            self._label(cluster.labels)
        if cluster.delete_rejected:
            self._delete_rejected()
        if observe.probe_port or observe.query_port:
            self._listen()
        if self._workers or config.dra:
            sys.setswitchinterval(0.0002)  # how long their work can hold up an event

    def serve(self, offers: Mapping[Resource, Offer]) -> None:
        """Tells them of the resources, at the start and after each edit."""
        first, self._offers = self._offers is None, offers
        for offer in offers.values():
            if holders := self._workers.get("holders"):
                offer.tally.on_allocation = holders.wake
            if labels := self._workers.get("labels"):
                offer.inventory.unsubscribe(labels.wake)
                offer.inventory.subscribe(labels.wake, last=True)
        for name, worker in self._workers.items():
            if first:
                self._supervisor.start(name, worker)
            else:
                worker.wake()

    @cached_property
    def api(self) -> "Api":
        from fastdp.cluster.api import Api

        return Api(self._config.cluster.kubeconfig)

    @cached_property
    def facts(self) -> "Facts":
        from fastdp.sources.facts import Facts

        return Facts(self._config.host)

    def _served(self) -> Mapping[Resource, Offer]:
        return self._offers or {}

    def _unready(self) -> list[str]:
        if self._offers is None:
            return ["starting"]
        return [
            f"{resource.name}: {why}"
            for resource, offer in self._offers.items()
            if offer.inventory.snapshot.devices and (why := offer.unready())
        ]

    def _listen(self) -> None:
        from fastdp.observe import http, probes

        observe, start = self._config.observe, self._supervisor.start
        routes = probes.routes(self._supervisor.dead_threads, self._unready)
        if observe.probe_port:
            address = os.environ.get("POD_IP") or "*"
            start(
                "probes",
                http.Server(http.listen("--probe-port", address, observe.probe_port), routes),
            )
        if observe.query_port:
            listener = http.listen("--query-port", observe.query_addr, observe.query_port)
            start("queries", http.Server(listener, {**routes, **self._queries()}))

    def _queries(self) -> "Routes":
        from fastdp.kubelet.podresources import list_held
        from fastdp.observe import query
        from fastdp.observe.view import View

        config, view = self._config, View(self._served, self.facts)

        def reconcile() -> None:
            try:
                view.held = list_held(config.kubelet.root)
            except Error:
                view.held = None
                raise

        # The kubelet allows all its clients together 100 calls a second. We make at most two.
        self._workers["holders"] = Periodic(
            "list pod resources", reconcile, config.check_period, 0.5
        )
        if config.observe.usage:
            from fastdp.observe.usage import Sampler

            sampler = Sampler(config.host, lambda: self.cards())
            view.uses = lambda: sampler.uses
            self._workers["usage"] = Periodic(
                "sample usage", sampler.sample, config.observe.sample_period
            )
        return query.routes(view)

    def _label(self, fixed: Sequence[tuple[str, str]]) -> None:
        from fastdp.cluster import labels

        def wanted() -> dict[str, str]:
            found: dict[str, str] = {}
            for resource, offer in self._served().items():
                found |= labels.describe(resource, offer.inventory.snapshot, self.facts)
            return found | dict(fixed)

        sync = labels.Labeller(self.api, self._config.cluster.node, wanted).sync
        self._workers["labels"] = Periodic("label the node", sync, self._config.check_period, 0.5)

    def _delete_rejected(self) -> None:
        from fastdp.cluster.rejected import delete_rejected

        api, node = self.api, self._config.cluster.node
        self._workers["rejected"] = Periodic(
            "delete rejected pods",
            lambda: delete_rejected(api, node, {resource.name for resource in self._served()}),
            self._config.check_period,
        )
