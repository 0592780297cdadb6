"""The frozen records that every layer shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike, fspath
from typing import NamedTuple

StrPath = str | PathLike[str]


class Error(Exception):
    """Bad input or a refusal. Its message is one line, meant for the operator."""


@dataclass(frozen=True, init=False)
class Node:
    """A device node for the container, at the host's path unless `container_path` is given."""

    host_path: str
    container_path: str
    permissions: str

    def __init__(
        self, host_path: StrPath, container_path: StrPath = "", *, permissions: str = "rw"
    ) -> None:
        vars(self).update(_paths(host_path, container_path), permissions=permissions)


@dataclass(frozen=True, init=False)
class Mount:
    """A bind mount for the container, at the host's path unless `container_path` is given."""

    host_path: str
    container_path: str
    read_only: bool

    def __init__(
        self, host_path: StrPath, container_path: StrPath = "", *, read_only: bool = True
    ) -> None:
        vars(self).update(_paths(host_path, container_path), read_only=read_only)


def _paths(host: StrPath, container: StrPath) -> dict[str, str]:
    return {"host_path": fspath(host), "container_path": fspath(container or host)}


@dataclass(frozen=True)
class Device:
    """One piece of hardware, and what a container that is given it receives.

    name: Its name, which is unique in the resource.
    ids: What the kubelet hands out, by default just the name. Several let that many containers
        share the device. Each has at most 63 characters, and should stay the same across reboots.
    nodes, mounts: Each Node and Mount for the container.
    env: Its environment variables. When a container gets several devices, their distinct values
        are joined with commas.
    numa_node: A hint for the Topology Manager.
    fault: Why the device is unhealthy, if it is.
    attributes: Up to 27 values that the selectors of a DRA claim can test, as in
        `device.attributes["example.com"].slot < 4`. Each is a string of up to 64 bytes, an integer
        or a boolean. A key is a C identifier of up to 32 characters, optionally after a `domain/`.
        fastdp adds `name`, `type` ("custom") and `numaNode`, which you may override, and
        `resource` and `health`, which you may not.
    annotations: For the container runtime, and joined like `env`. DRA has no way to pass them.
    cdi_devices: Names like vendor.com/class=name, from CDI specs that you install.
    """

    name: str
    _: KW_ONLY
    ids: Sequence[str] = ()
    nodes: Sequence[Node] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    numa_node: int | None = None
    fault: str | None = None
    attributes: Mapping[str, str | int | bool] = field(default_factory=dict, hash=False)
    annotations: Mapping[str, str] = field(default_factory=dict, hash=False)
    cdi_devices: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("ids", "cdi_devices"):
            if isinstance(text := getattr(self, name), str):
                raise TypeError(f"{name} must be a list of strings, not {text!r}")
        numa_node = -1 if self.numa_node is None else int(self.numa_node)
        vars(self).update(
            ids=tuple(self.ids) or (self.name,),
            nodes=tuple(self.nodes),
            mounts=tuple(self.mounts),
            env={key: str(value) for key, value in self.env.items()},
            numa_node=numa_node if numa_node >= 0 else None,  # sysfs says -1 for unknown.
            attributes=dict(self.attributes),
            annotations={key: str(value) for key, value in self.annotations.items()},
            cdi_devices=tuple(self.cdi_devices),
        )
        texts = self.name, *self.ids, *self.attributes, *self.annotations, *self.cdi_devices
        for expected, items in (
            ((str,), texts),
            ((Node,), self.nodes),
            ((Mount,), self.mounts),
            ((str, int, bool), self.attributes.values()),
        ):
            for item in items:
                if not isinstance(item, expected):
                    names = " or ".join(each.__name__ for each in expected)
                    raise TypeError(f"device {self.name!r}: {item!r} is not a {names}")

    def __str__(self) -> str:
        return self.name


PolicyFunction = Callable[[list[str], list[str], int], Iterable[str]]
"""Takes the available IDs, those that must be included, and a count. Returns preferred IDs."""


def share_ids(name: str, shares: int) -> tuple[str, ...]:
    return tuple(f"{name}-{index}" for index in range(shares))


class Fault(NamedTuple):
    """One reason for a device to be unhealthy."""

    check: str
    reason: str
    since: float  # Unix time
    is_passing: bool = False  # It ends by itself, unless more bad news comes.
    cure: str | None = None  # One of CURES, where that is known.
    loses_work: bool = True  # False if the pods that are running can go on.
    drains: bool = False  # It is a cordon whose author wants the pods evicted.
    is_tentative: bool = False  # One poll has found it, and the next has yet to.


CURES = ("rebind", "reset", "bus-reset", "reboot", "service")
"""Each does more than the one before. `reset` is NVIDIA's own, and `service` needs a person."""


Faults = Mapping[str, tuple[Fault, ...]]
"""Has entries only for what is unhealthy."""

NO_FAULTS: Faults = {}

PRESENCE = "presence"
"""The check that fails when a device has vanished."""


def is_lost(faults: Iterable[Fault]) -> bool:
    return any(fault.check == PRESENCE for fault in faults)


def explain(faults: Iterable[Fault]) -> str:
    return "; ".join(fault.reason for fault in faults)


class Pod(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else f"the pod {self.name}"


class Refusal(NamedTuple):
    """Why the config on disk is not the one in use."""

    reason: str
    since: float  # Unix time


class Unserved(NamedTuple):
    """A GPU that is on the bus, yet is offered to no pod."""

    address: str
    driver: str | None
    cause: str  # unselected, excluded, no_driver or unusable.
    reason: str

    def __str__(self) -> str:
        return f"the GPU at {self.address} is not served: {self.reason}"


class Container(NamedTuple):
    namespace: str
    pod: str
    container: str


class Use(NamedTuple):
    """How hard a container works a GPU."""

    container: Container
    address: str
    engines: dict[str, float]  # The part of the time that each was busy, from 0 to 1.
    memory: dict[str, int]  # Bytes, by region.
    device: str | None = None  # The name of the piece that it uses, if the GPU is divided.
    shared_vram: tuple[int, ...] = ()  # For each open file, the bytes that another may count too.
    doubt: str | None = None  # Why these figures are not sure enough to evict a pod on.


class Sample(NamedTuple):
    """Every container's use of every GPU, at one moment."""

    time: float  # By the monotonic clock.
    uses: Sequence[Use]
    container_ids: Mapping[Container, Set[str]]  # The runtime's, for those with a live process.


class ContainerEdits(NamedTuple):
    """What one container receives."""

    nodes: Sequence[Node] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    cdi_devices: Sequence[str] = ()


def combine(parts: Sequence[Device | ContainerEdits]) -> ContainerEdits:
    """Everything that the parts bring, each thing once."""
    return ContainerEdits(
        tuple({node.container_path: node for each in parts for node in each.nodes}.values()),
        tuple({mount.container_path: mount for each in parts for mount in each.mounts}.values()),
        _join([each.env for each in parts]),
        _join([each.annotations for each in parts]),
        tuple({name: None for each in parts for name in each.cdi_devices}),
    )


def _join(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The distinct values of each key, separated by commas."""
    values: dict[str, dict[str, None]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            values.setdefault(key, {})[value] = None
    return {key: ",".join(distinct) for key, distinct in values.items()}
