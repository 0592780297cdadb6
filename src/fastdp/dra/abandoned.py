"""Releases claims that the kubelet will never unprepare, as when it has lost its own state."""

import contextlib
import logging
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic

from fastdp.allocations.claims import Claim
from fastdp.allocations.claimstore import Store
from fastdp.cluster.api import ApiError, Json
from fastdp.dra.resourceapi import ResourceApi
from fastdp.host.files import Unreadable

log = logging.getLogger(__name__)


class AbandonedClaims:
    def __init__(
        self, api: ResourceApi, store: Store, release: Callable[[str, int], bool], grace: float
    ) -> None:
        """The containers of a pod that was deleted by force get `grace` seconds to end."""
        self._api, self._store, self._release, self._grace = api, store, release, grace
        self._todo: list[str] = []  # After a failed call, the next look goes on from here.
        self._unused: dict[str, tuple[float, int]] = {}  # Since when, and the record's time then.

    def release(self) -> float | None:
        """Returns the seconds until the next look, if a claim is in its grace period."""
        if not self._todo:
            self._todo = self._store.uids()
            self._unused = {uid: self._unused[uid] for uid in self._todo if uid in self._unused}
        while self._todo:
            with contextlib.suppress(FileNotFoundError, Unreadable):
                self._check(self._todo[-1])
            self._todo.pop()
        return self._grace if self._unused else None

    def _check(self, uid: str) -> None:
        touched_at, claim = self._store.touched_at(uid), self._store.get(uid)
        if not claim or self._is_in_use(claim):
            self._unused.pop(uid, None)
            return
        since, touched_then = self._unused.setdefault(uid, (monotonic(), touched_at))
        if monotonic() - since >= self._grace:
            del self._unused[uid]
            if self._release(uid, touched_then):
                log.warning("released %s/%s: no pod uses it here", claim.namespace, claim.name)

    def _is_in_use(self, claim: Claim) -> bool:
        try:
            found = self._api.get_claim(claim.namespace, claim.name)
        except ApiError as error:
            # A proxy, or a server that lacks this API version, also says "not found".
            if error.status != HTTPStatus.NOT_FOUND or error.name != claim.name:
                raise
            return False
        return (
            found["metadata"]["uid"] == claim.uid
            and bool(found.get("status", {}).get("reservedFor"))
            and not has_moved(claim, found)
        )


def has_moved(claim: Claim, found: Json) -> bool:
    """Whether the scheduler has since given the claim other devices, here or on another node."""
    results = found.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    allocated = {(each["pool"], each["device"]) for each in results}
    return bool(allocated) and any((d.pool, d.device) not in allocated for d in claim.devices)
