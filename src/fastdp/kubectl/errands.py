"""Runs `fastdp leftovers` on a node, in a pod that has the daemon's image, flags and mounts."""

import contextlib
import json
import os
import time

from fastdp.kubectl.client import Client, Json, path_of
from fastdp.model import Error

_REPORTING = 'exec fastdp "$@" >/dev/termination-log 2>&1'
_LABEL = "fastdp/uninstall"
_POLL = 0.5  # Seconds.
_HOPELESS = (
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
)


def template(daemon_set: Json, mps: Json | None) -> Json:
    """A pod's spec, with nothing that goes with the release."""
    spec = daemon_set["spec"]["template"]["spec"]
    own = next((each for each in spec["containers"] if each["name"] == "fastdp"), None)
    if not own:
        raise Error(f"the DaemonSet {daemon_set['metadata']['name']} has no container named fastdp")
    volumes, mounts = spec.get("volumes", []), own.get("volumeMounts", [])
    security = own.get("securityContext", {})
    if mps:  # Only such a pod can unmount the tmpfs of each control daemon.
        theirs = mps["spec"]["template"]["spec"]
        volumes = volumes + [each for each in theirs["volumes"] if each["name"] == "mps"]
        mounts = mounts + [m for m in theirs["containers"][0]["volumeMounts"] if m["name"] == "mps"]
        security = theirs["containers"][0]["securityContext"]
    on_host = {each["name"]: each for each in volumes if "hostPath" in each}
    container = {
        **{key: own[key] for key in ("name", "image", "imagePullPolicy", "args") if key in own},
        "env": [e for e in own.get("env", ()) if e.get("valueFrom", {}).keys() <= {"fieldRef"}],
        "volumeMounts": [each for each in mounts if each["name"] in on_host],
        "securityContext": security,
    }
    return {
        **{key: spec[key] for key in ("imagePullSecrets", "securityContext") if key in spec},
        "containers": [container],
        "volumes": list(on_host.values()),
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "tolerations": [{"operator": "Exists"}],
    }


class Errands:
    def __init__(self, client: Client, namespace: str, release: str, timeout: float) -> None:
        self._client, self._release, self._timeout = client, release, timeout
        self._pods = path_of("pods", namespace=namespace)

    def sweep(self) -> None:
        """Deletes the pods that an interrupted run has left."""
        ours = f"{_LABEL}={self._release}"
        self._client.delete(self._pods, labelSelector=ours, gracePeriodSeconds="0")

    def run(self, spec: Json, node: str, verb: str) -> Json:
        """Returns what the command printed. Raises Error."""
        name, deadline = f"fastdp-uninstall-{os.urandom(5).hex()}", time.monotonic() + self._timeout
        command = ["sh", "-c", _REPORTING, "sh", "leftovers", verb]
        containers = [{**spec["containers"][0], "command": command}]
        spec = {**spec, "containers": containers, "nodeName": node}
        # If we are killed, it must not start late, when fastdp may have been installed again.
        spec["activeDeadlineSeconds"] = int(min(self._timeout, 3600)) + 1
        path, metadata = f"{self._pods}/{name}", {"name": name, "labels": {_LABEL: self._release}}
        self._client.send("POST", self._pods, {"metadata": metadata, "spec": spec})
        try:
            while (result := _result(self._client.get(path).get("status", {}))) is None:
                if time.monotonic() > deadline:
                    raise Error(f"its pod has not ended within {self._timeout:g}s")
                time.sleep(_POLL)
        finally:
            with contextlib.suppress(Error):
                self._client.delete(path, gracePeriodSeconds="0")
        return result


def _result(status: Json) -> Json | None:
    state = status.get("containerStatuses", [{}])[0].get("state", {})
    if (waiting := state.get("waiting", {})).get("reason") in _HOPELESS:
        raise Error(waiting.get("message") or waiting["reason"])
    if not (ended := state.get("terminated")):
        if status.get("phase") == "Failed":
            raise Error(status.get("message", "its pod has failed"))
        return None
    last = ended.get("message", "").strip().rpartition("\n")[2]
    if "unexpected argument 'leftovers'" in last:
        raise Error("its fastdp is too old for this: upgrade it first")
    with contextlib.suppress(ValueError):
        if not ended["exitCode"]:
            return dict(json.loads(last))
    raise Error(last or f"its pod has ended with status {ended['exitCode']}")
