"""Where NVIDIA's driver is on the node, and where this process finds that."""

import contextlib
import os
import re
from typing import NamedTuple

from fastdp.host import Host, is_the_nodes
from fastdp.host.files import peek
from fastdp.kinds.nvidia.options import Options
from fastdp.nvml.records import LIBRARY
from fastdp.settings import Config

TRIPLET = f"{os.uname().machine}-linux-gnu"
LIBRARY_FOLDERS = (
    *("/usr/lib64", f"/usr/lib/{TRIPLET}", f"/usr/lib/{TRIPLET}/nvidia/current"),
    *("/lib64", f"/lib/{TRIPLET}", "/usr/lib"),
)
PROGRAM_FOLDERS = ("/usr/bin", "/bin", "/usr/lib/nvidia/current", "/usr/sbin")
# The node itself, the GPU Operator's driver container, and GKE's installer.
_USUAL_ROOTS = ("/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia")
_PLUGINS_MOUNT = "/driver-root"  # NVIDIA's chart mounts the driver's root here.
_DRIVER = "bus/pci/drivers/nvidia"
_MAX_LINKS = 40  # The kernel has the same limit.

Bindings = dict[str, tuple[int, ...]]


class Root(NamedTuple):
    """A tree of the node's files. Both prefixes are empty for /."""

    on_node: str
    local: str

    @property
    def is_visible(self) -> bool:
        """False for our own container's files, although NVIDIA's runtime may have added to them."""
        return is_the_nodes(self.local or "/")

    def resolve(self, path: str) -> str | None:
        """What the path leads to if this is its root, as it is for the links in it."""
        here, ahead, links = "", path.split("/"), 0
        while ahead and links < _MAX_LINKS:
            name = ahead.pop(0)
            step = os.path.normpath(f"{here}/{name}").rstrip("/")
            if name and os.path.islink(self.local + step):
                target = os.readlink(self.local + step)
                here = "" if target.startswith("/") else here
                ahead, links = target.split("/") + ahead, links + 1
            else:
                here = step
        return here if not ahead and os.path.exists(self.local + here) else None

    def library(self) -> str | None:
        return next(filter(None, (self.resolve(f"{f}/{LIBRARY}") for f in LIBRARY_FOLDERS)), None)


def driver_root(host: Host, options: Options) -> Root:
    """Unless a setting names it, the first of the usual places that has NVML."""
    named, mounted = options.nvidia_driver_root, options.container_driver_root
    if mounted := next(filter(os.path.isdir, (mounted, _PLUGINS_MOUNT)), ""):
        return Root(named.rstrip("/"), mounted.rstrip("/"))
    roots = [Root(path.rstrip("/"), host.root + path.rstrip("/")) for path in _candidates(options)]
    return next((root for root in roots if root.library()), roots[0])


def _candidates(options: Options) -> tuple[str, ...]:
    """NVIDIA's sample configs spell out its default, /, whatever the node is like."""
    named = options.nvidia_driver_root
    return _USUAL_ROOTS if named in ("", "/") else (named,)


def searched(options: Options) -> str:
    return " or ".join(_candidates(options))


def node_root(host: Host, driver: Root) -> Root:
    return Root("", host.root) if host.root or driver.on_node else driver


def dev_folder(host: Host, options: Options, driver: Root) -> tuple[str, str]:
    """Where we find the driver's nodes, and how replies spell that.

    A driver in a container makes them under its own root.
    """
    named = options.nvidia_dev_root.rstrip("/")
    root = driver if not options.nvidia_dev_root or named == driver.on_node else None
    on_node, local = root or (named, host.root + named)
    if on_node and os.path.isdir(f"{local}/dev"):
        return f"{local}/dev", f"{on_node}/dev"
    # Without --dev-root, our own /dev may be a copy from when the container was made.
    is_mounted = not (host.dev_root or host.prefix) and (node := node_root(host, driver).local)
    return f"{node}/dev" if is_mounted else host.dev, host.reported_path("/dev")


def bindings(host: Host) -> Bindings:
    """For each address that the driver is bound to, a value that changes with each binding.

    The driver's nodes outlive a rebind, but its link to the device in sysfs is made again.
    """
    try:
        with os.scandir(f"{host.sys}/{_DRIVER}") as entries:
            return {each.name: (each.inode(),) for each in entries if ":" in each.name}
    except FileNotFoundError:
        return {}


def capability_minors(host: Host, gpu_node: str) -> dict[str, int]:
    """The minors that grant a GPU's instances, from lines like `gpu0/gi1/ci0/access 13`."""
    line = rf"^gpu{gpu_node.removeprefix('nvidia')}/(\S+)/access (\d+)$"
    path = node_file(host, "/proc/driver/nvidia-caps/mig-minors")
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return {name: int(minor) for name, minor in re.findall(line, file.read(), re.MULTILINE)}
    return {}


def is_tegra(host: Host) -> bool:
    is_in_sysfs = peek(f"{host.sys}/devices/soc0/family", 16).lower().startswith(b"tegra")
    return is_in_sysfs or os.path.exists(node_file(host, "/etc/nv_tegra_release"))


def node_file(host: Host, path: str) -> str:
    return (host.prefix or host.root) + path


def can_skip_nvml(config: Config, options: Options) -> bool:
    """Whether NVML can stay unloaded, as on the nodes of a mixed fleet with no NVIDIA GPU."""
    if not config.auto or options.fail_on_init_error:
        return False
    host, is_forced = config.host, options.device_discovery_strategy == "tegra"
    return not (is_forced or bindings(host) or is_tegra(host) or os.path.exists(f"{host.dev}/dxg"))
