"""Wires the features around the daemon's main job. Each imports its libraries only if it is on."""

import logging
import sys
from collections.abc import Callable, Sequence, Set
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from fastdp.allocations.offer import Offer
from fastdp.allocations.promises import Stake, check_free
from fastdp.daemon.health import Health
from fastdp.daemon.sources import Kinds
from fastdp.health.board import Board
from fastdp.health.changelog import Change
from fastdp.inventory.capabilities import (
    MeasuresUsage,
)
from fastdp.model import Container, Pod, Refusal, Use
from fastdp.observe.control import ControlSocket
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config

if TYPE_CHECKING:
    from fastdp.allocations.holders import Holders
    from fastdp.daemon.answers import Answers
    from fastdp.daemon.cluster import Cluster
    from fastdp.daemon.enforcement import Enforcer
    from fastdp.observe.view import View

log = logging.getLogger(__name__)


class Features:
    """Made before anything is offered, so that a bad flag ends the process with no harm done."""

    def __init__(
        self,
        config: Config,
        kinds: Kinds,
        board: Board,
        health: Health,
        offers: Callable[[], Sequence[Offer]],
        refresh_pods: Callable[[], object],
        supervisor: Supervisor,
    ) -> None:
        self._config, self._kinds, self._board = config, kinds, board
        self._health, self._offers, self._supervisor = health, offers, supervisor
        self._workers: dict[str, Periodic] = {}
        self._started = False
        self._refusal: Refusal | None = None
        self._cluster: Cluster | None = None
        observe = config.observe
        self._enforcer = self._enforce(refresh_pods) if config.enforce.means else None
        self._uses = (
            self._sample_usage() if observe.usage or "evict" in config.enforce.means else None
        )
        if config.cluster.is_used:
            self._workers |= self.connect().workers
        if observe.probe_port or observe.query_port or observe.listen:
            self._listen()
        if config.state_dir:
            self._answer_commands()
        if self._workers or config.dra:
            sys.setswitchinterval(0.0002)  # This bounds how long their work can delay an event.

    def start(self) -> None:
        """Is called once the resources are on offer, and again after each edit."""
        if self._started:
            for worker in self._workers.values():
                worker.wake()
            return
        self._started = True
        enforcing = self._enforcer.workers if self._enforcer else {}
        for name, each in (self._workers | enforcing).items():
            self._supervisor.start(name, each)

    def on_prepared(self, pods: Set[str]) -> None:
        if self._enforcer:
            self._enforcer.on_prepared(pods)

    def on_allocation(self) -> None:
        if holders := self._workers.get("holders"):
            holders.wake()

    def on_change(self, change: Change) -> None:
        if self._cluster:
            self._cluster.on_change(change)

    def before_offering(self) -> None:
        if self._cluster:
            self._cluster.apply_cordons()

    def check_free(self, stakes: Sequence[Stake]) -> None:
        """Raises Breach if a pod holds any of them, or may. It asks the kubelet at most once."""
        refresh = cache(lambda: self.holders.refresh())

        def who_holds(stake: Stake) -> Sequence[Pod]:
            if stake.driver:
                from fastdp.dra.store import Store

                with unwatched():
                    return Store(self._config.state_dir, stake.driver).pods_with(stake.ids)
            refresh()
            return self.holders.pods_with_ids(stake.resource, set(stake.ids))

        check_free(stakes, who_holds)

    def set_refusal(self, refusal: Refusal | None) -> None:
        """A refusal that has the same reason as the standing one changes nothing."""
        if refusal and self._refusal and refusal.reason == self._refusal.reason:
            return
        self._refusal = refusal
        if refusal and self._cluster:
            self._cluster.warn("ConfigRefused", refusal.reason, refusal.pods)

    def warn(self, reason: str, message: str) -> None:
        log.warning("%s", message)
        if self._cluster:
            self._cluster.warn(reason, message, ())

    def connect(self) -> "Cluster":
        """Turns on the use of the API server. Raises Error if there is no way to reach it."""
        if not self._cluster:
            from fastdp.daemon.cluster import Cluster

            self._cluster = Cluster(
                self._config, self._kinds, self._board, self._offers, self.holders, self._supervisor
            )
        return self._cluster

    @cached_property
    def holders(self) -> "Holders":
        """Unless a feature follows them, whoever reads them must refresh them first."""
        from fastdp.allocations.holders import Holders
        from fastdp.kubelet.podresources import list_held

        return Holders(partial(list_held, self._config.kubelet.root))

    def _follow_holders(self) -> "Holders":
        # The kubelet allows all its clients together 100 calls a second. We make at most two.
        worker = Periodic(
            "list pod resources", self.holders.refresh, self._config.check_period, 0.5
        )
        self._workers.setdefault("holders", worker)
        return self.holders

    def _enforce(self, refresh_pods: Callable[[], object]) -> "Enforcer":
        from fastdp.daemon.enforcement import Enforcer

        return Enforcer(self._config, self._offers, self._follow_holders, refresh_pods)

    def _answer_commands(self) -> None:
        try:
            control = ControlSocket(
                self._config.state_dir, lambda verb, name: self._answers.verbs[verb](name)
            )
        except OSError as error:  # Commands then go by their own flags.
            log.debug("no control socket in %s: %s", self._config.state_dir, error.strerror)
        else:
            self._supervisor.start("control", control)

    @cached_property
    def _answers(self) -> "Answers":
        from fastdp.daemon.answers import Answers

        return Answers(
            self._config, self._board, self._health, self._offers, self.holders, self._view
        )

    @cached_property
    def _view(self) -> "View":
        from fastdp.observe.view import View

        return View(self._offers, self.holders, self._uses, self._enforcer, lambda: self._refusal)

    def _unready(self) -> list[str]:
        if not self._started:
            return ["starting"]
        offers = [f"{offer.name}: {why}" for offer in self._offers() if (why := offer.unready())]
        return offers + (self._cluster.unready() if self._cluster else [])

    def _listen(self) -> None:
        from fastdp.daemon.listeners import listen

        if self._config.observe.query_port:
            self._follow_holders()
        listen(
            self._config.observe,
            self._supervisor,
            unready=self._unready,
            view=lambda: self._view,
        )

    def _sample_usage(self) -> Callable[[], Sequence[Use]]:
        from fastdp.observe.usage import Sampler

        def measure(processes: Sequence[tuple[int, Container]]) -> list[Use]:
            return [
                use
                for kind in self._kinds.loaded.values()
                if isinstance(kind, MeasuresUsage)
                for use in kind.usage(processes)
            ]

        sampler = Sampler(
            self._config.host, measure, self._enforcer.on_sample if self._enforcer else None
        )
        period = self._config.observe.sample_period
        self._workers["usage"] = Periodic("sample usage", sampler.sample, period)
        return lambda: sampler.uses
