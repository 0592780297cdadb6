"""Compares each sample with the shares. It runs in the sampler's thread, so it misses none."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from fastdp.allocations.holders import Holders
from fastdp.allocations.offer import Offer
from fastdp.allocations.shares import Status
from fastdp.enforce import resizes
from fastdp.enforce.locks import Locks
from fastdp.enforce.offences import Findings, Gpu, Streaks, examine, extend
from fastdp.model import Error, Sample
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
        offers: Callable[[], Sequence[Offer]],
        holders: Holders,
        locks: Locks,
        *,
        compute: bool,
        max_gap: float,
    ) -> None:
        self._offers, self._holders, self._locks = offers, holders, locks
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
        try:
            self._holders.refresh()
        finally:
            with self._lock:
                self._evidence = self._evidence.rechecked(self._examine(self._evidence.sample))

    def why_unmeasured(self) -> Status:
        why = self._problem.message or "no eviction: no recent sample shows it using the GPU"
        return Status(notes=(why,))

    def _examine(self, sample: Sample) -> Findings:
        try:
            offers = self._offers()
            # An instance that stands by may have other shares than the one that admits the pods.
            ours = self._locks.take({offer.name for offer in offers if not offer.defers()})
            if sample.uses and not self._holders.known:
                raise Error("the kubelet has not said who holds what")
            gpus = [gpu for o in offers if o.name in ours for gpu in self._gpus(o, sample)]
        except Exception as error:  # With no findings every streak ends, and sampling goes on.
            self._problem.warn(f"no eviction: {describe(error)}")
            return Findings([], {})
        if others := sorted(offer.name for offer in offers if offer.name not in ours):
            self._problem.warn(f"another instance does the evicting for {', '.join(others)}")
        elif self._problem.clear():
            log.info("this instance now evicts pods that stay over their share")
        findings = examine(gpus, compute=self._compute)
        notes = {f"{who}: {note}" for who, each in findings.statuses.items() for note in each.notes}
        for note in sorted(notes - self._notes):
            log.info("%s", note)
        self._notes = notes
        return findings

    def _gpus(self, offer: Offer, sample: Sample) -> Iterator[Gpu]:
        snapshot, shares = offer.inventory.snapshot, offer.shares()
        spared: Set[str] = set()
        if shares is None:  # A claim says how much it holds, but an ID does not.
            counts = {item.unit.name: len(item.device.ids) for item in snapshot.present()}
            folder = self._locks.folder(offer.name)
            spared = resizes.spared(folder, offer.name, counts, self._holders)
        holdings = self._holders.holdings(snapshot, shares) if sample.uses else {}
        for item in snapshot.present():
            name, address = item.unit.name, item.unit.address
            uses = [
                u for u in sample.uses if (u.device == name if u.device else u.address == address)
            ]
            if uses:
                holders = holdings[name].holders
                yield Gpu(name, item.facts().memory, len(item.device.ids), holders, uses, spared)
