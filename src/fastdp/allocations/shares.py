"""What a share allows, and how that is enforced. `observe` and `enforce` both go by this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from fastdp.model import Share

TOLERANCE = 0.02  # A pod that keeps exactly to its compute share still jitters around it.


class Tenant(NamedTuple):
    """One pod on one device. Shares are enforced for the pod, whichever containers use them."""

    namespace: str
    pod: str
    device: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.pod} on {self.device}"


class Status(NamedTuple):
    """How a tenant's share is enforced just now."""

    by: tuple[str, ...] = ()  # The words of --enforce that are in effect for it.
    notes: tuple[str, ...] = ()  # Why the others are not, or what an eviction is waiting for.


class Eviction(NamedTuple):
    tenant: Tenant
    of: str  # "memory" or "compute".
    time: float  # Unix time.


class Enforcement(Protocol):
    def status(self, tenant: Tenant) -> Status: ...

    def evictions(self) -> Sequence[Eviction]:
        """The latest ones, oldest first."""


def memory_of_part(part: float, vram: int | None) -> int | None:
    return round(part * vram) if vram else None


def memory_of_shares(shares: Iterable[Share], vram: int | None) -> int | None:
    """A claim that names no memory may use its part of the VRAM. None if that is unknown."""
    sizes = [share.memory or memory_of_part(share.part, vram) for share in shares]
    return None if None in sizes else sum(filter(None, sizes))


def vram_in(memory: Mapping[str, int]) -> int | None:
    """The bytes in the GPU's own regions, or None if the driver names no such region."""
    sizes = [size for region, size in memory.items() if region.startswith(("vram", "local"))]
    return sum(sizes) if sizes else None
