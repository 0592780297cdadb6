"""The `extra` check: a container cannot start without the nodes that its resource adds."""

import os
import time
from collections.abc import Iterable

from fastdp.host import Host
from fastdp.model import Fault, Faults


class ExtraNodes:
    def __init__(self, reported_paths: Iterable[str], host: Host) -> None:
        self._host = host
        paths = {reported: host.node_path(reported) for reported in sorted(reported_paths)}
        self._nodes = {reported: p for reported, p in paths.items() if p.startswith("/dev/")}
        self._faults: Faults = {}

    def paths(self) -> list[str]:
        """What to watch."""
        return sorted({os.path.dirname(self._host.local_path(p)) for p in self._nodes.values()})

    def read(self) -> Faults:
        """A fault for each missing node, by the path that replies give it."""
        self._faults = {
            reported: self._faults.get(
                reported, (Fault("extra", f"{path} is missing", time.time(), loses_work=False),)
            )
            for reported, path in self._nodes.items()
            if not os.path.exists(self._host.resolve(path)) and self._can_see(path)
        }
        return self._faults

    def _can_see(self, path: str) -> bool:
        """A pod's own /dev is a tmpfs, which has only the parts of the node's that were mounted."""
        if self._host.dev != "/dev":
            return True
        import psutil

        mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
        while path not in mounts and path != "/":
            path = os.path.dirname(path)
        return mounts.get(path) == "devtmpfs"
