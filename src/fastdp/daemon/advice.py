"""Logs what an operator should know about the resources, once for each change."""

import logging

from fastdp.health.board import Board
from fastdp.inventory.missing import shortfalls
from fastdp.runtime.periodic import Periodic

log = logging.getLogger(__name__)

_SETTLE = 0.25  # Seconds for a device's other nodes to follow its first.
_PERIOD = 300.0  # A driver that is bound to something else brings no change of units.


def advisor(board: Board) -> Periodic:
    """Wake it when the units or the resources change."""
    logged: set[tuple[int, str]] = set()

    def advise() -> None:
        nonlocal logged
        resources = {each.resource: each.kind for each in board.snapshots()}
        lines = {(logging.INFO, str(each)) for each in shortfalls(resources, board.placement)}
        lines |= {(logging.WARNING, each.warning) for each in resources if each.warning}
        for level, line in sorted(lines - logged):
            log.log(level, "%s", line)
        logged = lines

    return Periodic("explain empty resources", advise, _PERIOD, _SETTLE)
