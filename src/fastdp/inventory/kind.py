"""The interface between a kind of device and the rest of fastdp."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fastdp.host import Host
from fastdp.host.follow import Follower
from fastdp.inventory.verdicts import Readings, Rule
from fastdp.model import Container, ContainerEdits, Device, Use
from fastdp.parsing.names import unique_label
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.inventory.inventory import Snapshot
    from fastdp.parsing.document import Value


class Part(NamedTuple):
    """Something that only one resource may hand out: a GPU by its address, or a device node."""

    name: str
    file: tuple[str, int] | None = None
    """A node's path and inode. The node stays with its first resource for as long as it exists."""
    piece: str = ""
    """Names a piece of it, such as a MIG slice. Pieces overlap the whole, but not each other."""

    @classmethod
    def of_node(cls, path: str, host: Host) -> "Part":
        """The same part for every path that leads to one node."""
        real = host.real_path(path)
        try:
            inode = os.stat(host.local_path(real)).st_ino
        except OSError:  # It has just gone, and the event for that brings another scan.
            inode = 0
        return cls(os.path.basename(real), (real, inode))


class Unit(NamedTuple):
    """One thing that could be handed out, such as a card or a set of device nodes."""

    key: str
    """Its lasting identity among all units. For a DRM card, the bus address."""
    name: str
    """What people call it, such as card0. Its Device has the same name."""
    detail: Any
    """The kind's own record, which no other code reads. It is compared to detect a change."""
    resource: str | None = None
    """The resource that it was found for. None offers it to each resource of its kind in turn."""
    address: str | None = None
    nodes: tuple[str, ...] = ()
    on: tuple[str, ...] = ()
    """The keys or addresses of other hardware whose faults and cordons reach it too."""
    aliases: tuple[str, ...] = ()
    """More names under which a cordon reaches it. Other faults under these names do not."""
    cordon_name: str | None = None
    """The one of its aliases to store a cordon under, if its address can pass to other hardware."""
    cut_from: str | None = None
    """The key of the unit that it is a piece of. If it goes while that stays, it is not lost."""
    occupies: tuple[Part, ...] = ()
    shared: tuple[tuple[Part, str], ...] = ()
    """Parts that it may have in common with another resource, each with that resource's name."""
    pci_path: tuple[str, ...] = ()
    """The PCI root and each bridge above it, from the top."""
    links: tuple[tuple[str, int], ...] = ()
    """How well it is connected to other units, by key. This outranks `pci_path`."""
    binding: tuple[int, ...] = ()
    """Changes when the driver is bound again, which clears the unit's faults."""
    defect: str | None = None
    """What it lacks. A unit that was whole and now has a defect counts as lost."""
    dra_name: str | None = None
    """None makes each of its IDs a DRA device of its own."""
    group: int = 0
    """The group that may open its nodes, for --cdi-render-group."""
    unwanted: str = "no resource selects it"
    """The reason to show if no resource asks for it."""

    def paths(self) -> list[str]:
        """Its nodes, and what those among them that are symlinks lead to."""
        return [*self.nodes, *(part.file[0] for part in self.occupies if part.file)]

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.address else self.name


class Skip(NamedTuple):
    """A resource asks for a unit, but cannot have it."""

    reason: str
    reserved: bool = False
    """The reason may pass, so no other resource may reach the unit by a path meanwhile."""
    warn: bool = False
    """The operator probably meant to offer the unit."""


class UnusableDevice(str):
    """A shortfall to report even for a resource that nobody named, such as a GPU with no driver."""


class Facts(NamedTuple):
    """What people and DRA selectors want to know of a unit, and serving it does not need."""

    type: str
    attributes: Mapping[str, object] = {}  # More DRA attributes.
    model: str | None = None  # As pci.ids has it: "DG2 [Arc A770]".
    product: str | None = None  # A short form, which every GPU has: "Arc A770".
    vendor: int | None = None
    device_id: int | None = None
    driver: str | None = None
    memory: int | None = None
    numa_node: int | None = None


