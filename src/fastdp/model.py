"""The frozen records that every layer shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """One piece of hardware, and what a container that is given it receives."""

    name: str
    _: KW_ONLY
    ids: Sequence[str] = ()
    """What the kubelet hands out; several share the device. By default, just the name."""
    nodes: Sequence[Node] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """When a container gets several devices, their values are joined with commas."""
    numa_node: int | None = None
    fault: str | None = None
    """Why the device is unhealthy, if it is."""

    def __post_init__(self) -> None:
        if isinstance(self.ids, str):
            raise TypeError(f"ids must be a list of strings, not {self.ids!r}")
        numa_node = -1 if self.numa_node is None else int(self.numa_node)  # sysfs says -1
        vars(self).update(
            ids=tuple(self.ids) or (self.name,),
            nodes=tuple(self.nodes),
            mounts=tuple(self.mounts),
            env={key: str(value) for key, value in self.env.items()},
            numa_node=numa_node if numa_node >= 0 else None,
        )
        for kind, items in (str, (self.name, *self.ids)), (Node, self.nodes), (Mount, self.mounts):
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"device {self.name!r}: {item!r} is not a {kind.__name__}")

    @property
    def _place(self) -> tuple[object, ...]:
        """Where it sits, from the NUMA node down."""
        return (self.numa_node,)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class PathDevice(Device):
    """A set of nodes that globs or USB IDs matched."""

    paths: tuple[str, ...]
    """Where this process sees each of its paths, and what they lead to."""
    claims: frozenset[str]
    """Its resolved nodes, less those that are there to be shared."""
    cards: frozenset[str] = frozenset()
    """The address of each card that those are part of."""


def share_ids(name: str, shares: int) -> tuple[str, ...]:
    return tuple(f"{name}-{index}" for index in range(shares))


class Fault(NamedTuple):
    """One reason for a device to be unhealthy."""

    check: str
    reason: str
    since: float  # Unix time


Faults = Mapping[str, tuple[Fault, ...]]
"""Holds unhealthy devices only."""


def explain(faults: Iterable[Fault]) -> str:
    return "; ".join(fault.reason for fault in faults)


class Container(NamedTuple):
    namespace: str
    pod: str
    container: str


class Share(NamedTuple):
    """What a DRA claim holds of a device."""

    device: str
    dra_device: str
    namespace: str
    claim: str
    part: float
    memory: int | None


class Grant(NamedTuple):
    """What one container receives."""

    nodes: tuple[Node, ...]
    mounts: tuple[Mount, ...]
    env: Mapping[str, str]
    cdi_devices: tuple[str, ...] = ()


Granter = Callable[[Sequence[Device]], Grant]


def grant(devices: Sequence[Device]) -> Grant:
    """Everything that the devices bring, each thing once."""
    values: dict[str, dict[str, None]] = {}
    for device in devices:
        for key, value in device.env.items():
            values.setdefault(key, {})[value] = None
    return Grant(
        tuple({node.container_path: node for each in devices for node in each.nodes}.values()),
        tuple({mount.container_path: mount for each in devices for mount in each.mounts}.values()),
        {key: ",".join(parts) for key, parts in values.items()},
    )
