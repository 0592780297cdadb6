"""What is known of a GPU and its MIG slices."""

from typing import NamedTuple

from fastdp.host import pci


class Slice(NamedTuple):
    uuid: str
    number: int  # NVML's index.
    profile: str  # Such as 1g.10gb.
    gpu_instance: int
    compute_instance: int
    memory: int | None
    capabilities: tuple[str, ...]  # Its two nodes, relative to /dev.


class Gpu(NamedTuple):
    uuid: str
    number: int  # The index that selects it. It stays the same when NVML renumbers the GPUs.
    nvml_index: int  # As of now.
    minor: int  # The number of its node, which need not be its index.
    address: str
    product: str
    device_id: int
    memory: int | None
    capability: tuple[int, int] | None
    driver_version: str
    cuda_version: int | None  # 12040 is 12.4.
    nvlinks: tuple[str, ...]  # The address at the far end of each active link.
    devpath: str  # Below /sys.
    binding: tuple[int, ...]
    numa_node: int | None
    pci_class: int | None
    clique: str | None = None  # Its NVLink domain across nodes.
    mig_enabled: bool | None = None  # None if it has no MIG.
    slices: tuple[Slice, ...] = ()

    @property
    def node(self) -> str:
        return f"nvidia{self.minor}"

    def slice_name(self, piece: Slice) -> str:
        return f"{self.node}-gi{piece.gpu_instance}-ci{piece.compute_instance}"

    @property
    def pci_path(self) -> tuple[str, ...]:
        return pci.ancestry(self.devpath)


class Member(NamedTuple):
    """A unit's detail: a whole GPU, or one slice of it."""

    gpu: Gpu
    slice: Slice | None
    uniform: bool  # Every GPU of the node is in MIG mode, and all slices have one profile.
    host_dev: str  # How replies spell the folder of its nodes.

    @property
    def uuid(self) -> str:
        return (self.slice or self.gpu).uuid

    @property
    def memory(self) -> int | None:
        return (self.slice or self.gpu).memory

    @property
    def position(self) -> str:
        """The index that selects it, or GPU:SLICE."""
        return self._position(self.gpu.number)

    @property
    def nvml_position(self) -> str:
        """The same by NVML's present numbering, which NVIDIA's toolkit uses."""
        return self._position(self.gpu.nvml_index)

    def _position(self, index: int) -> str:
        return f"{index}:{self.slice.number}" if self.slice else str(index)
