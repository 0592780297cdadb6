"""Pods for the tests of eviction, on an API server that has Events and the eviction API."""

import hashlib

from fakes import ApiServer

PODS = "/api/v1/namespaces/team/pods"


def container_id(pod):
    """The one that `Proc.spawn` gives it."""
    return hashlib.sha256(pod.encode()).hexdigest()


class EvictingServer(ApiServer):
    """An evicted pod stays, with a deletionTimestamp, until the test removes it."""

    def __init__(self, directory):
        super().__init__(directory)
        self.events, self.evicted, self.protected = [], [], set()
        self.loses_replies = False  # It then evicts, and answers as if it had timed out.

    def add_pod(self, name, uid=None, container=None, **metadata):
        status = {"name": "main", "containerID": f"containerd://{container or container_id(name)}"}
        self.objects[f"{PODS}/{name}"] = {
            "metadata": {
                "namespace": "team",
                "name": name,
                "uid": uid or f"{name}-uid",
                **metadata,
            },
            "spec": {"nodeName": "n1"},
            "status": {"containerStatuses": [status]},
        }

    def reasons(self, pod):
        return [each["reason"] for each in self.events if each["involvedObject"]["name"] == pod]

    def _put_lease(self, path, body):
        version = self.objects.get(path, {}).get("metadata", {}).get("resourceVersion")
        if (sent := body["metadata"].get("resourceVersion")) != version:
            return (409, {"message": "modified"}) if sent else (422, {"message": "no version"})
        body["metadata"]["resourceVersion"] = str(int(version or 0) + 1)
        self.objects[path] = body
        return 200, body

    def answer(self, method, path, query, body):
        if path.endswith("/events"):
            self.events.append(body)
            return 201, body
        if "/leases/" in path and method == "PUT":
            return self._put_lease(path, body)
        if not path.endswith("/eviction"):
            return super().answer(method, path, query, body)
        if not (pod := self.objects.get(path.removesuffix("/eviction"))):
            return 404, {"message": "not found"}
        metadata = pod["metadata"]
        wanted = body.get("deleteOptions", {}).get("preconditions", {}).get("uid", metadata["uid"])
        if metadata["name"] in self.protected:
            return 429, {"message": "it would violate the pod's disruption budget."}
        if wanted != metadata["uid"]:
            return 409, {"message": "the UID in the precondition does not match"}
        if "dryRun" in query:
            return 201, {}
        metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        self.evicted.append(metadata["uid"])
        return (504, {"message": "timeout"}) if self.loses_replies else (201, {})
