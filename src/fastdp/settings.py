"""What the daemon is to do. The flags and the config file become these frozen records.

Most are named tuples, since each dataclass adds a millisecond to the start.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastdp.host import Host
from fastdp.model import Device, Error, Mount, Node, PolicyFunction
from fastdp.parsing.names import is_domain
from fastdp.parsing.values import AMD, INTEL, NVIDIA

DEVICE_PLUGIN_PATH = "/var/lib/kubelet/device-plugins"
KUBELET_DIR = "/var/lib/kubelet"
DOMAIN = "squat.ai"
TEMP_LIMIT = 100
MAX_RESOURCES = 256  # Each takes four threads and five descriptors.
POLICIES = ("none", "balanced", "packed", "distributed")
APIS = ("dra", "device-plugin")
REGISTRATIONS = ("kubelet", "watcher")
MEANS = ("limit", "evict", "compute", "mps")
HEAL_MEANS = ("evict", "repair")
BYPATH_MODES = ("single", "all", "links", "none")
CHECKS = ("wedge", "reset", "aer", "bus", "survivability", "ras", "temperature", "extra", "cordon")
NVIDIA_CHECKS = ("xid", "recovery", "ecc", "remap", "fabric", "nvml", "mps")

# The names of the vendors' own DRA drivers. AMD's NPUs have the vendor ID of its CPUs.
_DRIVERS: Mapping[int | None, str] = {
    INTEL: "gpu.intel.com",
    AMD: "gpu.amd.com",
    0x1022: "gpu.amd.com",
    NVIDIA: "gpu.nvidia.com",
}
_DRIVER_OF_DOMAIN = {"amd.com": _DRIVERS[AMD], "nvidia.com": _DRIVERS[NVIDIA]}


class KubeletConfig(NamedTuple):
    registration: str
    device_plugin_path: str
    root: str

    @property
    def registry(self) -> str:
        return f"{self.root}/plugins_registry"


class Extra(NamedTuple):
    """Added to every container that gets one of a resource's devices."""

    nodes: tuple[Node, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Resource:
    """One name that pods can ask for."""

    name: str
    source: Any
    """Which devices it asks for. Its kind makes this record, and no other code reads it."""
    shares: int = 1
    policy: str | PolicyFunction = ""  # Empty leaves the choice to its kind.
    memory: int | None = None  # Bytes of VRAM, in place of what the kernel says.
    extra: Extra = field(default_factory=Extra)
    on_demand: bool = False  # It is registered only once it has a device.
    expected: bool = False  # It is on demand, yet was asked for by name.
    expects: tuple[str, int] | None = None  # Its name in the config, and the GPUs to find.
    avoids_dra: bool = False  # It stays with the device plugin API under --dra.
    pre_start: Callable[[list[Device]], object] | None = None
    kind: str = field(default="", compare=False)  # The name of the kind that made `source`.
    shares_origin: str = field(default="--shared-dev-num", compare=False)  # What set `shares`.
    warnings: tuple[str, ...] = ()  # What its settings say in vain.

    def __hash__(self) -> int:
        return hash(self.name)  # A library user's functions and lists may not be hashable.


class Defaults(NamedTuple):
    """What the flags set for each resource that does not set it itself."""

    shares: int
    policy: str
    domain: str | None  # None if no flag says.
    allow_ids: frozenset[int] | None
    deny_ids: frozenset[int]

    def objection(self, device_id: int) -> str | None:
        """Why the flags keep a PCI device ID from every resource."""
        if self.allow_ids and device_id not in self.allow_ids:
            return "not in --allow-ids"
        return "in --deny-ids" if device_id in self.deny_ids else None


class Cdi(NamedTuple):
    directory: str
    render_group: bool


class HealthConfig(NamedTuple):
    disabled: frozenset[str]  # Names of checks.
    period: float  # Seconds, like `hold_down`.
    hold_down: float
    gpu_temp_limit: int  # Degrees Celsius.
    memory_temp_limit: int


class ObserveConfig(NamedTuple):
    probe_port: int  # 0 turns it off.
    query_port: int
    query_addr: str
    listen: tuple[str, int] | None  # The address and port for /health and /metrics.
    usage: bool
    sample_period: float
    telemetry: bool
    telemetry_period: float
    idle_after: float


class ClusterConfig(NamedTuple):
    kubeconfig: str | None
    node: str
    labels: tuple[tuple[str, str], ...] | None  # None turns labelling off.
    delete_rejected: bool
    events: bool
    cordons: bool
    report: bool
    pod: str  # NAMESPACE/NAME of our own pod, for the report. It may be empty.

    @property
    def is_used(self) -> bool:
        return self.labels is not None or self.delete_rejected or self.events or self.cordons

    def check_node(self) -> None:
        if not is_domain(self.node):
            raise Error(f"--hostname-override or NODE_NAME must name this node, not {self.node!r}")


class DraConfig(NamedTuple):
    driver: str | None  # None goes by each resource's domain.
    share: bool
    evict: bool


class NvidiaConfig(NamedTuple):
    flags: Mapping[str, str]  # Those that were given, unparsed: the kind merges them with others.
    file: str | None


class EnforceConfig(NamedTuple):
    means: frozenset[str]  # Out of MEANS.
    grace: float  # Seconds.


class HealConfig(NamedTuple):
    means: frozenset[str]  # Out of HEAL_MEANS.
    dry_run: bool
    node_limit: int  # GPUs in one window, like `fleet_limit`.
    fleet_limit: int
    window: float  # Seconds, like `retry`.
    retry: float
    lease: str  # NAMESPACE/NAME. Empty turns the fleet's brake off.
    hold_down: float = 0  # A repaired GPU may have to sit this out.

    @property
    def uses_api(self) -> bool:
        return "evict" in self.means or bool(self.means and self.lease)


class Config(NamedTuple):
    resources: tuple[Resource, ...]  # Those from the flags and from a library user.
    file: str | None
    defaults: Defaults
    host: Host
    kubelet: KubeletConfig
    health: HealthConfig
    state_dir: str  # Empty for a library user who passes no flags.
    bypath: str
    specs: Cdi
    cdi: Cdi | None  # The same, if the device plugin API uses them too.
    dra: DraConfig | None  # See `for_resource`, since a resource can choose its API.
    observe: ObserveConfig
    cluster: ClusterConfig
    check_period: float
    resource_naming: str | None  # AMD's strategy, if the flag is given.
    nvidia: NvidiaConfig
    enforce: EnforceConfig
    heal: HealConfig
    auto: tuple[Resource, ...] = ()  # What --auto adds, unless another resource has the name.
    warnings: tuple[str, ...] = ()  # What the flags say in vain.

    def for_resource(self, resource: Resource) -> "Config":
        """With the settings of the resource's own API alone."""
        if self.dra and not resource.avoids_dra:
            return self._replace(cdi=None)
        return self._replace(dra=None)

    def dra_driver(self, resource: Resource, vendor: int | None = None) -> str | None:
        """None for the device plugin API. One vendor's name never has another vendor's GPU."""
        if not self.dra or resource.avoids_dra:
            return None
        domain = resource.name.partition("/")[0]
        if len(name := self.dra.driver or _DRIVER_OF_DOMAIN.get(domain, domain)) > 63:
            raise Error(f"{name} is too long for a DRA driver's name: pass --dra-driver")
        return _DRIVERS.get(vendor, name) if name in _DRIVERS.values() else name

    def plugin(self, resource: Resource, vendor: int | None = None) -> str:
        """The name under which the kubelet knows the resource's devices."""
        return self.dra_driver(resource, vendor) or resource.name

    def with_auto(self, named: Sequence[Resource]) -> tuple[Resource, ...]:
        """The resources of --auto come last, so they get only what the others leave."""
        names = {resource.name for resource in named}
        return (*named, *(each for each in self.auto if each.name not in names))

    @property
    def files(self) -> list[str]:
        return [path for path in (self.file, self.nvidia.file) if path]
