"""What a share allows, and how that is enforced. `observe` and `enforce` both go by this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from fastdp.inventory.terms import Allocation
from fastdp.model import Container, Pod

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

    by: tuple[str, ...] = ()  # The words of --enforce that are in effect for it, or `mig`.
    notes: tuple[str, ...] = ()  # Why the others are not, or what an eviction is waiting for.


class Eviction(NamedTuple):
    tenant: Tenant
    of: str  # "memory" or "compute".
    time: float  # Unix time.


class Enforcement(Protocol):
    def status(self, tenant: Tenant) -> Status: ...

    def evictions(self) -> Sequence[Eviction]:
        """The latest ones, oldest first."""


class Limits(Protocol):
    """What DRA needs of `--enforce limit`. Claims and pods go by their UIDs."""

    def confirm(self, claim: str, pods: Set[str]) -> None:
        """Sets the limits of the claim's pods. Raises Error unless they now hold."""

    def barred(self) -> Set[str]:
        """The claims with which no container may start, since one of their pods lacks its limit."""


def by_container(allocations: Iterable[Allocation]) -> dict[Container, list[Allocation]]:
    found = defaultdict(list)
    for each in allocations:
        for container in each.holder.containers:
            found[container].append(each)
    return dict(found)


def by_pod(allocations: Iterable[Allocation]) -> dict[Pod, float]:
    """Each pod's part of one device. Pods that have a claim in common divide it among them."""
    found = defaultdict(list)
    for each in allocations:
        for pod in each.holder.pods:
            found[pod].append(each)
    return {
        pod: part_of(own) / max(len(each.holder.pods) for each in own)
        for pod, own in sorted(found.items())
    }


def part_of(allocations: Iterable[Allocation]) -> float:
    """How much of one device they add up to."""
    return sum(part for part, _ in _distinct(allocations))


def memory_of(allocations: Iterable[Allocation], vram: int | None) -> int | None:
    """One that names no memory may use its part of the VRAM. None if that is unknown."""
    sizes = [memory or (vram and part * vram) for part, memory in _distinct(allocations)]
    return None if None in sizes else round(sum(filter(None, sizes)))


def _distinct(allocations: Iterable[Allocation]) -> Iterable[tuple[float, int | None]]:
    """Parts and their memory. Containers of one pod may have the same ID or claim."""
    found: dict[object, tuple[float, int | None]] = {}
    for each in allocations:
        if (share := each.holder.share) and each.is_recorded:
            found[each.holder.key] = each.part, share.memory
        elif each.is_recorded:
            found |= {(each.terms.naming, one): (1 / each.terms.shares, None) for one in each.ids}
    return found.values()


def vram_in(memory: Mapping[str, int]) -> int | None:
    """The bytes in the GPU's own regions, or None if the driver names no such region."""
    sizes = [size for region, size in memory.items() if region.startswith(("vram", "local"))]
    return sum(sizes) if sizes else None
