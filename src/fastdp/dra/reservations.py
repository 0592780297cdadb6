"""Follows which pods each prepared claim is reserved for.

The kubelet prepares a claim for its first pod only, so we ask the API server about later ones.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence, Set
from http import HTTPStatus
from time import monotonic

from fastdp.allocations.claims import Claim
from fastdp.allocations.claimstore import Store
from fastdp.cluster.api import ApiError, Json
from fastdp.dra.resourceapi import ResourceApi
from fastdp.kubelet import podresources
from fastdp.model import Error

Pods = tuple[tuple[str, str], ...]

_BUDGET = 2.0  # Seconds that a Prepare may spend on asking about other claims.


class Reservations:
    def __init__(
        self,
        api: ResourceApi,
        store: Store,
        record: Callable[[Claim, Pods], Claim | None],
        ask_kubelet: Callable[[], podresources.Pods],
    ) -> None:
        """`record` stores a claim's pods, or returns the stored claim if that has changed."""
        self._api, self._store, self._record, self._ask_kubelet = api, store, record, ask_kubelet
        self.stale: set[str] = set()  # The claims whose pods the server did not say, by UID.
        self.joined: set[str] = set()  # Those for which the kubelet names a pod that we lack.
        self._from_templates: set[str] = set()  # The claims that were made for one pod.

    def refresh(self, live: Set[str], on_joined: Callable[[], object]) -> None:
        """Asks about each claim that one of the pods with the UIDs in `live` may have joined.

        Raises Error if a claim could not be read, after doing all the others.
        """

        def has_a_new_pod(claim: Claim) -> bool:
            known = {name for uid, name in claim.pods if uid in live}
            return not claim.pods or not known >= users.get((claim.namespace, claim.name), set())

        claims = [c for c in self._prepared() if not c.pods or c.uid not in self._from_templates]
        if users := self._users() if claims else {}:
            claims = list(filter(has_a_new_pod, claims))
            self.stale &= {claim.uid for claim in claims}
            self.joined = {claim.uid for claim in claims if claim.pods}
            on_joined()
        self._refresh(claims, math.inf)

    def before_preparing(self, new: Claim, found: Json) -> None:
        """Looks at the claims that the new claim's pods may have joined. Raises Error."""
        deadline = monotonic() + _BUDGET
        others = (claim for claim in self._prepared() if claim.namespace == new.namespace)
        joinable = [claim for claim in others if claim.uid not in self._from_templates]
        self._note_owner(found)
        if len(new.pods) < len(joinable):
            joinable = self._joined_by(new, joinable, deadline)
        self._refresh(joinable if new.pods else (), deadline)

    def pods_of(self, claim: Claim, found: Json, deadline: float = math.inf) -> Pods:
        """A claim that is reserved for a PodGroup names no pod, but the kubelet knows them."""
        pods = set(reserved_for(found))
        if any(each.get("resource") != "pods" for each in _consumers(found)):
            for name in self._ask_kubelet().claims.get((claim.namespace, claim.name), ()):
                pod = self._api.get_pod(claim.namespace, name, _time_left(deadline))
                pods.add((pod["metadata"]["uid"], name))
        return tuple(sorted(pods))

    def update(self, claim: Claim, found: Json) -> None:
        if (
            found["metadata"]["uid"] == claim.uid
            and (pods := self.pods_of(claim, found)) != claim.pods
        ):
            self._record(claim, pods)

    def _joined_by(self, new: Claim, claims: list[Claim], deadline: float) -> list[Claim]:
        with contextlib.suppress(Error):  # Reading pods is optional, and may be forbidden.
            named = {n for pod in new.pods for n in self._claims_of(new.namespace, pod, deadline)}
            return [claim for claim in claims if claim.name in named]
        users, names = self._users(), {name for _, name in new.pods}
        return [c for c in claims if not users or names & users.get((c.namespace, c.name), set())]

    def _users(self) -> dict[tuple[str, str], set[str]]:
        """The names of each claim's pods. Empty if the kubelet does not say."""
        try:
            return self._ask_kubelet().claims
        except Error:
            return {}

    def _prepared(self) -> list[Claim]:
        """Also forgets what it knew of any other claim."""
        claims = self._store.claims()[0]
        uids = {claim.uid for claim in claims}
        self.stale &= uids
        self.joined &= uids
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
                self.joined.discard(claim.uid)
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
        is_same = found["metadata"]["uid"] == claim.uid
        return self.pods_of(claim, found, deadline) if is_same else claim.pods

    def _note_owner(self, claim: Json) -> None:
        if any(each.get("kind") == "Pod" for each in claim["metadata"].get("ownerReferences", ())):
            self._from_templates.add(claim["metadata"]["uid"])


def _time_left(deadline: float) -> float:
    if (left := deadline - monotonic()) <= 0:
        raise Error("there is no time left to ask the API server")
    return min(left, 10)


def _consumers(claim: Json) -> Sequence[Json]:
    consumers: Sequence[Json] = claim.get("status", {}).get("reservedFor", ())
    return consumers


def reserved_for(claim: Json) -> Pods:
    pods = (user for user in _consumers(claim) if user.get("resource") == "pods" and "uid" in user)
    return tuple(sorted((pod["uid"], pod["name"]) for pod in pods))
