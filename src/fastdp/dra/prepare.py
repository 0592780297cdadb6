"""Prepare and Unprepare. Both are idempotent and thread-safe.

A claim's record is written before its spec and deleted after it, so wherever we are killed, the
record alone says what there should be.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from fastdp.cluster.api import Json
from fastdp.dra.claims import Allotment, Claim, Store
from fastdp.dra.describe import quantity
from fastdp.dra.pool import Entry, Pool
from fastdp.dra.resourceapi import GROUP, ResourceApi
from fastdp.dra.specs import Specs
from fastdp.model import Error, explain
from fastdp.sources.roster import is_lost


class Preparer:
    def __init__(
        self, driver: str, node: str, *, api: ResourceApi, pool: Pool, store: Store, specs: Specs
    ) -> None:
        self._driver, self._node = driver, node
        self._fetching = threading.Semaphore(8)  # a hung server must leave workers for other calls
        self._api, self._pool, self._store, self.specs = api, pool, store, specs

    def prepare(self, uid: str, namespace: str, name: str) -> Claim:
        with self._locked():
            if claim := self._store.get(uid):
                self.specs.write(claim, self._pool.entries())
                return claim
        claim = self._fetch(uid, namespace, name)  # with no lock held: the server may be slow
        with self._locked():
            entries = self._pool.entries()
            if not (known := self._store.get(uid)):
                self._admit(claim, entries)
                self._store.put(claim)
            try:
                self.specs.write(claim, entries)
            except OSError:
                if not known:
                    self._store.delete(uid)
                raise
        for tally in {entries[each.device].member.tally for each in claim.devices if not known}:
            tally.allocated()
        return claim

    def unprepare(self, uid: str) -> None:
        """From local state alone: the claim may be gone, or never have been prepared."""
        with self._locked():
            self.specs.delete(uid)
            self._store.delete(uid)

    def sync(self) -> None:
        """Makes the specs true to the records and the hardware, and clears what a crash left."""
        with self._locked():
            entries, failures = self._pool.entries(), []
            for uid in {*self._store.uids(), *self.specs.uids()}:
                try:
                    if claim := self._store.get(uid):
                        self.specs.write(claim, entries)
                    else:
                        self.specs.delete(uid)
                except (Error, OSError) as failure:  # the other claims still need their specs
                    failures.append(failure)
            passing = self.specs.folder.glob(f".{self.specs.prefix}*.tmp")
            for path in (*passing, *self._store.folder.glob(".*.tmp")):
                path.unlink()
            if failures:
                raise min(failures, key=str)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._store.locked():
                yield
        except OSError as error:
            raise Error(f"cannot write {error.filename or 'our files'}: {error.strerror}") from None

    def _fetch(self, uid: str, namespace: str, name: str) -> Claim:
        path = f"namespaces/{quote(namespace, safe='')}/resourceclaims/{quote(name, safe='')}"
        if not self._fetching.acquire(timeout=0.5):
            raise Error("the API server is slow to answer")
        try:
            with self._api.version() as version:
                found = self._api.api.get(f"/apis/{GROUP}/{version}/{path}")
        finally:
            self._fetching.release()
        if found["metadata"]["uid"] != uid:
            raise Error(f"the claim has been replaced: its UID is {found['metadata']['uid']}")
        if not (allocation := found.get("status", {}).get("allocation")):
            raise Error("the claim is not allocated")
        results = allocation.get("devices", {}).get("results", ())
        ours = (_allotment(each) for each in results if each["driver"] == self._driver)
        return Claim(uid, namespace, name, tuple(ours))

    def _admit(self, claim: Claim, entries: Mapping[str, Entry]) -> None:
        held = [(other, each) for other in self._store.all() for each in other.devices]
        for wanted in claim.devices:
            entry = entries.get(wanted.device) if wanted.pool == self._node else None
            if not entry:
                for member in list(self._pool.members.values())[:1]:
                    member.tally.count("refusal", "unknown")
                raise Error(f"this node has no device {wanted.pool}/{wanted.device}")
            # An administrator may look at a GPU that is ailing or in use.
            if entry.faults and (not wanted.admin or is_lost(entry.faults)):
                entry.member.tally.count("refusal", "unhealthy")
                raise Error(f"{wanted.device} is unhealthy: {explain(entry.faults)}")
            for other, theirs in held:
                shared = wanted.admin or theirs.admin or (wanted.share_id and theirs.share_id)
                if theirs.device == wanted.device and not shared:
                    entry.member.tally.count("refusal", "other")
                    holder = f"{other.namespace}/{other.name} ({other.uid})"
                    raise Error(f"{wanted.device} is still held by the claim {holder}")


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