class Item(NamedTuple):
    """A unit on offer."""

    unit: Unit
    kind: "Kind"
    resource: Resource
    device: Device

    def facts(self) -> Facts:
        """May block."""
        facts = self.kind.describe(self.unit)
        return facts._replace(memory=facts.memory or self.resource.memory)

    def dra_names(self) -> list[str]:
        if self.unit.dra_name:
            return [self.unit.dra_name]
        stem = self.unit.name.partition("+")[0].rpartition("/")[2]
        return [unique_label(stem, f"{self.resource.name} {each}") for each in self.device.ids]


class Reporter(Protocol):
    """All that a kind's thread may call."""

    def report(self, units: Sequence[Unit]) -> float:
        """Takes every unit that exists now. Returns the seconds within which to report again."""

    def lose(self, key: str, reason: str) -> None:
        """Tells the kubelet of a vanished unit by the quickest route: no I/O and no placement."""

    def amend(self, key: str, rule: Rule) -> None:
        """Changes a unit's faults, for an event such as a wedge."""

    def follow(self, wake: Callable[[], object]) -> Callable[[], Sequence["Snapshot"]]:
        """For a kind that is made of other kinds' devices. Returns a way to read every resource."""


class Kind(ABC):
    """A kind of device. Only `scan` is required.

    The other defaults suit a kind that finds devices for one resource at a time, and puts each
    Device in its unit's `detail`.
    """

    is_hardware = False
    """Whether its units are GPUs or the like, which exist whatever the resources ask for. They are
    placed first, can have sensors, go into CDI specs, and stay listed for a while when lost."""
    options: tuple[str, ...] = ()
    """Which of the config keys `shares` and `memory` go with it."""
    sits_on: tuple[str, ...] = ()
    """The kinds that watch the hardware in its units' `on`. They run whenever this one does."""
    keeps_files = False
    """Whether `keep_files` and `drop_files` have work to do."""
    adds_resources = False
    """Whether `expand` must be called again whenever the units change."""

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config

    @staticmethod
    def parse(value: "Value", config: Config) -> object:
        """Reads its key in the config file. The result becomes the resource's `source`."""
        return value.raw().strip()

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        """The sets of its resources that share one scan and one thread."""
        return [()] if self.is_hardware else [(resource,) for resource in resources]

    @abstractmethod
    def scan(self, resources: Sequence[Resource]) -> Sequence[Unit]:
        """What exists now, for one batch. On Error or OSError, the last good result stays."""

    def paths(self, resources: Sequence[Resource]) -> Iterable[str]:
        """The files and directories whose changes call for a scan."""
        return ()

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        """Reports once, and returns the thread that goes on reporting."""
        return Follower(lambda: self.paths(resources), lambda: to.report(self.scan(resources)))

    def expand(self, resource: Resource, units: Sequence[Unit]) -> Sequence[Resource]:
        """What a configured resource stands for, if names follow the hardware. May raise Error."""
        return [resource]

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        """What the resource makes of the unit, or None if it does not ask for it. Must be pure."""
        device: Device = unit.detail
        return device

    def shortfalls(self, resource: Resource, units: Sequence[Unit]) -> Iterable[str]:
        """What the resource asks for that is absent, or is there but not a unit. May block."""
        return ()

    def sensors(self, unit: Unit) -> Callable[[], Readings] | None:
        """A function to poll for the unit's health, until its binding changes. That may block."""
        return None

    def describe(self, unit: Unit) -> Facts:
        """May block."""
        return Facts(self.name, {"name": unit.name})

    def objection(self, resource: Resource, ids: Sequence[str]) -> str | None:
        """Why one container may not have all of these IDs."""
        return None

    def grant(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits | None:
        """What a container with these items needs besides their Devices, such as a control node."""
        return None

    def keep_files(self, resource: Resource, present: Sequence[Item]) -> None:  # noqa: B027
        """Updates the host files that earlier grants named. The kubelet replays those grants."""

    def drop_files(self, resource: Resource, mounted: Callable[[], Set[str]]) -> None:  # noqa: B027
        """Removes the files that no pod needs any more. `mounted` gives the host paths in use."""

    def labels(self, present: Sequence[Item]) -> Mapping[str, str]:
        """Node labels for its items in every resource, besides or in place of the general ones."""
        return {}

    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        """Samples how hard these processes work its units."""
        return ()
