"""What the running daemon answers to the commands. It is imported at the first of them."""

import contextlib
from collections.abc import Callable, Sequence

from fastdp.allocations.holders import Holders
from fastdp.allocations.offer import Offer
from fastdp.daemon import listing
from fastdp.daemon.health import Health
from fastdp.health import clearing
from fastdp.health.board import Board
from fastdp.inventory.lookup import look_up
from fastdp.inventory.placement import reached_by
from fastdp.model import Error, explain
from fastdp.observe.control import Answer, Reached
from fastdp.observe.view import Record, View
from fastdp.settings import Config


class Answers:
    def __init__(
        self,
        config: Config,
        board: Board,
        health: Health,
        offers: Callable[[], Sequence[Offer]],
        holders: Holders,
        view: View,
    ) -> None:
        self._config, self._board, self._health = config, board, health
        self._offers, self._holders, self._view = offers, holders, view
        self.verbs: dict[str, Callable[[str], object]] = {
            "look_up": self._look_up,
            "reach": self._reach,
            "clear": lambda name: clearing.clear(board, health.ledger, name),
            "status": self._status,
            "list": self._list,
        }

    def _look_up(self, name: str) -> Record:
        matches = look_up(self._board.placement.entries, name)
        return Answer(matches, "cordon" in self._config.health.disabled)._asdict()

    def _reach(self, name: str) -> list[Reached]:
        """The devices on offer that a cordon of this name applies to, as they are now."""
        self._health.read_cordons()
        self._ask_the_kubelet()
        found = []
        for offer in self._offers():
            snapshot, shares = offer.inventory.settled(), offer.shares()
            for item in snapshot.items:
                if name in reached_by(item.unit, item.resource):
                    pods = list(map(str, self._holders.pods_on(item, shares)))
                    is_known = self._holders.known or shares is not None
                    why = explain(snapshot.faults.get(item.unit.name, ()))
                    found.append(
                        Reached(str(item.unit), offer.name, why, pods if is_known else None)
                    )
        return found

    def _status(self, _: str) -> Record:
        self._ask_the_kubelet()
        state = self._view.state()
        return state | self._view.uses_of(state["devices"])

    def _list(self, _: str) -> Record:
        snapshots = self._board.snapshots()
        resources = {each.resource: each.kind for each in snapshots}
        faults = {
            item.unit.key: snapshot.faults.get(item.unit.name, ())
            for snapshot in snapshots
            for item in snapshot.items
        }
        return listing.describe(self._config, resources, self._board.placement, faults)

    def _ask_the_kubelet(self) -> None:
        with contextlib.suppress(Error):  # The answer then says that the holders are unknown.
            self._holders.refresh()
