"""Prepare and Unprepare. Both are idempotent and thread-safe.

A claim's record is written before its spec and deleted after it, so wherever we are killed, the
record alone says what there should be.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Protocol

from fastdp.cluster.api import ApiError, Json
from fastdp.dra.abandoned import has_moved
from fastdp.dra.claims import Allotment, Claim
from fastdp.dra.describe import quantity
from fastdp.dra.pool import Entry, Pool
from fastdp.dra.reservations import Pods, Reservations, pods_of
from fastdp.dra.resourceapi import ResourceApi
from fastdp.dra.specs import Specs
from fastdp.dra.store import Store
from fastdp.model import Error, explain, is_lost
from fastdp.runtime.watchdog import Watched

_RETRY = 0.25  # Seconds before the first retry of a claim that the server did not give us.
_PREPARING = Watched("preparing a claim")


class Call(Protocol):
    """The kubelet's call, as gRPC shows it."""

    def is_active(self) -> bool: ...

    def time_remaining(self) -> float | None: ...


class Preparer:
    def __init__(
        self,
        driver: str,
        node: str,
        *,
        api: ResourceApi,
        pool: Pool,
        store: Store,
        specs: Specs,
        on_conflict: Callable[[], object],
        on_prepared: Callable[[Set[str]], object],
        follows_pods: bool,
    ) -> None:
        """`on_prepared` gets the UIDs of the claim's pods.

        `follows_pods` says whether anything depends on which claims one pod has.
        """
        self._on_prepared, self._follows_pods = on_prepared, follows_pods
        self._driver, self._node, self._on_conflict = driver, node, on_conflict
        self._api, self._pool, self._store, self.specs = api, pool, store, specs
        self.reservations = Reservations(api, store, self._record_pods)

    def prepare(self, uid: str, namespace: str, name: str, call: Call) -> Claim:
        claim = self._prepare(uid, namespace, name, call)
        self._on_prepared({uid for uid, _ in claim.pods})
        return claim

    def _prepare(self, uid: str, namespace: str, name: str, call: Call) -> Claim:
        with self._locked():
            if claim := self._store.get(uid):
                self._write_specs(claim, self._pool.entries())
                return claim
        found = self._get_claim(namespace, name, call)  # No lock is held: the server may be slow.
        claim = self._parse(uid, namespace, name, found)
        if self._follows_pods and claim.pods:
            self.reservations.before_preparing(namespace, found)
        with self._locked():
            entries = self._pool.entries()
            if known := self._store.get(uid):
                claim = known
            else:
                # The kubelet may have given up and unprepared the claim while we were waiting.
                if not call.is_active():
                    raise Error("the kubelet cancelled the call")
                self._admit(claim, entries)
                with _PREPARING:
                    _pre_start(claim, entries)
                claim = _with_cdi_devices(claim, entries)
            try:
                self._write_specs(claim, entries, is_stored=bool(known))
            except OSError:
                if not known:
                    self._store.delete(uid)
                raise
        for counters in {
            entries[each.device].offer.counters for each in claim.devices if not known
        }:
            counters.allocated()
        return claim

    def release(self, uid: str, touched_at: int) -> bool:
        """Unprepares the claim, unless the kubelet has asked for it again since `touched_at`."""
        with self._locked():
            if not self._store.get(uid) or self._store.touched_at(uid) != touched_at:
                return False
            self.specs.delete(uid)
            self._store.delete(uid)
        return True

    def forget_if_moved(self, uid: str) -> None:
        """A record that was never unprepared may be of an earlier allocation of the same claim."""
        with self._locked():
            if not (claim := self._store.get(uid)):
                return
            self._store.touch(uid)
        with contextlib.suppress(ApiError):  # Without the server, the record is the best we know.
            found = self._api.get_claim(claim.namespace, claim.name, timeout=2)
            if found["metadata"]["uid"] == uid and has_moved(claim, found):
                self.unprepare(uid)

    def unprepare(self, uid: str) -> None:
        """From local state alone: the claim may be gone, or never have been prepared."""
        with self._locked():
            self.specs.delete(uid)
            self._store.delete(uid)

    def sync(self) -> None:
        """Updates the specs from the records and the hardware, and clears what a crash left."""
        with self._locked():
            uids, failures = {*self._store.uids(), *self.specs.uids()}, []
            temporary = self.specs.folder.glob(f".{self.specs.prefix}*.tmp")
            for path in (*temporary, *self._store.folder.glob(".*.tmp")):
                path.unlink()
        for uid in uids:  # The lock is taken for each, so that no Prepare waits for them all.
            try:
                with self._locked():
                    if claim := self._store.get(uid):
                        self._write_spec(claim, self._pool.entries())
                    elif not self._store.is_damaged(uid) or self.specs.may_be_wrong(uid):
                        self.specs.delete(uid)
            except Error as failure:  # The other claims still need their specs.
                failures.append(failure)
        if failures:
            raise min(failures, key=str)

    def _write_specs(
        self, claim: Claim, entries: Mapping[str, Entry], *, is_stored: bool = True
    ) -> None:
        """Its own spec, and those of its pods' other claims, whose mounts depend on it."""
        self._write_spec(claim, entries, is_stored=is_stored)
        for other in self._related(claim):
            self._write_spec(other, entries)

    def _write_spec(
        self, claim: Claim, entries: Mapping[str, Entry], *, is_stored: bool = True
    ) -> None:
        spec = self.specs.make(claim, entries, self._related(claim))
        mounts = None if claim.mounts is None else claim.mounts | spec.kept_mounts
        recorded = claim._replace(mounts=mounts)
        if is_stored:  # A full state disk must not leave an outdated spec.
            self.specs.write(claim.uid, spec)
            if recorded != claim:
                self._store.put(recorded)
        else:
            self._store.put(recorded)
            self.specs.write(claim.uid, spec)

    def _related(self, claim: Claim) -> list[Claim]:
        return self._store.sharing_a_pod(claim) if self._follows_pods else []

    def _record_pods(self, claim: Claim, pods: Pods) -> Claim | None:
        with self._locked():
            if not (stored := self._store.get(claim.uid)) or stored.pods != claim.pods:
                return stored
            self._write_specs(stored._replace(pods=pods), self._pool.entries(), is_stored=False)
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._store.locked():
                yield
        except OSError as error:
            raise Error(f"cannot write {error.filename or 'our files'}: {error.strerror}") from None

    def _parse(self, uid: str, namespace: str, name: str, found: Json) -> Claim:
        if found["metadata"]["uid"] != uid:
            raise Error(f"the claim has been replaced: its UID is {found['metadata']['uid']}")
        if not (allocation := found.get("status", {}).get("allocation")):
            raise Error("the claim is not allocated")
        results = allocation.get("devices", {}).get("results", ())
        ours = (_allotment(each) for each in results if each["driver"] == self._driver)
        return Claim(uid, namespace, name, tuple(ours), pods_of(found))

    def _get_claim(self, namespace: str, name: str, call: Call) -> Json:
        """Retries while the call has time, since the kubelet's own retry takes a minute or more."""
        retry = _RETRY
        while True:
            try:
                return self._api.get_claim(namespace, name)
            except ApiError as error:
                wait, retry = error.retry_after + retry * random.uniform(0.5, 1), min(2 * retry, 2)
                if not (
                    error.may_pass and call.is_active() and wait < (call.time_remaining() or 0)
                ):
                    raise
                time.sleep(wait)

    def _admit(self, claim: Claim, entries: Mapping[str, Entry]) -> None:
        for wanted in claim.devices:
            entry = entries.get(wanted.device) if wanted.pool == self._node else None
            if not entry:
                for offer in self._pool.offers()[:1]:
                    offer.counters.count("refusal", "unknown")
                raise Error(f"this node has no device {wanted.pool}/{wanted.device}")
            # An administrator may look at a GPU that is ailing or in use.
            if entry.faults and (not wanted.admin or is_lost(entry.faults)):
                entry.offer.counters.count("refusal", "unhealthy")
                raise Error(f"{wanted.device} is unhealthy: {explain(entry.faults)}")
            holders = self._store.holding(wanted.device)
            for other, theirs in ((c, each) for c in holders for each in c.devices):
                shared = wanted.admin or theirs.admin or (wanted.share_id and theirs.share_id)
                if theirs.device == wanted.device and not shared:
                    entry.offer.counters.count("refusal", "other")
                    self._on_conflict()
                    holder = f"{other.namespace}/{other.name} ({other.uid})"
                    raise Error(f"{wanted.device} is still held by the claim {holder}")


