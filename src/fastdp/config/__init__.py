"""What the daemon is to do, frozen. The flags and the config file become one of these.

Most are named tuples, since each dataclass adds a millisecond to the start.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from fastdp.model import Mount, Node

DEVICE_PLUGIN_PATH = "/var/lib/kubelet/device-plugins"
KUBELET_DIR = "/var/lib/kubelet"
QUERY_PORT = 5678
POLICIES = ("none", "balanced", "packed")
REGISTRATIONS = ("kubelet", "watcher")
BYPATH_MODES = ("single", "all", "links", "none")
CHECKS = ("wedge", "reset", "aer", "bus", "survivability", "ras", "temperature", "cordon")
INTEL, AMD, NVIDIA = 0x8086, 0x1002, 0x10DE


class Host(NamedTuple):
    """Where the node's files are."""

    prefix: str = ""
    dev_root: str = ""

    @property
    def sys(self) -> str:
        return f"{self.prefix}/sys"

    @property
    def dev(self) -> str:
        return self.dev_root or f"{self.prefix}/dev"

    def seen(self, path: str) -> str:
        """Where this process finds a path of the host."""
        return self.dev + path[4:] if f"{path}/".startswith("/dev/") else self.said(path)

    def said(self, path: str) -> str:
        """What replies call a path of the host."""
        return self.prefix + path if f"{path}/".startswith(("/dev/", "/sys/")) else path


class KubeletConfig(NamedTuple):
    registration: str = "kubelet"
    device_plugin_path: str = DEVICE_PLUGIN_PATH
    root: str = KUBELET_DIR

    @property
    def registry(self) -> str:
        return f"{self.root}/plugins_registry"


class Selector(NamedTuple):
    """Cards that meet every criterion given."""

    driver: str | None = None
    vendor: int | None = None
    device_ids: frozenset[int] | None = None
    addresses: frozenset[str] | None = None
    exclude: frozenset[str | int] = frozenset()  # addresses and device IDs
    sriov: str | None = None
    allow_ids: frozenset[int] | None = None  # these two come from the flags
    deny_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Monitor:
    """One ID that gives every Intel card that is offered, or those on one driver."""

    driver: str | None = None


@dataclass(frozen=True)
class DummyFile:
    path: str


class PathSpec(NamedTuple):
    glob: str
    mount_path: str = ""
    is_mount: bool = False
    permissions: str = "mrw"
    read_only: bool = False
    limit: int = 1
    optional: bool = False


class UsbSpec(NamedTuple):
    vendor: int
    product: int
    serial: str | None = None


@dataclass(frozen=True)
class Group:
    count: int = 1
    paths: tuple[PathSpec, ...] = ()
    usb: tuple[UsbSpec, ...] = ()


@dataclass(frozen=True)
class Groups:
    """Device nodes by path or USB identity, as generic-device-plugin describes them."""

    groups: tuple[Group, ...]


class Extra(NamedTuple):
    """Added to every container that gets one of a resource's devices."""

    nodes: tuple[Node, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: tuple[tuple[str, str], ...] = ()


Source = Selector | Monitor | DummyFile | Groups


@dataclass(frozen=True)
class Resource:
    name: str
    source: Source
    shares: int = 1
    policy: str = "none"
    memory: int | None = None  # bytes of VRAM, where the kernel doesn't say
    extra: Extra | None = None
    on_demand: bool = False  # registered only once it has a device
    shares_origin: str = field(default="--shared-dev-num", compare=False)  # for errors


class Defaults(NamedTuple):
    """What the flags say of resources that say nothing themselves."""

    shares: int = 1
    policy: str = "none"
    domain: str = "squat.ai"
    allow_ids: frozenset[int] | None = None
    deny_ids: frozenset[int] = frozenset()


class Cdi(NamedTuple):
    directory: str
    render_group: bool


class HealthConfig(NamedTuple):
    checks: frozenset[str]
    period: float  # seconds
    hold_down: float
    gpu_temp_limit: int  # degrees Celsius
    memory_temp_limit: int


class ObserveConfig(NamedTuple):
    probe_port: int  # 0 is off
    query_port: int
    query_addr: str
    usage: bool
    sample_period: float


class ClusterConfig(NamedTuple):
    kubeconfig: str | None
    node: str
    labels: tuple[tuple[str, str], ...] | None  # None is off
    delete_rejected: bool


class DraConfig(NamedTuple):
    driver: str | None  # by default, each resource's domain
    share: bool
    evict: bool
    cdi: Cdi


class Config(NamedTuple):
    resources: tuple[Resource, ...]  # from the flags
    file: str | None
    defaults: Defaults
    host: Host
    kubelet: KubeletConfig
    health: HealthConfig
    state_dir: str
    bypath: str
    cdi: Cdi | None  # for the device plugin API
    dra: DraConfig | None
    observe: ObserveConfig
    cluster: ClusterConfig
    check_period: float
