"""The records in which a kind describes what it finds."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastdp.host import Host


class Part(NamedTuple):
    """Something that only one resource may hand out: a GPU by its address, or a device node."""

    name: str
    piece: str = ""
    """Names a piece of it, such as a MIG slice. Pieces overlap the whole, but not each other."""

    @classmethod
    def of_node(cls, path: str, host: Host) -> "Part":
        """The same part for every path that leads to one node."""
        return cls(host.real_path(path))

    def __str__(self) -> str:
        return os.path.basename(self.name)


class Cut(NamedTuple):
    """One way to use a GPU that is divided on demand. Each uses up some of the GPU's counters."""

    gpu: str  # The DRA name of the whole.
    rank: int  # The scheduler should try the lowest first.
    uses: Mapping[str, int]
    counters: Mapping[str, int]  # What all of the GPU's cuts may use together.
    is_latent: bool = False  # It exists only once a claim has it.


class Hardware(NamedTuple):
    """What only a GPU or the like has."""

    address: str | None = None
    vendor: int | None = None
    driver: str | None = None
    is_gpu: bool = False
    dra_name: str | None = None
    """None makes each of its IDs a DRA device of its own."""
    aliases: tuple[str, ...] = ()
    """More names under which a cordon reaches it. Other faults under these names do not."""
    cordon_name: str | None = None
    """The one of its aliases to store a cordon under, if its address can pass to other hardware."""
    handle: str = ""
    """A word by which a reply may name it, and which can pass to other hardware."""
    cut_from: str | None = None
    """The key of the unit that it is a piece of. If it goes while that stays, it is not lost."""
    cut: Cut | None = None
    """Units that have one may overlap, since the scheduler and the gate keep their claims apart."""
    pci_path: tuple[str, ...] = ()
    """The PCI root and each bridge above it, from the top."""
    links: tuple[tuple[str, int], ...] = ()
    """How well it is connected to other units, by key. This outranks `pci_path`."""
    binding: tuple[int, ...] = ()
    """Changes when the driver is bound again, which clears the unit's faults."""
    defect: str | None = None
    """What it lacks. A unit that was whole and now has a defect counts as lost."""
    is_for_vms: bool = False
    group: int = 0
    """The group that may open its nodes, for --cdi-render-group."""
    unwanted: str = "no resource selects it"
    """The reason to show if no resource asks for it."""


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
    nodes: tuple[str, ...] = ()
    on: tuple[str, ...] = ()
    """The keys or addresses of other hardware whose faults and cordons reach it too."""
    occupies: tuple[Part, ...] = ()
    shared: tuple[tuple[Part, str], ...] = ()
    """Parts that it may have in common with another resource, each with that resource's name."""
    hardware: Hardware = Hardware()

    @property
    def address(self) -> str | None:
        return self.hardware.address

    @property
    def is_latent(self) -> bool:
        return bool(self.hardware.cut and self.hardware.cut.is_latent)

    def with_hardware(self, **changes: Any) -> "Unit":
        return self._replace(hardware=self.hardware._replace(**changes))

    def paths(self) -> list[str]:
        """Its nodes, and what those among them that are symlinks lead to."""
        return [*self.nodes, *(part.name for part in self.occupies if part.name[0] == "/")]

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
    """A reason to report even for a resource that nobody named, such as a GPU with no driver."""


class Version(str):
    """A DRA attribute that selectors compare as a semantic version."""

    @classmethod
    def of(cls, text: str) -> "Version":
        """535.104.05 is 535.104.5, and a text with no number is 0.0.0."""
        numbers = [*map(int, re.findall(r"\d{1,9}", text)), 0, 0, 0]
        return cls(".".join(map(str, numbers[:3])))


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
    vendors_attributes: Mapping[str, object] = {}
    """These and the next are as its vendor's own DRA driver has them, and show under that name."""
    vendors_capacities: Mapping[str, int] = {}
