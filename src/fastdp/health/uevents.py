"""What each of the kernel's uevents does to a card's verdicts. Pure functions."""

import math
import re

from fastdp.host import devscan
from fastdp.inventory.verdicts import Moment, Verdict, Verdicts
from fastdp.model import Fault

RECOVERY_LIMIT = 60.0  # Seconds. i915's own watchdog gives a reset this long.

CHECK_OF_SIGNAL = {
    devscan.WEDGED: "wedge",
    devscan.RESET_BEGUN: "reset",
    devscan.RESET_DONE: "reset",
    devscan.AER_BEGUN: "aer",
    devscan.AER_FAILED: "aer",
    devscan.AER_DONE: "aer",
}
_AER_BEGUN = "PCIe error recovery is under way"
# By the methods that a wedged driver can name, mildest first. xe's own means new firmware.
_CURES = {"rebind": "rebind", "bus-reset": "bus-reset", "vendor-specific": "service"}


def cure(check: str, reason: str, until: float) -> str | None:
    """What ends a uevent's fault that will not end by itself. Stored faults say no more."""
    if until < math.inf or check not in CHECK_OF_SIGNAL.values():
        return None
    methods = re.findall(r"[\w-]+", reason.partition("(recovery: ")[2])
    return next((_CURES[each] for each in _CURES if each in methods), "rebind")


def on_signal(old: Verdicts, signal: int, detail: str, now: Moment, hold_down: float) -> Verdicts:
    check = CHECK_OF_SIGNAL[signal]
    held = old.get(check)

    def hold(reason: str, seconds: float = math.inf) -> Verdicts:
        new = Fault(check, reason, now.unix, cure=cure(check, reason, now.monotonic + seconds))
        fault = held.fault if held and held.fault.reason == reason else new
        return {**old, check: Verdict(fault, now.monotonic + seconds, announced=True)}

    match signal:
        case devscan.RESET_DONE | devscan.AER_DONE:
            return {key: verdict for key, verdict in old.items() if key != check}
        case _ if held and held.until == math.inf:
            return old
        case devscan.WEDGED:
            return hold(f"the driver declared it wedged (recovery: {detail or 'unknown'})")
        case devscan.RESET_BEGUN:
            return hold("the driver is resetting it", RECOVERY_LIMIT)
        case devscan.AER_BEGUN:
            return hold(_AER_BEGUN, RECOVERY_LIMIT)
        case devscan.AER_FAILED if held and held.fault.reason == _AER_BEGUN:
            return hold("PCIe error recovery failed")
        case _:
            # A failure with no beginning is how the kernel says "this driver has no handler", even
            # of a harmless error. If the GPU did die, the bus check will say so meanwhile.
            return hold("a PCIe error that its driver does not handle", hold_down)
