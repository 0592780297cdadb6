"""What each of the kernel's uevents does to a card's verdicts. Pure functions."""

import math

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


def on_signal(old: Verdicts, signal: int, detail: str, now: Moment, hold_down: float) -> Verdicts:
    check = CHECK_OF_SIGNAL[signal]
    held = old.get(check)

    def hold(reason: str, seconds: float = math.inf) -> Verdicts:
        fault = (
            held.fault if held and held.fault.reason == reason else Fault(check, reason, now.unix)
        )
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
