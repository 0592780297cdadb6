"""Carries one thread's reports to the ledger and the board."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from fastdp.health.board import Board
from fastdp.health.table import FaultTable
from fastdp.inventory.inventory import Snapshot
from fastdp.inventory.kind import Kind
from fastdp.inventory.roster import Roster
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Rule


class Feed:
    """The Reporter that a kind is given. The board ignores it until configured with its roster."""

    def __init__(self, kind: Kind, board: Board, ledger: FaultTable) -> None:
        self.roster, self._board, self._ledger = Roster(kind), board, ledger
        self.lose = partial(board.lose, self.roster)  # A method would add to the latency.

    def report(self, units: Sequence[Unit]) -> float:
        roster, now = self.roster, monotonic()
        roster.update(units, now)
        if roster.kind.is_hardware:  # This comes first, so a new unit is listed with its faults.
            self._ledger.track(roster)
        self._board.update(roster)
        return roster.next_expiry - now

    def amend(self, key: str, rule: Rule) -> None:
        self._ledger.amend(key, rule)

    def follow(self, wake: Callable[[], object]) -> Callable[[], Sequence[Snapshot]]:
        self._board.subscribe(wake)
        return self._board.snapshots
