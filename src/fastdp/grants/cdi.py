"""A CDI spec of a resource's GPUs.

The kubelet replays old Allocate replies, but the runtime reads the spec anew for each container.
So a reply that says only "card0" stays right when card0 gets another render node.
"""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from fastdp import files, limits
from fastdp.config import Cdi
from fastdp.logs import Complaint
from fastdp.model import Grant
from fastdp.sources.gpus import Gpu

log = logging.getLogger(__name__)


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
                files.write_atomically(self._path, json.dumps(self._spec(gpus), indent=2) + "\n")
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

    def _spec(self, gpus: Sequence[Gpu]) -> dict[str, Any]:
        edits = {gpu.name: self._edits(gpu) for gpu in gpus}
        # A runtime ignores a file whose version it does not know, so claim the lowest that fits.
        version = "0.7.0" if any("additionalGids" in each for each in edits.values()) else "0.5.0"
        for gpu in gpus:
            if gpu.env:
                edits[f"{gpu.name}.env"] = {"env": [f"{k}={v}" for k, v in gpu.env.items()]}
        devices = [{"name": name, "containerEdits": each} for name, each in edits.items()]
        return {"cdiVersion": version, "kind": self._kind, "devices": devices}

    def _edits(self, gpu: Gpu) -> dict[str, Any]:
        edits: dict[str, Any] = {
            "deviceNodes": [{"path": n.host_path, "permissions": n.permissions} for n in gpu.nodes]
        }
        if gpu.mounts:
            edits["mounts"] = [
                {
                    "hostPath": m.host_path,
                    "containerPath": m.container_path,
                    "options": ["bind", "ro"],
                }
                for m in gpu.mounts
            ]
        if self._config.render_group and (group := gpu.card.nodes[-1].group):
            edits["additionalGids"] = [group]
        return edits
