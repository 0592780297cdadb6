"""What NVML's process tells the daemon."""

import struct
from typing import NamedTuple

LIBRARY = "libnvidia-ml.so.1"
XID_MESSAGE = struct.Struct("96p16xQII")
"""A GPU's UUID, and then NVML's own record of the event. Pickling would delay the report."""


class Failure(Exception):
    """NVML refused a call, did not answer, or has gone."""

    def __init__(self, message: str, is_lost: bool = False) -> None:
        super().__init__(message)
        self.is_lost = is_lost  # The GPU itself is out of reach.


class Engines(NamedTuple):
    """What a MIG slice has of its GPU."""

    multiprocessors: int
    copy: int
    decoder: int
    encoder: int
    jpeg: int
    ofa: int


class Slice(NamedTuple):
    uuid: str
    number: int  # NVML's index.
    profile: str  # Such as 1g.10gb.
    gpu_instance: int
    compute_instance: int
    memory: int
    sevenths: tuple[int, int]  # Of its GPU instance, and of its compute instance.
    engines: Engines
    place: range = range(0)
    """Its memory slices, if it is made on demand. Its `uuid` is then a lasting name of our own."""


class Profile(NamedTuple):
    """A size of GPU instance."""

    id: int
    name: str
    sevenths: int
    memory: int
    engines: Engines
    places: tuple[range, ...]  # The memory slices that an instance may have.


class Instance(NamedTuple):
    """A GPU instance. It is a slice only once it has a compute instance."""

    id: int
    profile: int
    place: range
    compute_instance: int | None = None
    uuid: str = ""  # This and the last are of its slice, or of one of them.


class Layout(NamedTuple):
    """How a GPU can be divided, and how it is."""

    node: str  # Its number may change with the mode.
    is_enabled: bool
    profiles: tuple[Profile, ...]
    instances: tuple[Instance, ...]


class Gpu(NamedTuple):
    uuid: str
    index_now: int  # NVML renumbers the GPUs when one is unbound.
    node: str  # Relative to /dev. Its number need not be the index.
    product: str
    address: str | None = None
    device_id: int | None = None
    memory: int | None = None
    capability: tuple[int, int] | None = None
    brand: int = 0  # This and the next are NVML's codes.
    addressing_mode: int | None = None
    is_virtual: bool = False  # It is a vGPU, and this is the guest.
    driver_version: str | None = None
    cuda_version: int | None = None  # 12040 is 12.4.
    nvlinks: tuple[str, ...] = ()  # The address at the far end of each active link.
    clique: str | None = None  # Its NVLink domain across nodes.
    mig_enabled: bool | None = None  # None if it has no MIG.
    slices: tuple[Slice, ...] | None = ()  # None if we may not see them.

    @property
    def switches_freely(self) -> bool:
        """Before Hopper, turning MIG on or off takes a reset."""
        return (self.capability or (0, 0)) >= (9, 0)


class Fabric(NamedTuple):
    """A GPU's place among the NVSwitches."""

    state: int
    error: str | None = None
    health_mask: int = 0
    clique: str | None = None


class Health(NamedTuple):
    """Each value is None where the driver or the GPU does not have it."""

    recovery: int | None
    uncorrected_errors: int | None  # Since the last reset.
    remap_pending: bool | None
    remap_failed: bool | None
    fabric: Fabric | None
    degrees: int | None
    memory_degrees: int | None


class Xid(NamedTuple):
    uuid: str
    number: int
    gpu_instance: int  # This and the next are all ones unless MIG confines the error.
    compute_instance: int


class Process(NamedTuple):
    pid: int
    instance: tuple[int, int]  # Its GPU instance and compute instance.
    memory: int
    busy: dict[str, float]  # The part of the time, by engine.