def _pre_start(claim: Claim, entries: Mapping[str, Entry]) -> None:
    """Runs each resource's hook. A device that an administrator only looks at may be in use."""
    items = [entries[each.device].item for each in claim.devices if not each.admin]
    for resource in dict.fromkeys(item.resource for item in items):
        devices = {item.unit.name: item.device for item in items if item.resource is resource}
        try:
            if resource.pre_start:
                resource.pre_start(list(devices.values()))
        except Exception as error:
            raise Error(f"pre-start failed: {error}") from None


def _with_cdi_devices(claim: Claim, entries: Mapping[str, Entry]) -> Claim:
    devices = (
        d._replace(cdi_devices=tuple(entries[d.device].item.device.cdi_devices))
        for d in claim.devices
    )
    return claim._replace(devices=tuple(devices))


def _allotment(result: Json) -> Allotment:
    consumed = {k: quantity(v) for k, v in (result.get("consumedCapacity") or {}).items()}
    return Allotment(
        # The kubelet knows a request by its own name, without the subrequest's.
        request=result["request"].partition("/")[0],
        pool=result["pool"],
        device=result["device"],
        admin=bool(result.get("adminAccess")),
        share_id=result.get("shareID"),
        millicores=consumed.get("millicores"),
        memory=consumed.get("memory") or None,
    )
