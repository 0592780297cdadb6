"""Wires the features around the daemon's main job. Each imports its libraries only if it is on."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fastdp.daemon.core import Core
from fastdp.daemon.unserved import unserved
from fastdp.inventory.capabilities import MeasuresUsage
from fastdp.model import Container, Error, Refusal, Use
from fastdp.observe.control import ControlSocket
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Worker

if TYPE_CHECKING:
    from fastdp.daemon.answers import Answers
    from fastdp.daemon.cluster import Cluster
    from fastdp.daemon.enforcement import Enforcer
    from fastdp.dra.driver import Driver
    from fastdp.heal.desk import Desk
    from fastdp.observe.telemetry import Meters
    from fastdp.observe.view import View

_DISK_WAIT = 1.0  # Seconds that a hung state disk may delay the first list.


class Features:
    """Made before anything is offered, so that a bad flag ends the process with no harm done."""

    def __init__(self, core: Core) -> None:
        self._core, config, observe = core, core.config, core.config.observe
        self._workers: dict[str, Worker] = {}
        self._drivers: list[Driver] = []
        self._started = False
        self._refusal: Refusal | None = None
        self._cluster: Cluster | None = None
        self._enforcer = self._enforce() if config.enforce.means else None
        samples = observe.usage or "evict" in config.enforce.means
        self._uses = self._sample_usage() if samples else None
        if config.cluster.is_used or (config.dra and config.dra.evict):
            self._workers |= self.connect().workers
        self._desk = self._heal() if config.heal.means else None
        self._meters = self._read_sensors() if observe.telemetry else None
        if config.cluster.report:
            self._report()
        if observe.query_port or observe.listen:
            from fastdp.daemon.listeners import open_queries

            open_queries(observe, core.supervisor, self.unready, self._view)
        self._control = ControlSocket(
            config.state_dir, lambda verb, name: self._answers.verbs[verb](name)
        )
        if config.state_dir:
            core.supervisor.start("control", self._control)
        if self._workers or config.dra or observe.query_port:
            sys.setswitchinterval(0.0002)  # This bounds how long their work can delay an event.

    def start(self) -> None:
        """Is called once the resources are on offer."""
        for name, worker in self._workers.items():
            self._core.supervisor.start(name, worker)
        self._started = True

    def before_offering(self) -> None:
        if self._core.config.state_dir:
            self._control.is_set_up.wait(_DISK_WAIT)
        if self._cluster:
            self._cluster.apply_cordons()

    def set_refusal(self, refusal: Refusal | None) -> None:
        """A refusal that has the same reason as the standing one changes nothing."""
        if refusal and self._refusal and refusal.reason == self._refusal.reason:
            return
        self._refusal = refusal
        if refusal and self._cluster:
            self._cluster.warn("ConfigRefused", refusal.reason)

    def connect(self) -> "Cluster":
        """Turns on the use of the API server. Raises Error if there is no way to reach it."""
        if not self._cluster:
            from fastdp.daemon.cluster import Cluster

            self._cluster = Cluster(self._core)
        return self._cluster

    def driver(self, name: str) -> "Driver":
        from fastdp.dra.driver import Driver

        core, api = self._core, None
        # Without --dra, it is served only so that earlier claims can end, which needs no server.
        with contextlib.nullcontext() if core.config.dra else contextlib.suppress(Error):
            api = self.connect().api
        limits = self._enforcer.limiter if self._enforcer else None
        driver = Driver(name, core.config, core.state, core.claims, api, core.supervisor, limits)
        core.reconciler.follow_devices(driver.changed)
        self._drivers = [*(each for each in self._drivers if each.name != name), driver]
        return driver

    def _enforce(self) -> "Enforcer":
        from fastdp.daemon.enforcement import Enforcer

        enforcer = Enforcer(self._core, lambda: self._drivers)
        self._workers |= enforcer.workers
        return enforcer

    def _heal(self) -> "Desk":
        from fastdp.daemon.healing import wire

        record = self._cluster.record if self._cluster else lambda _: None
        self._workers["heal"], desk = wire(self._core, record, lambda: self._drivers)
        return desk

    def _read_sensors(self) -> "Meters":
        from fastdp.observe.telemetry import Meters

        observe = self._core.config.observe
        changed = self._cluster.report_soon if self._cluster else lambda: None
        meters = Meters(self._core.snapshot, self._uses, observe.idle_after, changed)
        self._workers["telemetry"] = Periodic(
            "read sensors", meters.sample, observe.telemetry_period
        )
        return meters

    def _report(self) -> None:
        from fastdp.daemon.report import Author

        cluster = self.connect()
        author = Author(self._core.config, self._view, self._desk, cluster.cordon_targets)
        self._workers["report"] = cluster.report(author.describe, self._answers.verbs)

    @cached_property
    def _answers(self) -> "Answers":
        from fastdp.daemon.answers import Answers

        return Answers(self._core, self._view, self._desk)

    @cached_property
    def _view(self) -> "View":
        from fastdp.observe.view import View

        core = self._core
        return View(
            core.snapshot,
            core.counters,
            core.changes,
            core.roster,
            core.notices,
            partial(unserved, host=core.config.host),
            core.servers.is_listening,
            lambda: self._refusal,
            self._uses,
            self._enforcer,
            self._desk,
            self._meters,
        )

    def unready(self) -> list[str]:
        if not self._started:
            return ["starting"]
        return self._core.servers.unready() + (self._cluster.unready() if self._cluster else [])

    def _sample_usage(self) -> Callable[[], Sequence[Use]]:
        from fastdp.observe.usage import Sampler

        def measure(processes: Sequence[tuple[int, Container]]) -> list[Use]:
            kinds = (k for k in self._core.kinds.loaded.values() if isinstance(k, MeasuresUsage))
            return [use for kind in kinds for use in kind.usage(processes)]

        config, enforcer = self._core.config, self._enforcer
        sampler = Sampler(config.host, measure, enforcer.on_sample if enforcer else None)
        period = config.observe.sample_period
        self._workers["usage"] = Periodic("sample usage", sampler.sample, period)
        return lambda: sampler.uses
