"""`fastdp clear`: ends what may never end by itself: a fault from an event, or a GPU's absence."""

import logging
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from fastdp.health.roster import Roster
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


def forget(
    snapshot: Snapshot, roster: Roster, unlist: Callable[[str], object], text: str
) -> list[Cleared]:
    """Gives up on each missing GPU that `text` means. Its name may be a present one's by now."""
    missing, card = roster.missing(snapshot), re.sub(r"-\d+$", "", os.path.basename(text))
    meant = {unit.key for _, unit in matching(snapshot.placement.entries, text)}
    meant = meant or {
        gpu.key
        for gpu in missing
        if card == gpu.name
        or text in filter(None, (gpu.key, gpu.address, gpu.dra_name, gpu.parent))
    }
    gpus = [gpu for gpu in missing if meant.intersection((gpu.key, gpu.parent))]
    for gpu in gpus:
        log.info("cleared %s: it was missing", gpu)
        unlist(gpu.key)
        roster.forget(gpu.key)
    return [Cleared(str(gpu), "it was missing", "") for gpu in gpus]


def _end_faults(table: FaultTable, key: str) -> list[str]:
    ended: list[str] = []

    def rule(old: verdicts.Verdicts, _now: verdicts.Moment) -> verdicts.Verdicts:
        ended.extend(verdict.fault.reason for verdict in verdicts.announced(old))
        return {check: verdict for check, verdict in old.items() if not verdict.announced}

    table.amend(key, rule)
    return ended
