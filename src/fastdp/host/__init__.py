"""Linux: scanning sysfs, watching and writing files, and where the node's files are."""

import contextlib
import os
from functools import cache
from typing import NamedTuple


class Host(NamedTuple):
    """The values of --prefix, --dev-root, --cgroup-root and --host-root, which move its files."""

    prefix: str = ""
    dev_root: str = ""
    cgroup_root: str = ""
    root: str = ""

    @property
    def sys(self) -> str:
        return f"{self.prefix}/sys"

    @property
    def dev(self) -> str:
        return self.dev_root or f"{self.prefix}/dev"

    @property
    def cgroups(self) -> str:
        return self.cgroup_root or f"{self.sys}/fs/cgroup"

    def local_path(self, path: str) -> str:
        """Where this process finds a path of the node."""
        return self.dev + path[4:] if f"{path}/".startswith("/dev/") else self.reported_path(path)

    def reported_path(self, path: str) -> str:
        """How replies to the kubelet spell a path of the node."""
        return self.prefix + path if f"{path}/".startswith(("/dev/", "/sys/")) else path

    def node_path(self, reported: str) -> str:
        """The reverse of `reported_path`."""
        return (
            reported.removeprefix(self.prefix)
            if reported.startswith(f"{self.prefix}/")
            else reported
        )

    def resolve(self, path: str) -> str:
        """Where this process finds what a path of the node leads to, through any symlinks."""
        local = self.local_path(path)
        # An absolute link into /dev means the node's /dev, and not this pod's.
        if os.path.islink(local) and (target := os.readlink(local)).startswith("/dev/"):
            local = local if target.startswith(self.dev) else self.local_path(target)
        return os.path.realpath(local)

    def real_path(self, path: str) -> str:
        """What a path of the node leads to, as the node spells it."""
        resolved, dev = self.resolve(path), os.path.realpath(self.dev)
        return f"/dev{resolved[len(dev) :]}" if f"{resolved}/".startswith(f"{dev}/") else resolved


def is_the_nodes(folder: str) -> bool:
    """In a pod, only a folder that is mounted into it belongs to the node."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return True
    return os.path.isdir(folder) and os.stat(folder).st_dev != os.stat("/").st_dev


@cache
def boot_id(host: Host) -> str:
    for root in (host.prefix, ""):
        with contextlib.suppress(OSError), open(f"{root}/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    return ""
