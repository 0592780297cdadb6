"""What the daemon is to do, frozen. Flags become one of these."""

from dataclasses import dataclass

DEVICE_PLUGIN_PATH = "/var/lib/kubelet/device-plugins"
KUBELET_DIR = "/var/lib/kubelet"
POLICIES = ("none", "balanced", "packed")
REGISTRATIONS = ("kubelet", "watcher")
INTEL = 0x8086


@dataclass(frozen=True)
class Host:
    """Where the node's files are."""

    sys: str = "/sys"
    dev: str = "/dev"  # as this process sees it
    host_dev: str = "/dev"  # as the container runtime sees it


@dataclass(frozen=True)
class KubeletConfig:
    registration: str = "kubelet"
    device_plugin_path: str = DEVICE_PLUGIN_PATH
    root: str = KUBELET_DIR


@dataclass(frozen=True)
class Selector:
    """Which cards a resource takes."""

    driver: str | None = None
    vendor: int | None = None


@dataclass(frozen=True)
class DummyFile:
    path: str


@dataclass(frozen=True)
class Resource:
    name: str
    source: Selector | DummyFile
    shares: int = 1
    shares_origin: str = "--shared-dev-num"  # for errors
    policy: str = "none"
    on_demand: bool = False  # registered only once it has a device


@dataclass(frozen=True)
class Config:
    resources: tuple[Resource, ...]
    host: Host = Host()
    kubelet: KubeletConfig = KubeletConfig()
    verbosity: int = 0
