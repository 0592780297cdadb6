"""The API server's side of an eviction: which pod it is, its Events, and the eviction itself."""

from collections.abc import Set
from http import HTTPStatus

from fastdp.allocations.shares import Tenant
from fastdp.cluster.api import Api, ApiError, Json
from fastdp.cluster.events import Event, manifest, namespace_path, pod_path
from fastdp.model import Error, Pod


class Spared(Error):
    """This pod may not be evicted just now. That is no reason to spare the next one."""


class Pods:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node

    def identify(self, tenant: Tenant, container_ids: Set[str]) -> str:
        """The UID of the pod that runs these containers. Its name may be another pod's by now."""
        pod = self._get(tenant)
        lists = (f"{kind}Statuses" for kind in ("container", "initContainer", "ephemeralContainer"))
        statuses = (status for name in lists for status in pod.get("status", {}).get(name, ()))
        running = {status.get("containerID", "").rpartition("/")[2] for status in statuses}
        is_here = pod.get("spec", {}).get("nodeName") == self._node
        if not (is_here and container_ids and container_ids <= running):
            raise Spared("the API server shows no such pod with the containers that were measured")
        if "kubernetes.io/config.mirror" in pod["metadata"].get("annotations", ()):
            raise Spared("it is a static pod, which an eviction does not stop")
        return str(pod["metadata"]["uid"])

    def is_leaving(self, tenant: Tenant) -> bool:
        pod = self._get(tenant)
        return not pod or "deletionTimestamp" in pod["metadata"]

    def record(self, tenant: Tenant, uid: str, reason: str, message: str) -> None:
        """Adds a warning Event to the pod."""
        pod = {"kind": "Pod", "namespace": tenant.namespace, "name": tenant.pod, "uid": uid}
        event = manifest(pod, Event("Warning", reason, message), self._node)
        self._post(f"{namespace_path(tenant.namespace)}/events", event)

    def evict(self, tenant: Tenant, uid: str) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": tenant.namespace, "name": tenant.pod},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        self._post(f"{_path(tenant)}/eviction", eviction)

    def _post(self, path: str, body: Json) -> None:
        try:
            self._api.send("POST", path, body)
        except ApiError as error:
            # A busy server also answers 429, and a pod with two budgets gets a 500.
            if "disruptionbudget" in str(error).lower().replace(" ", ""):
                raise Spared("its disruption budget allows no eviction") from None
            if error.is_refusal:
                raise Spared(str(error)) from None
            raise

    def _get(self, tenant: Tenant) -> Json:
        """Empty if there is no such pod."""
        try:
            return self._api.get(_path(tenant))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return {}


def _path(tenant: Tenant) -> str:
    return pod_path(Pod(tenant.namespace, tenant.pod))
