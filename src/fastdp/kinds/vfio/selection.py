"""Which PCI functions a resource asks for. Pure functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastdp.host import pci
from fastdp.parsing import values
from fastdp.settings import Resource

if TYPE_CHECKING:
    from fastdp.parsing.document import Value


class Group(NamedTuple):
    """A unit's detail."""

    members: Sequence[pci.Function]
    """GPUs come first, and of those the ones that are bound to vfio-pci."""
    companions: Sequence[tuple[str, pci.Function]] = ()
    """Its other functions that have resources of their own, such as a card's audio."""
    is_ticket: bool = False
    """It only lets a VM ask for a companion. The access comes with the card."""
    cards_defect: str | None = None


class Selector(NamedTuple):
    """Asks for the groups with a member that meets every criterion given."""

    vendor: int | None
    device_ids: frozenset[int] | None
    addresses: frozenset[str] | None
    vgpu_types: frozenset[int] | None
    exclude: frozenset[str | int]  # Addresses and device IDs.

    def matches(self, member: pci.Function) -> bool:
        return (
            bool(member.is_accelerator or self.device_ids or self.addresses)
            and self.vendor in (None, member.vendor)
            and (self.device_ids is None or member.device_id in self.device_ids)
            and (self.addresses is None or member.address in self.addresses)
            and (self.vgpu_types is None or member.vgpu_type in self.vgpu_types)
        )

    def excludes(self, members: Sequence[pci.Function]) -> bool:
        return any(self.exclude & {member.address, member.device_id} for member in members)


def parse(value: "Value") -> Selector:
    keys = "vendor", "device_ids", "addresses", "vgpu_types"
    fields = value.fields(*keys, "exclude")
    vendor, ids, addresses, types = map(fields.written.get, keys)
    if vendor and (vendor.is_null or not vendor.raw().strip()):
        raise vendor.error("'vendor' has no value; leave it out to take any")
    exclude = fields.get("exclude")
    return Selector(
        fields.read("vendor", values.vendor, None),
        ids.read_set(values.hardware_id) if ids else None,
        addresses.read_set(values.address) if addresses else None,
        types.read_set(values.number) if types else None,
        exclude.read_set(values.address_or_id) if exclude else frozenset(),
    )


def is_bound(member: pci.Function) -> bool:
    """Some devices have a variant of the driver, such as nvgrace_gpu_vfio_pci."""
    return bool(member.vgpu_type) or (member.driver or "").replace("_", "-").endswith("vfio-pci")


def divide(
    members: Sequence[pci.Function], resources: Sequence[Resource]
) -> tuple[str | None, list[tuple[str, pci.Function]]]:
    """The resource of the group's card, and each companion that another resource asks for."""
    allowed = [each for each in resources if not each.source.excludes(members)]

    def first(member: pci.Function) -> str | None:
        return next((each.name for each in allowed if each.source.matches(member)), None)

    owner = first(members[0])
    others = ((first(m), m) for m in members[1:] if not m.is_accelerator)
    companions = [(name, member) for name, member in others if name and name != owner]
    return (owner, companions) if owner and companions else (None, [])
