"""`fastdp clear`: ends the faults that came by an event, which nothing else may ever end."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from fastdp.health.table import FaultTable
from fastdp.inventory import verdicts
from fastdp.inventory.lookup import matching
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import explain

log = logging.getLogger(__name__)


class Cleared(NamedTuple):
    device: str
    ended: str  # The reasons of the faults that were cleared.
    remaining: str  # Why the device is still unhealthy.


def clear(snapshot: Callable[[], Snapshot], table: FaultTable, text: str) -> list[Cleared]:
    """Clears each device that `text` means, and the hardware that it sits on."""
    results = []
    for _, unit in matching(snapshot().placement.entries, text):
        ended = "; ".join(r for key in (unit.key, *unit.on) for r in _end_faults(table, key))
        if ended:
            log.info("cleared %s: %s", unit, ended)
        results.append(Cleared(str(unit), ended, explain(snapshot().faults.get(unit.key, ()))))
    return results


def _end_faults(table: FaultTable, key: str) -> list[str]:
    ended: list[str] = []

    def rule(old: verdicts.Verdicts, _now: verdicts.Moment) -> verdicts.Verdicts:
        ended.extend(verdict.fault.reason for verdict in verdicts.announced(old))
        return {check: verdict for check, verdict in old.items() if not verdict.announced}

    table.amend(key, rule)
    return ended
