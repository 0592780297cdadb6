"""Runs the workers behind the host files that replies name: CDI specs and by-path links."""

import contextlib
from collections.abc import Callable, Sequence

from fastdp.allocations.offer import Offer
from fastdp.daemon.sources import Kinds
from fastdp.health.board import Board
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.model import Error
from fastdp.runtime.latency import HEAD_START
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config


class HostFiles:
    def __init__(
        self,
        config: Config,
        kinds: Kinds,
        board: Board,
        offers: Callable[[], Sequence[Offer]],
        supervisor: Supervisor,
    ) -> None:
        self._config, self._kinds, self._board = config, kinds, board
        self._offers, self._supervisor = offers, supervisor
        self._started = False

    def start(self) -> None:
        """Is called before the resources are opened, at the start and after each edit."""
        if not (self._config.cdi or self._config.bypath == "links"):
            return
        with unwatched(), contextlib.suppress(Error, OSError):  # The keeper tries again.
            self._keep()  # They must be right before the kubelet can replay a reply.
        if not self._started:
            self._started = True
            keeper = Periodic("write files", self._keep, RESCAN_PERIOD, HEAD_START)
            self._board.subscribe(keeper.wake)
            self._supervisor.start("files", keeper)
            dropper = Periodic("remove unused files", self._drop, self._config.check_period)
            self._supervisor.start("unused files", dropper)

    def _keep(self) -> None:
        self._for_each_own(lambda offer: offer.editor.keep_files())

    def _drop(self) -> None:
        def drop(offer: Offer) -> None:
            if offer.listening:  # Otherwise another instance may be handing them out.
                offer.editor.drop_files(offer.mounted)

        self._for_each_own(drop)

    def _for_each_own(self, work: Callable[[Offer], None]) -> None:
        failures = []
        for offer in self._offers():
            try:
                if not offer.defers():
                    work(offer)
            except (Error, OSError) as failure:  # The other resources still need their turn.
                failures.append(failure)
        if failures:
            raise failures[0]
