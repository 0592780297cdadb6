"""Compares each sample with the shares. It runs in the sampler's thread, so it misses none."""

import logging
import threading
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from fastdp.allocations.shares import Status
from fastdp.enforce.offences import Findings, Gpu, Streaks, examine, extend
from fastdp.host.locks import Locks
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error, Sample
from fastdp.parsing.names import slug
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.text import describe

log = logging.getLogger(__name__)


class Evidence(NamedTuple):
    """All that the samples up to the latest one show."""

    sample: Sample
    findings: Findings
    streaks: Streaks

    def after(self, sample: Sample, findings: Findings, max_gap: float) -> "Evidence":
        return Evidence(
            sample, findings, extend(self.streaks, findings.offences, sample.time, max_gap)
        )

    def rechecked(self, findings: Findings) -> "Evidence":
        """Drops the offences that the same sample no longer shows, with the shares as they are."""
        keys = {offence.key for offence in findings.offences}
        return Evidence(self.sample, findings, {k: s for k, s in self.streaks.items() if k in keys})


NO_EVIDENCE = Evidence(Sample(float("-inf"), (), {}), Findings([], {}), {})


class Monitor:
    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        refresh: Callable[[], object],
        defers: Callable[[str], bool],
        locks: Locks,
        *,
        compute: bool,
        max_gap: float,
    ) -> None:
        self._snapshot, self._refresh, self._defers, self._locks = snapshot, refresh, defers, locks
        self._compute, self._max_gap = compute, max_gap
        self._lock, self._problem = threading.Lock(), WarnOnce(log)
        self._evidence = NO_EVIDENCE
        self._notes: set[str] = set()  # Those that have been logged, and still hold.

    def evidence(self) -> Evidence:
        return self._evidence

    def take(self, sample: Sample) -> None:
        with self._lock:
            self._evidence = self._evidence.after(sample, self._examine(sample), self._max_gap)

    def recheck(self) -> None:
        """Asks the kubelet again who holds what, and judges the latest sample by its answer."""
        self._refresh()
        with self._lock:
            self._evidence = self._evidence.rechecked(self._examine(self._evidence.sample))

    def why_unmeasured(self) -> Status:
        why = self._problem.message or "no eviction: no recent sample shows it using the GPU"
        return Status(notes=(why,))

    def _examine(self, sample: Sample) -> Findings:
        snapshot = self._snapshot()
        try:
            # An instance that stands by may not have seen the pods that the other has admitted.
            served = (
                rs for plugin, rs in snapshot.placement.plugins.items() if not self._defers(plugin)
            )
            names = {slug(each.name): each.name for resources in served for each in resources}
            ours = {names[each] for each in self._locks.take(names.keys())}
            if sample.uses and not snapshot.knows_pods:
                raise Error("the kubelet has not said who holds what")
            gpus = list(_gpus(snapshot, ours, sample))
        except Exception as error:  # With no findings every streak ends, and sampling goes on.
            self._problem.warn(f"no eviction: {describe(error)}")
            return Findings([], {})
        if others := sorted(snapshot.placement.by_resource.keys() - ours):
            self._problem.warn(f"another instance does the evicting for {', '.join(others)}")
        elif self._problem.clear():
            log.info("this instance now evicts pods that stay over their share")
        findings = examine(gpus, compute=self._compute)
        notes = {f"{who}: {note}" for who, each in findings.statuses.items() for note in each.notes}
        for note in sorted(notes - self._notes):
            log.info("%s", note)
        self._notes = notes
        return findings


def _gpus(snapshot: Snapshot, resources: Set[str], sample: Sample) -> Iterator[Gpu]:
    """Each pod's share is what it was given, whatever the terms are now."""
    for item in snapshot.present(snapshot.placement.items):
        name, address = item.unit.name, item.unit.address
        uses = [u for u in sample.uses if (u.device == name if u.device else u.address == address)]
        if uses and item.resource.name in resources:
            yield Gpu(name, item.facts().memory, snapshot.allocations.get(item.unit.key, ()), uses)
