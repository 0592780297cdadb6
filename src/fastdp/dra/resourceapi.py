"""resource.k8s.io, in whichever version the server has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import quote

from fastdp.cluster.api import Api, ApiError, Json
from fastdp.model import Error

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")


class ResourceApi:
    def __init__(self, api: Api | None) -> None:
        self._api = api
        self.known_version: str | None = None

    @property
    def api(self) -> Api:
        if not self._api:
            raise ApiError("this driver no longer prepares claims", HTTPStatus.FORBIDDEN)
        return self._api

    @contextmanager
    def version(self) -> Iterator[str]:
        """Looks again after a "not found", since an upgrade of the server can retire a version."""
        version = self.known_version = self.known_version or self._discover()
        try:
            yield version
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self.known_version = None
            raise

    def get_claim(self, namespace: str, name: str, timeout: float = 10) -> Json:
        path = f"namespaces/{quote(namespace, safe='')}/resourceclaims/{quote(name, safe='')}"
        with self.version() as version:
            return self.api.get_within(f"/apis/{GROUP}/{version}/{path}", timeout)

    def get_pod(self, namespace: str, name: str, timeout: float) -> Json:
        path = f"namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"
        return self.api.get_within(f"/api/v1/{path}", timeout)

    def _discover(self) -> str:
        try:
            served = [
                each["version"] for each in self.api.get(f"/apis/{GROUP}").get("versions", ())
            ]
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            served = []
        for version in VERSIONS:
            if version in served:
                return version
        raise Error(
            f"the API server has no {GROUP} {', '.join(VERSIONS)}: --dra needs Kubernetes 1.34, "
            "or 1.32 with DynamicResourceAllocation and that API enabled"
        )


def kubelet_minor(node: Json) -> int:
    """34 for a Node with the kubelet v1.34.3, and 0 if the Node does not say."""
    release = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "")
    return int(found[1]) if (found := re.match(r"v1\.(\d+)", release)) else 0
