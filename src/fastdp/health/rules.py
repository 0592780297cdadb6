"""What each signal does to a GPU's verdicts. Pure functions; time is an argument."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fastdp import devscan
from fastdp.model import Fault

RECOVERY_LIMIT = 60.0  # i915's own watchdog gives a reset this long

CHECK_OF_SIGNAL = {
    devscan.WEDGED: "wedge",
    devscan.RESET_BEGUN: "reset",
    devscan.RESET_DONE: "reset",
    devscan.AER_BEGUN: "aer",
    devscan.AER_FAILED: "aer",
    devscan.AER_DONE: "aer",
}
_AER_BEGUN = "PCIe error recovery is under way"


class Moment(NamedTuple):
    unix: float
    monotonic: float


class Verdict(NamedTuple):
    fault: Fault
    until: float = math.inf  # monotonic


Verdicts = Mapping[str, Verdict]
"""By check."""


def on_signal(old: Verdicts, signal: int, detail: str, now: Moment, hold_down: float) -> Verdicts:
    check = CHECK_OF_SIGNAL[signal]
    held = old.get(check)

    def hold(reason: str, seconds: float = math.inf) -> Verdicts:
        fault = (
            held.fault if held and held.fault.reason == reason else Fault(check, reason, now.unix)
        )
        return {**old, check: Verdict(fault, now.monotonic + seconds)}

    match signal:
        case devscan.RESET_DONE | devscan.AER_DONE:
            return _without(old, check)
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


def on_reading(
    old: Verdicts, check: str, reason: str | None, now: Moment, hold_down: float
) -> Verdicts:
    """A fault keeps its first reason, and clears once readings have been good for the hold-down."""
    held = old.get(check)
    if reason:
        return {**old, check: Verdict(held.fault if held else Fault(check, reason, now.unix))}
    if held and held.until == math.inf:
        return {**old, check: held._replace(until=now.monotonic + hold_down)}
    return old


def on_time(old: Verdicts, now: Moment) -> Verdicts:
    new = {check: verdict for check, verdict in old.items() if verdict.until > now.monotonic}
    if "reset" in old and "reset" not in new:  # i915 announces only the resets that worked
        new["reset"] = Verdict(Fault("reset", "a reset never finished", now.unix))
    return new


def announced(verdicts: Verdicts) -> list[Verdict]:
    """Those that the kernel said once, and will not say again."""
    return [verdict for check, verdict in verdicts.items() if check in CHECK_OF_SIGNAL.values()]


def _without(old: Verdicts, check: str) -> Verdicts:
    return {key: verdict for key, verdict in old.items() if key != check}
