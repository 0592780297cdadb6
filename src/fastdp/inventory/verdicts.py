"""How readings and time change a unit's verdicts. Pure functions; time is an argument."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fastdp.model import Fault


class Moment(NamedTuple):
    unix: float
    monotonic: float


class Verdict(NamedTuple):
    fault: Fault
    until: float = math.inf  # On the monotonic clock.
    announced: bool = False
    """It came by an event. It must be saved, since the kernel does not repeat events."""


Verdicts = Mapping[str, Verdict]
"""By check."""

Rule = Callable[[Verdicts, Moment], Verdicts]


class Finding(NamedTuple):
    """A reading that also says what follows from it, as a Fault does."""

    reason: str
    cure: str | None = None
    loses_work: bool = True


Readings = dict[str, Finding | str | None]
"""Each check's fault, or None if it found none. A check that could not look is left out."""


def on_reading(
    old: Verdicts, check: str, found: Finding | str | None, now: Moment, hold_down: float
) -> Verdicts:
    """A fault keeps its first reason for as long as the same or less follows from it.

    It clears once readings have been good for the hold-down.
    """
    held = old.get(check)
    if found:
        reason, cure, loses_work = Finding(found) if isinstance(found, str) else found
        is_same = held and (held.fault.cure, held.fault.loses_work) == (cure, loses_work)
        is_milder = held and held.until == math.inf and held.fault.loses_work > loses_work
        if held and (is_same or is_milder):
            return {**old, check: Verdict(held.fault._replace(is_tentative=held.until < math.inf))}
        fault = Fault(check, reason, now.unix, cure=cure, loses_work=loses_work, is_tentative=True)
        return {**old, check: Verdict(fault)}
    if held and held.until == math.inf:
        return {**old, check: held._replace(until=now.monotonic + hold_down)}
    return old


def on_time(old: Verdicts, now: Moment) -> Verdicts:
    new = {check: verdict for check, verdict in old.items() if verdict.until > now.monotonic}
    # Drivers announce the end of only those resets that worked.
    if "reset" in old and old["reset"].announced and "reset" not in new:
        fault = Fault("reset", "a reset never finished", now.unix, cure="rebind")
        new["reset"] = Verdict(fault, announced=True)
    return new


def announced(verdicts: Verdicts) -> list[Verdict]:
    return [verdict for verdict in verdicts.values() if verdict.announced]
