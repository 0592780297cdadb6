"""`--dra-evict`: which devices get the taint NoExecute, for which Kubernetes evicts their pods."""

import math
import time
from http import HTTPStatus

from fastdp.cluster.api import ApiError, Json
from fastdp.dra.resourceapi import ResourceApi
from fastdp.health.notices import Notice, Notices
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Pod

_RETRY, _RECHECK = 1.0, 30.0  # Seconds, after a failed look and for a claim that is in the way.

ClaimName = tuple[str, str]


class Evictions:
    """For the publisher's thread, except for `note_refused`."""

    def __init__(self, driver: str, api: ResourceApi, notices: Notices, grace: float) -> None:
        """A fault must last `grace` seconds, and show no sign of ending."""
        self._driver, self._api, self._notices, self._grace = driver, api, notices, grace
        self._refused: dict[str, frozenset[ClaimName]] = {}  # By device, like `_obstacles`.
        self._obstacles: dict[str, dict[ClaimName, Notice]] = {}
        self.next_look = math.inf  # In seconds, as of the last call of `devices`.

    def note_refused(self, device: str, claim: ClaimName) -> None:
        """A claim can have the device although it was never prepared."""
        self._refused[device] = self._refused.get(device, frozenset()) | {claim}

    def devices(self, snapshot: Snapshot) -> set[str]:
        obstacles, waits = {}, [math.inf]
        for name, item in snapshot.placement.by_id(self._driver).items():
            if not (faults := snapshot.faults_of(item)):
                self._refused.pop(name, None)
            lasting = (f for f in faults if not (f.is_passing or f.is_tentative))
            began = [fault.since for fault in lasting if fault.loses_work]
            if (wait := min(began, default=math.inf) + self._grace - time.time()) > 0:
                waits.append(wait)
                continue
            shares = (each.holder.share for each in snapshot.allocations.get(item.unit.key, ()))
            claims = {*(each[:2] for each in shares if each), *self._refused.get(name, ())}
            try:
                obstacles[name] = self._in_the_way(name, claims)
            except ApiError:  # The last verdict stands.
                obstacles |= {name: self._obstacles[name]} if name in self._obstacles else {}
                waits.append(_RETRY)
        notices = [notice for found in obstacles.values() for notice in found.values()]
        self._obstacles, self.next_look = obstacles, min(*waits, _RECHECK if notices else math.inf)
        self._notices.post(self, notices)
        return {name for name, found in obstacles.items() if not found}

    def _in_the_way(self, device: str, claims: set[ClaimName]) -> dict[ClaimName, Notice]:
        """A claim that outlives its pods keeps its device, so each new pod would be evicted too."""
        known, found = self._obstacles.get(device, {}), {}
        for namespace, name in sorted(claims | known.keys()):
            claim = self._get_claim(namespace, name)
            results = (
                claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results")
            )
            has_device = any(each["device"] == device for each in results or ())
            owners = claim.get("metadata", {}).get("ownerReferences", ())
            if not has_device or any(each.get("kind") == "Pod" for each in owners):
                continue
            users = claim["status"].get("reservedFor", ())
            if notice := known.get((namespace, name)):
                found[namespace, name] = notice
            elif why := next(filter(None, (self._would_return(namespace, u) for u in users)), None):
                message = (
                    f"--dra-evict leaves the pods of {device} alone: the claim {namespace}/{name} "
                    f"would keep that device, and {why}. Use a ResourceClaimTemplate"
                )
                pods = (Pod(namespace, u["name"]) for u in users if u.get("resource") == "pods")
                found[namespace, name] = Notice("EvictionBlocked", message, tuple(pods))
        return found

    def _would_return(self, namespace: str, user: Json) -> str | None:
        """Why a new pod may take this one's place."""
        if user.get("resource") != "pods":
            return "a group of pods uses it"
        try:
            pod = self._api.get_pod(namespace, user["name"], 10)
        except ApiError as error:
            if error.may_pass:
                raise
            is_gone = error.status == HTTPStatus.NOT_FOUND
            return None if is_gone else "fastdp may not read whether its pods have a controller"
        owners = pod["metadata"].get("ownerReferences", ())
        kind = next((each["kind"] for each in owners if each.get("controller")), None)
        return kind and f"a {kind} would make pod after pod for it"

    def _get_claim(self, namespace: str, name: str) -> Json:
        """Empty if there is no such claim."""
        try:
            return self._api.get_claim(namespace, name)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return {}
