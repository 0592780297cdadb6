"""PCI devices that are bound to vfio-pci, for virtual machines. A unit is an IOMMU group.

The IDs, nodes and variable are those of KubeVirt's own device plugin.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastdp.host import pci
from fastdp.host.follow import Follower
from fastdp.inventory.kind import HardwareKind, Reporter
from fastdp.inventory.unit import Facts, Hardware, Part, Skip, Unit
from fastdp.model import Device, Node
from fastdp.parsing import values
from fastdp.parsing.names import dns_label
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.parsing.document import Value

_CONTROL_NODE = "/dev/vfio/vfio"
_NO_IOMMU = "it is in no IOMMU group: turn the IOMMU on"
_NOT_A_GPU = "not a GPU or an accelerator, and no resource names it"
# These drivers do no DMA, so the kernel lets a group be used while they hold some of it.
_HARMLESS_DRIVERS = (None, "pci-stub", "pcieport")

Members = Sequence[pci.Function]
"""The functions in a group. GPUs come first, and of those the ones that are bound to vfio-pci."""


class Selector(NamedTuple):
    """Asks for the groups with a member that meets every criterion given."""

    vendor: int | None
    device_ids: frozenset[int] | None
    addresses: frozenset[str] | None
    exclude: frozenset[str | int]  # Addresses and device IDs.

    def matches(self, member: pci.Function) -> bool:
        return (
            bool(member.is_accelerator or self.device_ids or self.addresses)
            and self.vendor in (None, member.vendor)
            and (self.device_ids is None or member.device_id in self.device_ids)
            and (self.addresses is None or member.address in self.addresses)
        )


class Vfio(HardwareKind):
    sits_on = ("drm",)  # The PF of a VF usually stays with its DRM driver.

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._keys: dict[str, str] = {}  # By group, as last scanned.

    @staticmethod
    def parse(value: "Value", config: Config) -> Selector:
        fields = value.fields("vendor", "device_ids", "addresses", "exclude")
        vendor, ids, addresses = map(fields.written.get, ("vendor", "device_ids", "addresses"))
        if vendor and (vendor.is_null or not vendor.raw().strip()):
            raise vendor.error("'vendor' has no value; leave it out to take any")
        exclude = fields.get("exclude")
        return Selector(
            fields.read("vendor", values.vendor, None),
            ids.read_set(values.hardware_id) if ids else None,
            addresses.read_set(values.address) if addresses else None,
            exclude.read_set(values.address_or_id) if exclude else frozenset(),
        )

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        """GPUs that the host still drives are units too, so that their reason can be shown."""
        groups: dict[str, list[pci.Function]] = {}
        for function in pci.functions(self.config.host.sys):
            groups.setdefault(function.iommu_group or function.address, []).append(function)
        return [
            self._unit(sorted(members, key=lambda m: (not m.is_accelerator, not _is_bound(m))))
            for members in groups.values()
            if any(member.is_accelerator or _is_bound(member) for member in members)
        ]

    def paths(self, resources: Sequence[Resource]) -> Iterable[str]:
        return [f"{self.config.host.dev}/vfio"]

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        def lose(group: str) -> None:
            to.lose(self._keys.get(group, ""), f"/dev/vfio/{group} was removed")

        # Only a group's first and last member change its node. The others send just a uevent.
        return Follower(
            lambda: self.paths(resources),
            lambda: to.report(self.scan(resources)),
            on_delete=lose,
            uevents=True,
        )

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        members: Members = unit.detail
        selector: Selector = resource.source
        if not (wanted := [member for member in members if selector.matches(member)]):
            return None
        if any(selector.exclude & {member.address, member.device_id} for member in members):
            return Skip(f"excluded from {resource.name}")
        member = next(filter(_is_bound, wanted), wanted[0])
        if reason := self.config.defaults.objection(member.device_id):
            return Skip(reason)
        if member.iommu_group is None:
            return Skip(_NO_IOMMU, warn=True)
        if not _is_bound(member):
            return Skip(_not_bound(member))
        if unit.hardware.defect:
            return Skip(unit.hardware.defect, reserved=True, warn=True)
        paths = map(self.config.host.reported_path, (_CONTROL_NODE, *unit.nodes))
        return Device(
            unit.name,
            ids=[member.iommu_group],
            nodes=[Node(path, permissions="mrw") for path in paths],
            # KubeVirt takes one address for each device that the machine asks for.
            env={f"PCI_RESOURCE_{re.sub('[/.]', '_', resource.name.upper())}": member.address},
            numa_node=member.numa_node,
        )

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterator[str]:
        selector: Selector = resource.source
        known = {member.address for unit in units for member in unit.detail}
        functions = pci.functions(self.config.host.sys)
        wanted = [function for function in functions if selector.matches(function)]
        unseen = (function for function in wanted if function.address not in known)
        yield from (_not_bound(function) for function in unseen if not _is_bound(function))
        for address in sorted((selector.addresses or set()) - {f.address for f in functions}):
            yield f"there is no PCI device at {address}"
        if not wanted:
            is_named = selector.device_ids or selector.addresses
            yield f"no {'PCI device' if is_named else 'GPU or accelerator'} matches its 'vfio' keys"

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        return [name for member in unit.detail for name in (member.address, member.device_id)]

    def excluded(self, resource: Resource) -> Iterable[str | int]:
        selector: Selector = resource.source
        return selector.exclude

    def describe(self, unit: Unit) -> Facts:
        first: pci.Function = unit.detail[0]
        return Facts(
            type="vfio",
            attributes={
                "driver": first.driver,
                "pciId": f"0x{first.device_id:04x}",
                "resource.kubernetes.io/pciBusID": first.address,
                "resource.kubernetes.io/pcieRoot": pci.pcie_root(first.devpath),
            },
            product=f"{first.vendor:04x}-{first.device_id:04x}",
            vendor=first.vendor,
            device_id=first.device_id,
            driver=first.driver,
            numa_node=first.numa_node,
        )

    def _unit(self, members: Members) -> Unit:
        host, first = self.config.host, members[0]
        if (group := first.iommu_group) is None:
            address = first.address
            return Unit(
                _key(address), address, members, hardware=Hardware(address, defect=_NO_IOMMU)
            )
        node, owner, self._keys[group] = f"/dev/vfio/{group}", 0, _key(first.address)
        with contextlib.suppress(FileNotFoundError):
            owner = os.stat(host.local_path(node)).st_gid
        hardware = Hardware(
            address=first.address,
            vendor=first.vendor if first.is_accelerator else None,
            dra_name=f"vfio-{dns_label(first.address)}",
            # These are not in `on`, or a member that has just left its DRM driver would be a fault.
            aliases=tuple(member.address for member in members[1:]),
            handle=first.address,
            pci_path=pci.ancestry(first.devpath),
            defect=self._defect(members, node),
            group=owner,
        )
        if not first.is_accelerator:
            hardware = hardware._replace(unwanted=_NOT_A_GPU)
        return Unit(
            key=self._keys[group],
            name=f"group{group}",
            detail=members,
            nodes=(node,),
            on=tuple(sorted({member.pf for member in members if member.pf})),
            # It does not occupy its addresses. The kernel gives a device to one driver at a time,
            # and a card that has just left its DRM driver is still listed there as lost.
            occupies=(Part.of_node(node, host),),
            hardware=hardware,
        )

    def _defect(self, members: Members, node: str) -> str | None:
        if not any(map(_is_bound, members)):
            return _not_bound(members[0])
        held = [m for m in members if not _is_bound(m) and m.driver not in _HARMLESS_DRIVERS]
        if held:
            names = ", ".join(f"{member.address} ({member.driver})" for member in held)
            return f"a host driver still holds {names}, in the same IOMMU group"
        for path in (node, _CONTROL_NODE):
            if not os.path.exists(self.config.host.local_path(path)):
                return f"{path} is missing"
        return None


def _key(address: str) -> str:
    """Groups are numbered anew at each boot."""
    return f"vfio {address}"


def _is_bound(member: pci.Function) -> bool:
    """Some devices have a variant of the driver, such as nvgrace_gpu_vfio_pci."""
    return (member.driver or "").replace("_", "-").endswith("vfio-pci")


def _not_bound(member: pci.Function) -> str:
    return f"{member.address} is bound to {member.driver or 'no driver'}, not to vfio-pci"
