"""Follows which pods each prepared claim is reserved for.

The kubelet prepares a claim for its first pod only, so we ask the API server about later ones.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from time import monotonic

from fastdp.allocations.claims import Claim
from fastdp.allocations.claimstore import Store
from fastdp.cluster.api import ApiError, Json
from fastdp.dra.resourceapi import ResourceApi
from fastdp.model import Error

Pods = tuple[tuple[str, str], ...]

_BUDGET = 2.0  # Seconds that a Prepare may spend on asking about other claims.


class Reservations:
    def __init__(
        self, api: ResourceApi, store: Store, record: Callable[[Claim, Pods], Claim | None]
    ) -> None:
        """`record` stores a claim's pods, or returns the stored claim if that has changed."""
        self._api, self._store, self._record = api, store, record
        self.stale: set[str] = set()  # The claims whose pods the server did not say, by UID.
        self._from_templates: set[str] = set()  # The claims that were made for one pod.

    def refresh(self) -> None:
        """Raises Error if a claim could not be read, after doing all the others."""
        self._refresh(self._prepared(), math.inf)

    def before_preparing(self, namespace: str, new: Json) -> None:
        """Looks at the claims that the new claim's pod may have joined."""
        deadline, pods = monotonic() + _BUDGET, reserved_for(new)
        others = (claim for claim in self._prepared() if claim.namespace == namespace)
        joinable = [claim for claim in others if claim.uid not in self._from_templates]
        if len(pods) < len(joinable):
            with contextlib.suppress(Error):  # Reading pods is optional, and may be forbidden.
                named = {each for pod in pods for each in self._claims_of(namespace, pod, deadline)}
                joinable = [claim for claim in joinable if claim.name in named]
        with contextlib.suppress(Error):  # Another claim's trouble must not stop this pod.
            self._refresh(joinable, deadline)
        self._note_owner(new)

    def _prepared(self) -> list[Claim]:
        """Also forgets what it knew of any other claim."""
        claims = self._store.claims()[0]
        uids = {claim.uid for claim in claims}
        self.stale &= uids
        self._from_templates &= uids
        return claims

    def _claims_of(self, namespace: str, pod: tuple[str, str], deadline: float) -> Iterator[str]:
        uid, name = pod
        found = self._api.get_pod(namespace, name, _time_left(deadline) / 2)
        if found["metadata"]["uid"] != uid:
            raise Error(f"the pod {name} has been replaced")
        made = found.get("status", {}).get("resourceClaimStatuses", ())
        for each in *found["spec"].get("resourceClaims", ()), *made:
            yield each.get("resourceClaimName", "")

    def _refresh(self, claims: Sequence[Claim], deadline: float) -> None:
        failures = []
        for claim in claims:
            try:
                self._refresh_one(claim, deadline)
                self.stale.discard(claim.uid)
            except Error as failure:
                self.stale.add(claim.uid)
                failures.append(failure)
        if failures:
            raise failures[0]

    def _refresh_one(self, claim: Claim, deadline: float) -> None:
        while (pods := self._pods_now(claim, deadline)) != claim.pods:
            if not (newer := self._record(claim, pods)):
                return
            claim = newer  # Another thread or instance has asked too, perhaps later than we did.

    def _pods_now(self, claim: Claim, deadline: float) -> Pods:
        try:
            found = self._api.get_claim(claim.namespace, claim.name, _time_left(deadline))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return claim.pods
        self._note_owner(found)
        return reserved_for(found) if found["metadata"]["uid"] == claim.uid else claim.pods

    def _note_owner(self, claim: Json) -> None:
        if any(each.get("kind") == "Pod" for each in claim["metadata"].get("ownerReferences", ())):
            self._from_templates.add(claim["metadata"]["uid"])


def _time_left(deadline: float) -> float:
    if (left := deadline - monotonic()) <= 0:
        raise Error("there is no time left to ask the API server")
    return min(left, 10)


def reserved_for(claim: Json) -> Pods:
    users = claim.get("status", {}).get("reservedFor", ())
    pods = (user for user in users if user.get("resource") == "pods" and "uid" in user)
    return tuple(sorted((pod["uid"], pod["name"]) for pod in pods))
