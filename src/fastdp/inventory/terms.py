"""The terms on which a device is offered, and who holds it on which terms."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastdp.inventory.unit import Part, Unit
from fastdp.model import Container, Pod


class Terms(NamedTuple):
    """What the IDs of one device stand for. Under DRA, its IDs are the names of DRA devices."""

    plugin: str
    """The name under which the kubelet knows it: a resource, or a DRA driver."""
    naming: str
    """Equal for two terms only if one plugin gives both the same IDs, with the same worth."""
    resource: str
    device: str
    key: str
    shares: int
    parts: frozenset[Part]
    nodes: frozenset[str]
    """The GPU nodes that a container gets. After a driver reload they may be another GPU's."""
    numa_node: int | None = None
    boot_id: str = ""
    kind: str = ""
    shared: frozenset[tuple[str, str]] = frozenset()
    """The parts that it was meant to share, each with the name of the other resource."""
    handle: str = ""
    """The hardware's `handle`, if the reply has it."""
    setup: str = ""
    """What its kind keeps running for the holders, as `Kind.setup` names it."""

    @property
    def is_dra(self) -> bool:
        return is_driver(self.plugin)

    def encode(self) -> dict[str, object]:
        fields = self._asdict().items()
        return {key: sorted(v) if isinstance(v, frozenset) else v for key, v in fields}

    @classmethod
    def decode(cls, record: Any) -> "Terms":
        """Raises ValueError if the record is damaged."""
        try:
            return cls(
                plugin=str(record["plugin"]),
                naming=str(record["naming"]),
                resource=str(record["resource"]),
                device=str(record["device"]),
                key=str(record["key"]),
                shares=max(1, int(record["shares"])),
                parts=frozenset(Part(str(name), str(piece)) for name, piece in record["parts"]),
                nodes=frozenset(map(str, record["nodes"])),
                numa_node=None if record["numa_node"] is None else int(record["numa_node"]),
                boot_id=str(record["boot_id"]),
                kind=str(record["kind"]),
                shared=frozenset((str(part), str(other)) for part, other in record["shared"]),
                handle=str(record.get("handle", "")),
                setup=str(record.get("setup", "")),
            )
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError(record) from error


def is_driver(plugin: str) -> bool:
    """A resource's name has a slash, and a DRA driver's has none."""
    return "/" not in plugin


def naming(
    plugin: str, unit: Unit, ids: Iterable[str], setup: str = "", *, shareable: bool = False
) -> str:
    """A new layout of partitions can leave a device its IDs, so its pieces count too."""
    ordered, pieces = sorted(ids), sorted(part.piece for part in unit.occupies if part.piece)
    checksum = zlib.crc32("\n".join([*ordered, *pieces, f"{shareable}{setup}"]).encode())
    return f"{plugin} {ordered[0]} {checksum:08x}"


def parts_of(unit: Unit) -> frozenset[Part]:
    """A unit that occupies nothing still overlaps itself under another name."""
    return frozenset(
        unit.occupies or [Part(f"{unit.name} {unit.nodes}" if unit.nodes else unit.key)]
    )


class Share(NamedTuple):
    """What a DRA claim holds of one DRA device."""

    namespace: str
    claim: str
    uid: str = ""  # Empty if the claim has no record.
    part: float = 1  # 0 for admin access.
    memory: int | None = None
    is_shared: bool = False
    pods: Sequence[tuple[str, str]] = ()  # The UID and name of each pod that it is reserved for.


class Holder(NamedTuple):
    """A container's IDs of one resource, or one device of a claim, as the records show them."""

    key: str
    """Lasts as long as the holder does. It is empty for a grant that no record shows yet."""
    plugin: str
    ids: tuple[str, ...]
    containers: tuple[Container, ...] = ()
    """Until the kubelet has named a pod, its UID stands for the name, and it has no namespace."""
    share: Share | None = None
    terms: Terms | None = None
    """A claim's record may have them."""
    mentions: frozenset[str] = frozenset()
    """The paths and names in the reply that it got, which tell what it can reach."""

    @property
    def pods(self) -> set[Pod]:
        """Older kubelets do not say who has which claim, and a claim's record lacks later pods."""
        pods = {Pod(each.namespace, each.pod) for each in self.containers}
        if share := self.share:
            pods.update(Pod(share.namespace, name) for _, name in share.pods)
        return pods


class Origin(NamedTuple):
    """Where a holder's container last started, or else what it was given. No parts if unknown."""

    parts: frozenset[Part]
    boot_id: str


class Allocation(NamedTuple):
    """What one holder has of one device."""

    holder: Holder
    terms: Terms
    ids: tuple[str, ...]
    is_ours: bool = True  # False if another vendor's plugin made it, under a name that we lack.
    origin: Origin | None = None

    @property
    def is_recorded(self) -> bool:
        """False for a grant that no record shows yet."""
        return bool(self.holder.key)

    @property
    def part(self) -> float:
        """From 0 to 1."""
        share = self.holder.share
        return (share.part if share else len(self.ids)) / self.terms.shares


def pods_of(allocations: Iterable[Allocation]) -> list[Pod]:
    return sorted({pod for each in allocations for pod in each.holder.pods})
