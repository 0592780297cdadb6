"""The one way in which fastdp evicts a pod, and the Events that go with it."""

from http import HTTPStatus

from fastdp.cluster.api import Api, ApiError, Json
from fastdp.cluster.events import Event, manifest, namespace_path, pod_path
from fastdp.model import Error, Pod

# The chart's admission policy demands this label, and looks up the pod only for such evictions.
_LABELS = {"app.kubernetes.io/managed-by": "fastdp"}
_BUDGET = "its disruption budget allows no eviction"
_TWO_BUDGETS = "Kubernetes evicts no pod that has more than one disruption budget"


class Spared(Error):
    """This pod may not be evicted just now. That is no reason to spare the next one."""


class Pods:
    """Give it a client of its own, since a budget's Retry-After would make other callers wait."""

    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node

    def get(self, pod: Pod) -> Json:
        """Empty if this node has no such pod."""
        try:
            found = self._api.get(pod_path(pod))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return {}
        return found if found.get("spec", {}).get("nodeName") == self._node else {}

    def names(self) -> dict[str, Pod]:
        """This node's pods by UID, from the server's cache."""
        query = {"fieldSelector": f"spec.nodeName={self._node}", "resourceVersion": "0"}
        found = (each["metadata"] for each in self._api.get("/api/v1/pods", **query)["items"])
        return {each["uid"]: Pod(each["namespace"], each["name"]) for each in found}

    def record(self, pod: Pod, uid: str, reason: str, message: str) -> None:
        """Adds a warning Event to the pod, which may have gone by now."""
        subject = {"kind": "Pod", **pod._asdict(), "uid": uid}
        event = manifest(subject, Event("Warning", reason, message), self._node)
        self._post(f"{namespace_path(pod.namespace)}/events", event)

    def evict(self, pod: Pod, uid: str, *, dry_run: bool = False) -> None:
        """The pod keeps its own grace period. Raises Spared or ApiError."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {**pod._asdict(), "labels": _LABELS},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        self._post(f"{pod_path(pod)}/eviction", eviction, **{"dryRun": "All"} if dry_run else {})

    def _post(self, path: str, body: Json, **params: str) -> None:
        try:
            self._api.send("POST", path, body, **params)
        except ApiError as error:
            # A busy server also answers 429, and a pod with two budgets gets a 500.
            if "disruptionbudget" in str(error).lower().replace(" ", ""):
                has_two = error.status == HTTPStatus.INTERNAL_SERVER_ERROR
                raise Spared(_TWO_BUDGETS if has_two else _BUDGET) from None
            if error.is_refusal:
                raise Spared(str(error)) from None
            raise


def is_leaving(pod: Json) -> bool:
    """The server remembers this for us, so no restart or lost reply can repeat an eviction."""
    return not pod or "deletionTimestamp" in pod["metadata"]


def is_static(pod: Json) -> bool:
    """An eviction removes only its mirror on the server, and stops nothing."""
    return "kubernetes.io/config.mirror" in pod["metadata"].get("annotations", ())
