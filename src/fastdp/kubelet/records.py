"""Finds out who holds what: from the kubelet's two records, the claims, and other instances."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence, Set

from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.reading import Reading, dra_device
from fastdp.host import files
from fastdp.inventory.terms import Holder
from fastdp.kubelet import checkpoint, podresources
from fastdp.kubelet.handover import peers
from fastdp.model import Error
from fastdp.settings import Config

_REWRITE = 0.25  # Seconds to wait for the kubelet to write its checkpoint after a list.


class Records:
    """Thread-safe. A failed look keeps what the last one found, and so frees nothing."""

    def __init__(
        self,
        config: Config,
        claims: PreparedClaims,
        remembered: Sequence[Holder],
        *,
        on_reading: Callable[[Reading], object],
        resend: Callable[[], bool],
        resized: Callable[[Sequence[Holder]], Set[str]],
    ) -> None:
        """`resend` sends the kubelet a device list again, and returns whether it could."""
        self._kubelet, self._host, self._claims = config.kubelet, config.host, claims
        self._on_reading, self._resend, self._resized = on_reading, resend, resized
        self._last, self._has_seen_pods = Reading(holders=remembered), False
        self._lock = threading.Lock()  # Each reading builds on the last.

    def refresh(self, *, ask: bool = True, insist: bool = False) -> None:
        """Without `ask`, it does not call the kubelet, and reads the claims only the first time.

        With `insist`, it looks for ended pods even if the kubelet does not list its pods.
        """
        began, pods, problem, kubelet = time.monotonic(), None, None, self._kubelet
        if ask or self._last.began < 0:
            recorded = set(map(dra_device, self._claims.refresh().holders))
        try:
            pods = podresources.read(kubelet.root) if ask else None
        except Error as error:
            problem = str(error)
        with self._lock:
            reading = self._last._replace(began=began, is_first=self._last.began < 0, has_asked=ask)
            if ask:
                reading = reading._replace(pods_problem=problem)
            # A starting kubelet lists no pod, and nothing else would show those claims.
            if pods and (pods.names or not reading.unrecorded):
                users = pods.claim_users
                reading = reading._replace(claim_users=users, unrecorded=users.keys() - recorded)
            with contextlib.suppress(OSError):
                others = peers.offers([kubelet.device_plugin_path, kubelet.registry])
                reading = reading._replace(peers=others)
            reading = self._with_holders(reading, pods, insist=insist)
            if pods and pods.names and not self._has_seen_pods:
                self._has_seen_pods = True
                reading = reading._replace(resized=self._resized(reading.holders))
            self._last = reading
            self._on_reading(reading)

    def mounted(self) -> Set[str]:
        """The host paths that pods have, or would get if restarted. Raises Error if unknown."""
        path, holders = self._kubelet.device_plugin_path, []
        if os.path.exists(path):  # A pod that serves only DRA need not have it.
            holders = checkpoint.read(path, self._host).holders
        return self._claims.mounts().union(*(each.mentions for each in holders))

    def _with_holders(
        self, reading: Reading, pods: podresources.Pods | None, *, insist: bool
    ) -> Reading:
        path = self._kubelet.device_plugin_path
        listed = (
            pods.holders if pods else list(filter(podresources.is_only_listed, reading.holders))
        )
        try:
            found = checkpoint.read(path, self._host)
            if (pods or insist) and _may_have_ended(found.holders, listed) and self._rewrite():
                found = checkpoint.read(path, self._host)
        except (Error, OSError) as error:
            holders = reading.holders
            if pods and pods.names:
                checkpointed = (h for h in holders if not podresources.is_only_listed(h))
                kept = [h for h in checkpointed if not _has_ended(h, pods)]
                holders = _merge(kept, listed, holders)
            return reading._replace(holders=holders, lists=None, checkpoint_problem=str(error))
        holders = _merge(found.holders, listed, reading.holders)
        return reading._replace(holders=holders, lists=found.lists, checkpoint_problem=None)

    def _rewrite(self) -> bool:
        """Has the kubelet write its checkpoint again. Returns whether it did."""
        path = f"{self._kubelet.device_plugin_path}/{checkpoint.FILE}"
        before, deadline = files.version(path), time.monotonic() + _REWRITE
        if self._resend():
            while files.version(path) == before and time.monotonic() < deadline:
                time.sleep(0.005)
        return files.version(path) != before


def _match(holder: Holder) -> object:
    """All that the two records have in common. They know a pod by its UID and by its name."""
    return holder.plugin, holder.ids, *(each.container for each in holder.containers)


def _uid(holder: Holder) -> str:
    return holder.key.partition("/")[0]


def _has_ended(holder: Holder, pods: podresources.Pods) -> bool:
    """One that the kubelet has never named cannot be looked for."""
    return all(pod.namespace and pod not in pods.names for pod in holder.pods)


def _may_have_ended(checkpointed: Sequence[Holder], listed: Sequence[Holder]) -> bool:
    running = set(map(_match, listed))
    confirmed = {_uid(each) for each in checkpointed if _match(each) in running}
    return any(_uid(each) not in confirmed for each in checkpointed)


def _merge(
    checkpointed: Sequence[Holder], listed: Sequence[Holder], earlier: Sequence[Holder]
) -> list[Holder]:
    """The union of both records. A pod keeps its name, and a holder its key."""
    named = {_match(each): each for each in listed}
    pods = {_uid(each): who for each in earlier for who in each.containers}
    for each in checkpointed:
        if match := named.pop(_match(each), None):
            pods[_uid(each)] = match.containers[0]
    holders = []
    for each in checkpointed:
        (own,) = each.containers
        who = pods.get(_uid(each), own)._replace(container=own.container)
        holders.append(each._replace(containers=(who,)))
    known = {(_match(each), each.containers): each for each in earlier}
    return holders + [known.get((key, each.containers), each) for key, each in named.items()]
