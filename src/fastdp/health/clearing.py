"""`fastdp clear`: ends the faults that came by an event, which nothing else may ever end."""

import logging
from typing import NamedTuple

from fastdp.health.board import Board
from fastdp.health.table import FaultTable
from fastdp.inventory import verdicts
from fastdp.inventory.lookup import matching
from fastdp.model import explain

log = logging.getLogger(__name__)


class Cleared(NamedTuple):
    device: str
    ended: str  # The reasons of the faults that were cleared.
    remaining: str  # Why the device is still unhealthy.


def clear(board: Board, ledger: FaultTable, text: str) -> list[Cleared]:
    """Clears each device that `text` means, and the hardware that it sits on."""
    results = []
    for _, unit in matching(board.placement.entries, text):
        ended = "; ".join(r for key in (unit.key, *unit.on) for r in _end_faults(ledger, key))
        if ended:
            log.info("cleared %s: %s", unit, ended)
        remaining = [
            fault
            for snapshot in board.snapshots()
            if any(item.unit.key == unit.key for item in snapshot.items)
            for fault in snapshot.faults.get(unit.name, ())
        ]
        results.append(Cleared(str(unit), ended, explain(remaining)))
    return results


def _end_faults(ledger: FaultTable, key: str) -> list[str]:
    ended: list[str] = []

    def rule(old: verdicts.Verdicts, _now: verdicts.Moment) -> verdicts.Verdicts:
        ended.extend(verdict.fault.reason for verdict in verdicts.announced(old))
        return {check: verdict for check, verdict in old.items() if not verdict.announced}

    ledger.amend(key, rule)
    return ended
