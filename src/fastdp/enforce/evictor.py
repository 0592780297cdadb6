"""`--enforce evict`: warns each pod that is over its share, and evicts it if it stays so."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from fastdp.allocations.shares import Status, Tenant
from fastdp.cluster.pods import Pods, Spared, is_leaving, is_static
from fastdp.enforce.monitor import Evidence
from fastdp.enforce.offences import MIN_SAMPLES, Offence, Streak
from fastdp.model import Container, Error, Pod

log = logging.getLogger(__name__)

_WARNING_LASTS = 600.0  # Seconds. A pod that hovers around its share gets no flood of Events.
_MAX_RETRY = 5.0  # Seconds between attempts on one GPU.


class Source(Protocol):
    def evidence(self) -> Evidence: ...

    def recheck(self) -> None: ...

    def why_unmeasured(self) -> Status: ...


class _Warning(NamedTuple):
    uid: str
    time: float


class Evictor:
    """It keeps nothing across a restart, so a new instance gives every pod the whole grace."""

    def __init__(
        self,
        source: Source,
        pods: Pods,
        on_evicted: Callable[[Offence], object],
        *,
        grace: float,
        max_age: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A sample that is older than `max_age` seconds is no ground for anything."""
        self._source, self._pods, self._on_evicted = source, pods, on_evicted
        self._grace, self._max_age, self._clock = grace, max_age, clock
        self._warnings: dict[tuple[Tenant, str], _Warning] = {}
        self._notes: dict[Tenant, str] = {}  # What each offender's eviction is waiting for.
        self._next_attempt: dict[str, float] = {}  # By device.

    def status(self, tenant: Tenant) -> Status:
        evidence = self._source.evidence()
        if not self._is_fresh(evidence) or not (status := evidence.findings.statuses.get(tenant)):
            return self._source.why_unmeasured()
        note = self._notes.get(tenant)
        return status._replace(notes=(*status.notes, note)) if note else status

    def act(self) -> None:
        streaks, now = self._confirmed(), self._clock()
        keys = {streak.offence.key for streak in streaks}
        offenders = {tenant for tenant, _ in keys}
        self._notes = {tenant: note for tenant, note in self._notes.items() if tenant in offenders}
        self._warnings = {
            key: warning
            for key, warning in self._warnings.items()
            if key in keys or now - warning.time < _WARNING_LASTS
        }
        waiting = {s.offence.tenant.device for s in streaks if not self._is_in_grace(s)}
        for device in sorted(waiting):
            if now >= self._next_attempt.get(device, now):
                self._next_attempt[device] = now + min(self._grace, _MAX_RETRY)
                self._act_on(device)

    def _act_on(self, device: str) -> None:
        self._source.recheck()
        may_evict = True
        for streak in self._confirmed():
            offence = streak.offence
            if offence.tenant.device != device or self._is_in_grace(streak):
                continue
            try:
                uid, warning = self._identify(offence), self._warnings.get(offence.key)
                if not warning or warning.uid != uid:
                    self._warn(offence, uid)
                elif may_evict and not self._is_leaving(offence.tenant):
                    self._evict(streak, uid)
                    may_evict = False
            except Error as error:
                self._note(offence, f"not evicted: {error}")
                # After any other failure the worse pod may be on its way out, or be next.
                may_evict = may_evict and isinstance(error, Spared)

    def _confirmed(self) -> list[Streak]:
        """The offences that fresh and repeated samples show: the worst first, and memory first."""
        evidence = self._source.evidence()
        streaks = evidence.streaks.values() if self._is_fresh(evidence) else ()
        return sorted(
            (streak for streak in streaks if streak.samples >= MIN_SAMPLES),
            key=lambda streak: (streak.offence.of != "memory", -streak.offence.excess),
        )

    def _is_fresh(self, evidence: Evidence) -> bool:
        return self._clock() - evidence.sample.time <= self._max_age

    def _is_in_grace(self, streak: Streak) -> bool:
        """Samples measure the grace, so time in which nobody looked does not count."""
        if not (warning := self._warnings.get(streak.offence.key)):
            return False
        return streak.last - max(streak.first, warning.time) < self._grace

    def _identify(self, offence: Offence) -> str:
        """The UID of the pod whose containers were measured. Its name may be another's by now."""
        ids, pod = self._source.evidence().sample.container_ids, _pod(offence.tenant)
        measured = {i for name in offence.containers for i in ids.get(Container(*pod, name), ())}
        found = self._pods.get(pod)
        lists = (f"{kind}Statuses" for kind in ("container", "initContainer", "ephemeralContainer"))
        statuses = (status for name in lists for status in found.get("status", {}).get(name, ()))
        running = {status.get("containerID", "").rpartition("/")[2] for status in statuses}
        if not (measured and measured <= running):
            raise Spared("the API server shows no such pod with the containers that were measured")
        if is_static(found):
            raise Spared("it is a static pod, which an eviction does not stop")
        return str(found["metadata"]["uid"])

    def _is_leaving(self, tenant: Tenant) -> bool:
        return is_leaving(self._pods.get(_pod(tenant)))

    def _warn(self, offence: Offence, uid: str) -> None:
        message = f"The pod {offence.description}. It is evicted if that lasts {self._grace:g}s."
        self._pods.record(_pod(offence.tenant), uid, "GpuShareExceeded", message)
        self._warnings[offence.key] = _Warning(uid, self._clock())
        self._note(offence, "warned")

    def _evict(self, streak: Streak, uid: str) -> None:
        offence = streak.offence
        # The API server says who is leaving, so this holds for another instance's evictions too.
        for other in self._source.evidence().findings.statuses:
            if other.device == offence.tenant.device and self._is_leaving(other):
                raise Error(f"waiting for {other.namespace}/{other.pod} to leave the GPU")
        # Those calls may have been slow, and the pod may have freed its memory meanwhile.
        if (offence.key, streak.first) not in {(s.offence.key, s.first) for s in self._confirmed()}:
            raise Error("the latest samples do not confirm it")
        self._pods.evict(pod := _pod(offence.tenant), uid)
        self._note(offence, "evicted")
        self._on_evicted(offence)
        try:
            self._pods.record(pod, uid, "GpuShareEvicted", f"The pod {offence.description}.")
        except Error as error:
            log.warning("cannot record the eviction of %s: %s", offence.tenant, error)

    def _note(self, offence: Offence, note: str) -> None:
        if self._notes.get(offence.tenant) != note:
            self._notes[offence.tenant] = note
            namespace, pod, _ = offence.tenant
            log.warning("%s/%s %s: %s", namespace, pod, offence.description, note)


def _pod(tenant: Tenant) -> Pod:
    return Pod(tenant.namespace, tenant.pod)
