"""Prepare and Unprepare. Both are idempotent and thread-safe.

A claim's record is written before its spec and deleted after it, so wherever we are killed, the
record alone says what there should be.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from fastdp.allocations.claims import Allotment, Claim
from fastdp.allocations.gate import Grant, Refused
from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.setup import NotYet, patiently
from fastdp.allocations.shares import Limits
from fastdp.allocations.state import NodeState
from fastdp.cluster.api import ApiError, Json
from fastdp.dra import opaque
from fastdp.dra.abandoned import has_moved
from fastdp.dra.reservations import Pods, Reservations, reserved_for
from fastdp.dra.resourceapi import ResourceApi
from fastdp.dra.specs import Spec, Specs
from fastdp.kubelet import podresources
from fastdp.model import Error
from fastdp.parsing.names import is_domain
from fastdp.parsing.quantity import quantity
from fastdp.runtime.watchdog import Watched
from fastdp.settings import Config

_RETRY = 0.25  # Seconds before the first retry of a claim that the server did not give us.
ANSWER_TIME = 1.0  # Seconds before the kubelet's deadline at which we give up, and say why.
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"
_PREPARING = Watched("preparing a claim")


class Call(Protocol):
    """The kubelet's call, as gRPC shows it."""

    def is_active(self) -> bool: ...

    def time_remaining(self) -> float | None: ...


