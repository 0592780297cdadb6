"""NVIDIA's driver on the lab's node, and pods that use it."""

import os
import re
import shutil
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import REPO
from nvidia_node import Nvidia

PACKAGES = REPO / "build/nvidia"
CURRENT = "usr/lib/x86_64-linux-gnu/nvidia/current"
IDLE = "trap exit TERM; sleep inf & wait"


class Debian(Nvidia):
    def __init__(self, tree, root):
        shutil.copytree(PACKAGES / "bookworm", root, symlinks=True, dirs_exist_ok=True)
        version = (root / CURRENT / "libcuda.so.1").resolve().name.removeprefix("libcuda.so.")
        super().__init__(tree, root, CURRENT, version)
        self.install("-DOPENS_NODES", version=version)
        links = {f"usr/lib/x86_64-linux-gnu/{n}.so.1": CURRENT for n in ("libcuda", "libnvidia-ml")}
        for path, folder in (links | {"usr/bin/nvidia-smi": "usr/lib/nvidia/current"}).items():
            name = os.path.basename(path)  # Debian goes through its alternatives.
            for link, target in (path, "etc/alternatives"), (f"etc/alternatives/{name}", folder):
                (root / link).parent.mkdir(parents=True, exist_ok=True)
                (root / link).unlink(missing_ok=True)
                (root / link).symlink_to(f"/{target}/{name}")

    def make_node(self, path):
        minor = {"nvidiactl": 255, "nvidia-uvm": 250}.get(path.name)
        minor = minor or int(re.search(r"\d+$", path.name)[0])
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(195, minor))


@pytest.fixture
def install_driver(cluster):
    """The lab's mounts, /dev, /etc and /run are private."""

    def mount(*arguments):
        subprocess.run(["mount", *arguments], check=True)
        undo.callback(subprocess.run, ["umount", "--lazy", arguments[-1]], check=True)

    def install(root):
        if root == "/":
            for name in "upper", "work":
                (scratch / name).mkdir()
            layers = f"lowerdir=/usr,upperdir={scratch}/upper,workdir={scratch}/work"
            mount("-t", "overlay", "-o", layers, "driver", "/usr")
            return Debian(cluster.tree, Path("/"))
        os.makedirs(root, exist_ok=True)
        mount("-t", "tmpfs", "driver", root)
        driver = Debian(cluster.tree, Path(root))
        driver.dev = driver.root / "dev"
        return driver

    with ExitStack() as undo:
        (scratch := cluster.tree.root / "driver").mkdir()
        (cluster.tree.root / "sys/bus/pci/drivers").mkdir(parents=True)
        (cluster.tree.root / "proc/driver").mkdir(parents=True)
        mount("--bind", cluster.tree.root / "proc/driver", "/proc/driver")
        (devices := cluster.tree.root / "proc/devices").touch()
        mount("--bind", devices, "/proc/devices")
        yield install
    for node in Path("/dev").glob("nvidia*"):
        shutil.rmtree(node) if node.is_dir() else node.unlink()


def request(name, selector, device_class="gpu.nvidia.com", driver="gpu.nvidia.com", **more):
    bound = f"cel.bind(c, device.capacity['{driver}'], {selector})"
    bound = f"cel.bind(a, device.attributes['{driver}'], {bound})"
    exactly = {"deviceClassName": device_class, "selectors": [{"cel": {"expression": bound}}]}
    return {"name": name, "exactly": exactly | more}


def create_pod(cluster, name, *, limits=None, requests=None):
    """It has no RuntimeClass, no rights, and nothing of NVIDIA's in its image."""
    container = {"name": "main", "image": "localhost/fastdp:dev", "command": ["sh", "-c", IDLE]}
    container["resources"] = {"limits": limits} if limits else {"claims": [{"name": "gpus"}]}
    container["securityContext"] = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
    # With no grace period, its claim would outlive it in the kubelet, and hold up the next test's.
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    if requests:
        claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
        claim |= {"metadata": {"name": name}, "spec": {"devices": {"requests": requests}}}
        cluster.kubectl("create", "-f-", manifest=claim)
        spec["resourceClaims"] = [{"name": "gpus", "resourceClaimName": name}]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    cluster.kubectl("create", "-f-", manifest=pod)


def run_pod(cluster, name, **wanted):
    create_pod(cluster, name, **wanted)
    cluster.until(lambda: cluster.pod(name)["phase"] == "Running")
