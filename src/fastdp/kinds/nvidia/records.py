"""What is known of NVIDIA's GPUs on this node."""

from collections.abc import Mapping
from typing import NamedTuple

from fastdp.inventory.unit import Cut
from fastdp.inventory.verdicts import Finding, Readings
from fastdp.model import Mount, Node
from fastdp.nvml.records import Gpu, Slice

CDI_KIND = "fastdp/nvidia"
STARTING = "NVML does not answer"
PAUSED = "paused by `fastdp pause`"
MARKS, BOARD = "mig-v1", "mps-v1"  # In the state directory.
ENFORCED = "mps"  # The setup of a GPU whose DRA shares go through MPS.
CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class Card(NamedTuple):
    """A GPU, with what the kernel says of it. Nodes are relative to /dev."""

    gpu: Gpu
    number: int = 0  # The index that selects it. It stays the same when NVML renumbers the GPUs.
    devpath: str = ""  # Below /sys.
    binding: tuple[int, ...] = ()
    numa_node: int | None = None
    pci_class: int | None = None
    drm_nodes: tuple[str, ...] = ()
    capabilities: Mapping[str, tuple[str, ...]] = {}  # Each slice's two nodes, by its UUID.
    warnings: tuple[str, ...] = ()  # What ails it without taking it out of service.
    cuts: Mapping[str, tuple[Slice | None, Cut]] = {}
    """If it is divided on demand: each slice that it could have, and then the whole, by UUID."""
    memory_slices: int = 0
    why_whole: str = ""  # Why it is not divided on demand, although the settings ask for that.

    @property
    def slices(self) -> tuple[Slice, ...]:
        return self.gpu.slices or ()

    @property
    def stays_divided(self) -> bool:
        """False out of MIG mode, and where that ends with the claims of our own slices."""
        is_ours = self.slices and all(each.place for each in self.slices)
        return bool(self.gpu.mig_enabled) and not (is_ours and self.gpu.switches_freely)

    def name(self, piece: Slice | None) -> str:
        node = self.gpu.node
        if piece and piece.place:
            return f"{node}-{piece.profile}-{piece.place.start}"
        return f"{node}-gi{piece.gpu_instance}-ci{piece.compute_instance}" if piece else node

    def nodes(self, piece: Slice | None) -> tuple[str, ...]:
        if self.gpu.uuid == "tegra":  # JetPack's lists name its nodes, along with its libraries.
            return ()
        return self.gpu.node, *(self.capabilities.get(piece.uuid, ()) if piece else ())


def bare(gpu: Gpu) -> str:
    """The CDI device that has the driver and the GPU's own node, for slices made on demand."""
    return f"{gpu.uuid}-mig"


class Access(NamedTuple):
    """How a container can get at the GPUs."""

    local_dev: str = ""  # Where this process finds the driver's nodes.
    host_dev: str = ""  # How replies spell that folder.
    control_nodes: tuple[Node, ...] = ()
    features: Mapping[str, tuple[Node | Mount, ...]] = {}  # Such as gds and imex-0, where present.
    has_spec: bool = False
    """We see the driver's files and the runtime's folder of specs, so we keep a spec ourselves."""
    has_runtime: bool | None = None  # NVIDIA's. None if we cannot see the node's own files.
    lacks: Mapping[str, str] = {}  # Why that spec cannot give a GPU or slice, by its UUID.
    others_define: frozenset[str] | None = None
    """The devices in the toolkit's specs of nvidia.com/gpu. None if we cannot see all specs."""


class Look(NamedTuple):
    """The result of one look at the driver."""

    cards: tuple[Card, ...] = ()
    access: Access = Access()
    readings: Mapping[str, Readings] = {}  # By UUID, like `recovery`.
    recovery: Mapping[str, int] = {}  # The action that the driver asks for.
    mps: Mapping[str, Finding] | None = None  # None if nobody has looked.
    problem: str | None = None  # Why NVML does not work at all.


class Member(NamedTuple):
    """A unit's detail: a whole GPU, or one slice of it."""

    card: Card
    slice: Slice | None
    uniform: bool  # Every GPU of the node is in MIG mode, and all slices have one profile.
    access: Access

    @property
    def gpu(self) -> Gpu:
        return self.card.gpu

    @property
    def uuid(self) -> str:
        return (self.slice or self.gpu).uuid

    @property
    def is_on_demand(self) -> bool:
        """Whether it is a slice that exists only while a claim has it."""
        return bool(self.slice and self.slice.place)

    @property
    def memory(self) -> int | None:
        return (self.slice or self.gpu).memory

    @property
    def position(self) -> str:
        """The index that selects it, or GPU:SLICE."""
        return self._position(self.card.number)

    @property
    def nvml_position(self) -> str:
        """The same by NVML's present numbering, which NVIDIA's toolkit uses."""
        return self._position(self.gpu.index_now)

    def _position(self, index: int) -> str:
        return f"{index}:{self.slice.number}" if self.slice else str(index)


def is_display(gpu: Gpu) -> bool:
    """A DGX Station has a small GPU for its screen."""
    return gpu.product.removeprefix("NVIDIA ") == "DGX Display"