class Preparer:
    def __init__(
        self,
        driver: str,
        config: Config,
        state: NodeState,
        claims: PreparedClaims,
        api: ResourceApi,
        *,
        on_refused: Callable[[Claim, str, Refused], object],
        limits: Limits | None,
    ) -> None:
        """`on_refused` also gets the name of the device."""
        self._driver, self._node, self._state, self._api = driver, config.cluster.node, state, api
        self._claims, self._store = claims, claims.store(driver)
        self._limits, self._on_refused = limits, on_refused
        self._ask_kubelet = partial(podresources.read, config.kubelet.root)
        # Only these depend on which claims one pod has.
        self._follows_pods = config.bypath == "links" or bool(limits)
        self.specs = Specs(driver, config, state, limits.barred if limits else frozenset)
        self.reservations = Reservations(api, self._store, self._record_pods, self._ask_kubelet)

    def prepare(
        self, uid: str, namespace: str, name: str, call: Call
    ) -> tuple[Claim, list[list[str]]]:
        """Returns the claim, and the CDI names of each of its devices."""
        aliased, is_new = self._revisit(uid), not self._store.get(uid)
        try:
            claim = patiently(partial(self._prepare, uid, namespace, name, call))
        except Error:
            with self._locked():
                if is_new and self._store.get(uid) and not self.specs.exists(uid):
                    self._delete(uid)  # Its setup failed after a wait.
            raise
        if self._limits:
            self._limits.confirm(uid, {pod for pod, _ in claim.pods})
            if not self.specs.exists(uid):  # It was barred until now.
                self._prepare_again(uid)
        claim = self._add_aliases(claim) if aliased else claim
        self.specs.write_aliases(claim)
        return claim, [
            [
                *[self.specs.alias(claim, index)] * aliased,
                self.specs.device(claim, index),
                *each.cdi_devices,
            ]
            for index, each in enumerate(claim.devices)
        ]

    def _revisit(self, uid: str) -> bool:
        """Brings an earlier record up to date. Returns whether its devices need other names."""
        with self._locked():
            if not (claim := self._store.get(uid)):
                return False
            self._store.touch(uid)
        with contextlib.suppress(Error):  # Without the server, the record is the best we know.
            found = self._api.get_claim(claim.namespace, claim.name, timeout=2)
            # A record that was never unprepared may be of an earlier allocation of the same claim.
            if found["metadata"]["uid"] == uid and has_moved(claim, found):
                self.unprepare(uid)
                return False
            if self._limits:
                self.reservations.update(claim, found)
        # Up to 1.36, a restarted kubelet adds our reply to the one that it has. It shows each
        # device under its first CDI name, and cannot write a pod's status with one name twice.
        try:
            return self.specs.device(claim, 0) in self._ask_kubelet().cdi_names
        except Error:
            return False

    def _add_aliases(self, claim: Claim) -> Claim:
        with self._locked():
            if stored := self._store.get(claim.uid):
                claim = stored._replace(aliases=stored.aliases + len(stored.devices))
                self._store.put(claim)
        return claim

    def _prepare(self, uid: str, namespace: str, name: str, call: Call) -> Claim:
        if claim := self._prepare_again(uid):
            return claim
        found = self._get_claim(namespace, name, call)  # No lock is held: the server may be slow.
        claim = self._parse(uid, namespace, name, found)
        # A limit rests on all of a pod's claims. By-path links can do without.
        with contextlib.nullcontext() if self._limits else contextlib.suppress(Error):
            if self._follows_pods:
                claim = claim._replace(pods=self.reservations.pods_of(claim, found))
                self.reservations.before_preparing(claim, found)
        return self._prepare_new(claim, call) or self._prepare(uid, namespace, name, call)

    def _prepare_again(self, uid: str) -> Claim | None:
        with self._locked():
            if claim := self._store.get(uid):
                self._write_specs(claim, self._stored())
            return claim

    def _prepare_new(self, claim: Claim, call: Call) -> Claim | None:
        """None if another call has prepared it meanwhile, or if its setup is under way."""
        with self._locked(), contextlib.ExitStack() as grants:
            if self._store.get(claim.uid):
                return None
            # The kubelet may have given up and unprepared the claim while we were waiting.
            if not call.is_active():
                raise Error("the kubelet cancelled the call")
            if problem := self._claims.refresh().problem:  # The gate must know of every claim.
                raise Error(problem)
            items = [grants.enter_context(self._admit(claim, each))[0] for each in claim.devices]
            pairs = list(zip(claim.devices, items, strict=True))
            # A device that an administrator only looks at may be in use.
            with _PREPARING:
                self._state.editor.pre_start([item for each, item in pairs if not each.admin])
            devices = (
                d._replace(cdi_devices=tuple(i.device.cdi_devices), terms=i.terms) for d, i in pairs
            )
            claim = claim._replace(devices=tuple(devices))
            is_ready = True
            try:
                self._write_specs(claim, self._claims.last_read(self._driver), is_stored=False)
            except NotYet:
                is_ready = False
            except (Error, OSError):
                self._store.delete(claim.uid)
                self._state.editor.tear_down()
                raise
            self._claims.refresh_one(self._driver, claim.uid)
        for resource in {item.resource.name for item in items}:
            self._state.counters.count(resource, "allocation")
        return claim if is_ready else None

    def _admit(self, claim: Claim, wanted: Allotment) -> Grant:
        is_here = wanted.pool.partition("/")[0] == self._node
        name = wanted.device if is_here else f"{wanted.pool}/{wanted.device}"
        try:
            return self._state.gate.admit(self._driver, [name], claim.share(wanted))
        except Refused as refusal:
            if refusal.cause == "unknown":
                raise Error(f"this node has no device {wanted.pool}/{wanted.device}") from None
            self._on_refused(claim, name, refusal)
            raise

    def release(self, uid: str, touched_at: int) -> bool:
        """Unprepares the claim, unless the kubelet has asked for it again since `touched_at`."""
        with self._locked():
            if not self._store.get(uid) or self._store.touched_at(uid) != touched_at:
                return False
            self._delete(uid)
        return True

    def unprepare(self, uid: str) -> None:
        """From local state alone: the claim may be gone, or never have been prepared."""
        with self._locked():
            self._delete(uid)

    def sync(self) -> None:
        """Updates the specs from the records and the hardware, and clears what a crash left."""
        with self._locked():
            written, failures = set(self.specs.uids()), []
            uids = [*set(self._store.uids()) - written, *written]  # A container may be waiting.
            temporary = self.specs.folder.glob(f".{self.specs.prefix}*.tmp")
            for path in (*temporary, *self._store.folder.glob(".*.tmp")):
                path.unlink()
        others = self._store.claims()[0]
        for uid in uids:  # The lock is taken for each, so that no Prepare waits for them all.
            try:
                with self._locked():
                    if claim := self._store.get(uid):
                        self._write_spec(claim, self._sharing_a_pod(claim, others))
                    elif not self._store.is_damaged(uid) or self.specs.may_be_wrong(uid):
                        self.specs.delete(uid)
            except Error as failure:  # The other claims still need their specs.
                failures.append(failure)
        if failures:
            raise min(failures, key=str)

    def _delete(self, uid: str) -> None:
        self.specs.delete(uid)
        self._store.delete(uid)
        self._state.editor.tear_down()
        self._claims.refresh_one(self._driver, uid)

    def _stored(self) -> list[Claim]:
        return self._store.claims()[0] if self._follows_pods else []

    def _write_specs(
        self, claim: Claim, stored: Sequence[Claim], *, is_stored: bool = True
    ) -> None:
        """Its own spec, and those of its pods' other claims, whose mounts depend on it."""
        others = [claim, *(each for each in stored if each.uid != claim.uid)]
        self._write_spec(claim, related := self._sharing_a_pod(claim, others), is_stored=is_stored)
        for other in related:
            self._write_spec(other, self._sharing_a_pod(other, others))

    def _write_spec(
        self, claim: Claim, related: Sequence[Claim], *, is_stored: bool = True
    ) -> None:
        if not is_stored and self._state.editor.needs_setup(claim):
            self._store.put(claim)  # What is set up belongs to this record, even if we are killed.
        try:
            setup = self._state.editor.set_up(claim)
        except Error:
            self.specs.write(claim.uid, Spec(None, set(), {}))
            raise
        if not (spec := self.specs.make(claim, related, setup)):
            if not is_stored:
                self._store.put(claim)
            return
        mounts = None if claim.mounts is None else claim.mounts | spec.kept_mounts
        recorded = claim._replace(mounts=mounts)
        if is_stored:  # A full state disk must not leave an outdated spec.
            self.specs.write(claim.uid, spec)
            if recorded != claim:
                self._store.put(recorded)
        else:
            self._store.put(recorded)
            self.specs.write(claim.uid, spec)

    def _sharing_a_pod(self, claim: Claim, others: Sequence[Claim]) -> list[Claim]:
        pods = set(claim.pods if self._follows_pods else ())
        return (
            [c for c in others if c.uid != claim.uid and not pods.isdisjoint(c.pods)]
            if pods
            else []
        )

    def _record_pods(self, claim: Claim, pods: Pods) -> Claim | None:
        with self._locked():
            if not (stored := self._store.get(claim.uid)) or stored.pods != claim.pods:
                return stored
            self._write_specs(stored._replace(pods=pods), self._stored(), is_stored=False)
            self._claims.refresh()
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
        mps = opaque.read(allocation.get("devices", {}), self._driver)
        results = allocation.get("devices", {}).get("results", ())
        ours = (
            _allotment(each, at)._replace(mps=mps.get(at))
            for at, each in enumerate(results)
            if each["driver"] == self._driver
        )
        own_name = found["metadata"].get("annotations", {}).get(_POD_CLAIM_NAME, "")
        claim = Claim(uid, namespace, name, tuple(ours), reserved_for(found))
        # Anyone may annotate a claim, and this name goes into a path.
        return claim._replace(pod_claim_name=own_name) if is_domain(own_name) else claim

    def _get_claim(self, namespace: str, name: str, call: Call) -> Json:
        """Retries while the call has time, since the kubelet's own retry takes a minute or more."""
        retry = _RETRY
        while True:
            try:
                return self._api.get_claim(namespace, name)
            except ApiError as error:
                wait, retry = error.retry_after + retry * random.uniform(0.5, 1), min(2 * retry, 2)
                if not (
                    error.may_pass
                    and call.is_active()
                    and wait + ANSWER_TIME < (call.time_remaining() or 0)
                ):
                    raise
                time.sleep(wait)


def _allotment(result: Json, position: int) -> Allotment:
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
        position=position,
    )
