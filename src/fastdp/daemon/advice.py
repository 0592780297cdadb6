"""Logs what an operator should know about the resources, once for each change."""

import logging
from collections.abc import Callable

from fastdp.inventory.missing import missing_devices
from fastdp.inventory.snapshot import Snapshot
from fastdp.runtime.periodic import Periodic

log = logging.getLogger(__name__)

_SETTLE = 0.25  # Seconds for a device's other nodes to follow its first.
_PERIOD = 300.0  # A driver that is bound to something else brings no change of units.


def advisor(snapshot: Callable[[], Snapshot]) -> Periodic:
    """Wake it when the units or the resources change."""
    logged: set[tuple[int, str]] = set()

    def advise() -> None:
        nonlocal logged
        placement = snapshot().placement
        lines = {(logging.INFO, str(each)) for each in missing_devices(placement)}
        lines |= {(logging.WARNING, each.warning) for each in placement.resources if each.warning}
        for level, line in sorted(lines - logged):
            log.log(level, "%s", line)
        logged = lines

    return Periodic("explain empty resources", advise, _PERIOD, _SETTLE)
