"""Finds out which pods hold a GPU and which of them may be evicted, and evicts those.

A disruption budget counts a Ready pod as healthy even on a dead GPU, so it can keep that pod.
After an eviction, a Job waits 10 s before it makes its next pod, and twice as long each time.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from fastdp.cluster.api import ApiError, Json
from fastdp.cluster.events import timestamp
from fastdp.cluster.pods import Pods, Spared, is_leaving, is_static
from fastdp.inventory.terms import Holder
from fastdp.kubelet.podresources import is_only_listed
from fastdp.model import Error, Pod

OPT_OUT = "heal.fastdp/evict"
_ENDING = "is ending"
_RETRY = 5.0  # Seconds between attempts, as in kubectl drain.
_RACE = 30.0  # Seconds after a fault within which the scheduler may still hand out the GPU.


class Target(NamedTuple):
    """A pod as the kubelet's records show it. They may lack its UID or its name."""

    pod: Pod
    uid: str = ""
    claim: str = ""


class Verdict(NamedTuple):
    pod: Pod
    uid: str = ""
    why: str = ""  # It is still there for this reason. Empty if it may be evicted.
    is_final: bool = False  # Only a person can change that.
    is_gone: bool = False
    until: float = math.inf  # By the monotonic clock.

    @property
    def frees_its_gpu(self) -> bool:
        """Whether the pod may be evicted, is ending or has ended."""
        return self.why in ("", _ENDING) or self.is_gone

    def __str__(self) -> str:
        return f"{self.pod} {self.why or 'is about to be evicted'}"


def targets(holders: Iterable[Holder]) -> Iterator[Target]:
    for holder in holders:
        share = holder.share
        uids = {name: uid for uid, name in share.pods} if share else {}
        for pod in sorted(holder.pods):
            if share:
                yield Target(pod, uids.get(pod.name, ""), share.claim)
            else:
                yield Target(pod, "" if is_only_listed(holder) else holder.key.partition("/")[0])


class Mover:
    """For one thread at a time, except where a method says otherwise."""

    def __init__(self, pods: Pods, period: float) -> None:
        """`period` is the seconds between looks at a pod that is left alone."""
        self._told: dict[str, str] = {}  # By UID, why its last Event said that it stays.
        self._pods, self._period, self._retry = pods, period, min(period, _RETRY)
        self.verdicts: Mapping[Target, Verdict] = {}  # Replaced, never changed in place.
        self._doubted: set[Verdict] = set()
        self._outage = Verdict(Pod("", ""), until=0)  # The last one for which no answer came.

    def judge(self, target: Target, since: float, cause: str) -> Verdict:
        """`cause` says what has been wrong with its GPU since that time."""
        last = self.current(target)
        if last and time.monotonic() < last.until:
            return last
        verdict = Verdict(target.pod, target.uid, until=time.monotonic() + self._retry)
        if time.monotonic() < self._outage.until:  # Each call to a hung server takes ten seconds.
            return self._note(target, verdict._replace(why=self._outage.why))
        try:
            verdict = self._identify(target, verdict, since)
            if not verdict.why:  # A pod that its budget holds must not use up a turn.
                self._pods.evict(verdict.pod, verdict.uid, dry_run=True)
        except Spared as error:
            verdict = verdict._replace(why=f"is kept: {error}")
        except Error as error:
            why, until = f"cannot be evicted yet: {error}", time.monotonic() + self._retry
            failed = verdict._replace(why=why, until=until)
            self._outage = (
                failed if isinstance(error, ApiError) and not error.status else self._outage
            )
            return self._note(target, failed)
        if verdict.why not in ("", self._told.get(verdict.uid)) and verdict.until < math.inf:
            self._told[verdict.uid] = verdict.why
            self._record(verdict, "GpuEvictionBlocked", f"{cause}, but the pod {verdict.why}")
        return self._note(target, verdict)

    def evict(self, target: Target, cause: str) -> bool:
        """Call it only for a target that was just judged. Returns whether the server agreed."""
        verdict = self.verdicts[target]
        try:
            self._pods.evict(verdict.pod, verdict.uid)
        except Error as error:  # The reply may have been lost, so the next look starts afresh.
            why, until = f"cannot be evicted yet: {error}", time.monotonic() + self._retry
            self._note(target, verdict._replace(why=why, until=until))
            return False
        # A pod may hold the GPU through several claims.
        for each in (each for each, other in self.verdicts.items() if other.uid == verdict.uid):
            self._note(each, verdict._replace(why=_ENDING, until=math.inf))
        self._record(verdict, "GpuEvicted", f"{cause}, so the pod is evicted")
        return True

    def keep(self, wanted: Set[Target]) -> None:
        self.verdicts = {each: self.verdicts[each] for each in wanted & self.verdicts.keys()}
        uids = {each.uid for each in self.verdicts.values()}
        self._told = {uid: why for uid, why in self._told.items() if uid in uids}

    def look_again(self) -> None:
        """For any thread. The pods that are left alone are judged afresh."""
        self._doubted = {each for each in self.verdicts.values() if each.is_final}

    def current(self, target: Target) -> Verdict | None:
        """For any thread."""
        verdict = self.verdicts.get(target)
        return None if verdict in self._doubted else verdict

    def _identify(self, target: Target, verdict: Verdict, since: float) -> Verdict:
        # The kubelet does not name a pod that has the GPU only in an init container.
        pod = target.pod if target.pod.namespace else self._pods.names().get(target.uid)
        found = self._pods.get(pod) if pod else {}
        metadata = found.get("metadata", {})
        created, uid = metadata.get("creationTimestamp", ""), metadata.get("uid", "")
        # A StatefulSet gives the same name to the next pod, which has a good GPU.
        is_same = uid == target.uid if target.uid else created <= timestamp(since)
        has_ended = found.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if not (pod and found and is_same) or has_ended:
            return Verdict(target.pod, why="has ended, but is not released yet", is_gone=True)
        if is_leaving(found):
            return Verdict(pod, uid, _ENDING)
        if why := _exemption(found, target.claim, since):
            until = time.monotonic() + self._period
            return Verdict(pod, uid, f"is left alone: {why}", is_final=True, until=until)
        return verdict._replace(pod=pod, uid=uid)

    def _note(self, target: Target, verdict: Verdict) -> Verdict:
        self.verdicts = {**self.verdicts, target: verdict}
        return verdict

    def _record(self, verdict: Verdict, reason: str, message: str) -> None:
        with contextlib.suppress(Error):  # The Node's Event and the log say the same.
            self._pods.record(verdict.pod, verdict.uid, reason, message)


def _exemption(pod: Json, claim: str, since: float) -> str | None:
    metadata = pod["metadata"]
    # A mistyped value must not cost a pod that meant to opt out.
    if metadata.get("annotations", {}).get(OPT_OUT, "true").strip().lower() != "true":
        return f"it has opted out with {OPT_OUT}"
    if is_static(pod):
        return "an eviction does not stop a static pod"
    if not any(each.get("controller") for each in metadata.get("ownerReferences", ())):
        return "no controller would make it again"
    if any(
        each.get("resourceClaimName") == claim for each in pod["spec"].get("resourceClaims", ())
    ):
        return f"its claim {claim} would give the next pod this GPU. Use a ResourceClaimTemplate"
    if metadata.get("creationTimestamp", "") > timestamp(since + _RACE):
        return "it got the GPU when that was already out of service, and so might the next pod"
    return None
