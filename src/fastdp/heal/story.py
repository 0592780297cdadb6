"""Tells of each change in a case: in the log, in Events, and in the figures for metrics."""

import bisect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from fastdp.cluster.events import Event
from fastdp.heal.case import Case
from fastdp.health.counters import HEAL_BOUNDS
from fastdp.model import Fault, Faults

log = logging.getLogger(__name__)

_WARNINGS = ("PodsEvicted", "RepairRefused", "RepairFailed", "DeviceQuarantined")


class Story:
    def __init__(self, record: Callable[[Event], object]) -> None:
        self._record = record
        self.counts: Counter[tuple[str | int, ...]] = Counter()  # Replaced, never changed in place.

    def tell(self, old: Case, new: Case) -> None:
        for time, reason, text in (e for e in new.history if e.reason and e not in old.history):
            self._say(new, reason, text)
            if reason in ("DeviceRepaired", "RepairFailed"):
                self.count("repairs", "passed" if reason == "DeviceRepaired" else "failed")
            if reason == "DeviceRepaired":
                self._observe("repair", time - old.repaired)
            elif reason == "DeviceDrained" and old.is_counted:
                self._observe("move", time - old.began)
        if new.note and new.note != old.note:
            is_dry = new.note.startswith("dry run")
            self._say(new, "HealingDryRun" if is_dry else "HealingWaits", new.note)

    def count(self, *key: str | int, by: int = 1) -> None:
        self.counts = self.counts + Counter({key: by})

    def _observe(self, name: str, seconds: float) -> None:
        self.count(name, bisect.bisect_left(HEAL_BOUNDS, seconds))
        self.count(name, "ms", by=round(1000 * seconds))

    def _say(self, case: Case, reason: str, text: str) -> None:
        is_normal = reason not in _WARNINGS
        log.log(logging.INFO if is_normal else logging.WARNING, "%s: %s", case.gpu, text)
        self._record(Event("Normal" if is_normal else "Warning", reason, f"{case.gpu}: {text}"))


def faults(cases: Mapping[str, Case], *, dry_run: bool) -> Faults:
    """What the cases keep out of service. None of it harms a pod that is running."""
    found: dict[str, tuple[Fault, ...]] = {}
    for case in cases.values():
        for name, fault in _faults(case, dry_run):
            found[name] = (*found.get(name, ()), fault)
    return found


def _faults(case: Case, dry_run: bool) -> Iterator[tuple[str, Fault]]:
    def fault(reason: str, since: float = case.since, cure: str | None = None) -> Fault:
        return Fault("heal", reason, since, cure=cure, loses_work=False)

    key = case.gpu.key
    if case.is_quarantined:
        times = (each.time for each in case.history if each.reason == "DeviceQuarantined")
        yield key, fault("it is quarantined", max(times, default=case.since))
    elif case.is_under_repair or case.is_owed:
        reason = "it is being repaired" if case.is_under_repair else "its last repair failed"
        yield key, fault(reason, case.repaired if case.is_owed and case.repaired else case.since)
    if case.cure == "reboot" and not dry_run:  # Other tools may reboot the node for this.
        yield key, fault("only a reboot can repair it", case.began or case.since, "reboot")
    for name in set(case.reach) - {key, case.gpu.address} if case.is_under_repair else ():
        yield name, fault(f"the repair of {case.gpu} reaches it", case.began or case.since)
