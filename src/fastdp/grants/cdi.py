"""A CDI spec of a resource's GPUs.

The kubelet replays old Allocate replies, but the runtime reads the spec anew for each container.
So a reply that says only "card0" stays right when card0 gets another render node.
"""

import json
import logging
import os
from collections.abc import Mapping, Sequence

from fastdp import files, limits
from fastdp.config import Cdi
from fastdp.logs import Complaint
from fastdp.model import Device, Grant
from fastdp.sources.gpus import Gpu

log = logging.getLogger(__name__)

Edits = dict[str, object]


class CdiSpec:
    """The file stays when we exit: containers that restart meanwhile need it."""

    def __init__(self, resource: str, config: Cdi) -> None:
        name = f"gpu-{limits.slug(resource)}"
        self._kind, self._config = f"fastdp/{name}", config
        self._path = os.path.join(config.directory, f"fastdp-{name}.json")
        self._complaint = Complaint(log)

    def sync(self, gpus: Sequence[Gpu]) -> bool:
        """Returns whether the file is now true."""
        try:
            if gpus:
                files.write_atomically(self._path, self._spec(gpus))
            elif os.path.exists(self._path):  # a spec with no devices is invalid
                os.unlink(self._path)
        except OSError as error:
            self._complaint.make(
                f"cannot write {self._path} ({error.strerror}): giving plain device nodes instead"
            )
            return False
        self._complaint.withdraw()
        return True

    def grant(self, gpus: Sequence[Gpu], plain: Grant) -> Grant:
        names = [gpu.name for gpu in gpus]
        # The runtime does not join values, so only a lone GPU's variables can come from the spec.
        if len(gpus) == 1 and gpus[0].env:
            names.append(f"{gpus[0].name}.env")
        return Grant((), (), plain.env, tuple(f"{self._kind}={name}" for name in names))

    def _spec(self, gpus: Sequence[Gpu]) -> str:
        devices = {}
        for gpu in gpus:
            nodes = Grant(tuple(gpu.nodes), tuple(gpu.mounts), {})
            devices[gpu.name] = edits(nodes, render_groups(gpu, self._config))
            if gpu.env:
                devices[f"{gpu.name}.env"] = edits(Grant((), (), gpu.env), [])
        return spec(self._kind, devices)


def spec(kind: str, devices: Mapping[str, Edits]) -> str:
    # A runtime ignores a file whose version it does not know, so claim the lowest that fits.
    version = "0.7.0" if any("additionalGids" in each for each in devices.values()) else "0.5.0"
    listed = [{"name": name, "containerEdits": each} for name, each in devices.items()]
    return json.dumps({"cdiVersion": version, "kind": kind, "devices": listed}) + "\n"


def edits(grant: Grant, groups: Sequence[int]) -> Edits:
    parts = {
        "deviceNodes": [
            {"path": n.container_path, "hostPath": n.host_path, "permissions": n.permissions}
            for n in grant.nodes
        ],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": ["bind", "ro" if mount.read_only else "rw"],
            }
            for mount in grant.mounts
        ],
        "env": [f"{key}={value}" for key, value in grant.env.items()],
        "additionalGids": list(groups),
    }
    return {key: value for key, value in parts.items() if value}


def render_groups(device: Device, config: Cdi) -> list[int]:
    group = config.render_group and isinstance(device, Gpu) and device.card.nodes[-1].group
    return [group] if group else []
