"""PCI devices that are bound to vfio-pci, for virtual machines. A unit is an IOMMU group.

The IDs, nodes and variable are those of KubeVirt's own device plugin.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from fastdp.host import pci, pciids
from fastdp.host.files import peek
from fastdp.host.follow import Follower
from fastdp.inventory.kind import HardwareKind, Reporter
from fastdp.inventory.unit import Facts, Hardware, Part, Skip, Unit
from fastdp.kinds.vfio import selection
from fastdp.kinds.vfio.selection import Group, Selector, is_bound
from fastdp.model import ContainerEdits, Device, Node, combine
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


class Vfio(HardwareKind):
    sits_on = ("drm",)  # The PF of a VF usually stays with its DRM driver.

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._keys: dict[str, str] = {}  # By group, as last scanned.

    @staticmethod
    def parse(value: "Value", config: Config) -> Selector:
        return selection.parse(value)

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        """Only a scan that knows the resources can tell when two want one group."""
        return [tuple(resources) if resources[1:] else ()]

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        """GPUs that the host still drives are units too, so that their reason can be shown."""
        groups: dict[str, list[pci.Function]] = {}
        for function in self._functions():
            groups.setdefault(function.iommu_group or function.address, []).append(function)
        units = []
        for members in groups.values():
            members.sort(key=lambda each: (not each.is_accelerator, not is_bound(each)))
            if any(member.is_accelerator or is_bound(member) for member in members):
                owner, companions = selection.divide(members, resources)
                card = self._unit(Group(members, companions))._replace(resource=owner)
                units += [card, *(_ticket(card, *each) for each in companions)]
        return units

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
        members, companions, is_ticket, cards_defect = unit.detail
        selector: Selector = resource.source
        if not (wanted := [member for member in members if selector.matches(member)]):
            return None
        if selector.excludes(members):
            return Skip(f"excluded from {resource.name}")
        member = next(filter(is_bound, wanted), wanted[0])
        if not is_ticket and (reason := self.config.defaults.objection(member.device_id)):
            return Skip(reason)
        if member.iommu_group is None:
            return Skip(_NO_IOMMU, warn=True)
        if not is_bound(member):
            return Skip(_not_bound(member))
        if unit.hardware.defect:
            return Skip(unit.hardware.defect, reserved=True, warn=True)
        if is_ticket:
            return Skip(cards_defect) if cards_defect else Device(unit.name, ids=[member.address])
        # KubeVirt takes one address for each device that the machine asks for. The kubelet picks
        # each resource's IDs apart, so only the card's reply can name its own companions.
        named = [(resource.name, member), *(each for each in companions if is_bound(each[1]))]
        parts = [ContainerEdits(env={_variable(name): each.address}) for name, each in named]
        paths = map(self.config.host.reported_path, (_CONTROL_NODE, *unit.nodes))
        return Device(
            unit.name,
            ids=[member.iommu_group],
            nodes=[Node(path, permissions="mrw") for path in paths],
            env=combine(parts).env,
            numa_node=member.numa_node,
        )

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterator[str]:
        selector: Selector = resource.source
        known = {member.address for unit in units for member in unit.detail.members}
        functions = self._functions()
        wanted = [function for function in functions if selector.matches(function)]
        unseen = (function for function in wanted if function.address not in known)
        yield from (_not_bound(function) for function in unseen if not is_bound(function))
        for address in sorted((selector.addresses or set()) - {f.address for f in functions}):
            yield f"there is no PCI device at {address}"
        if not wanted:
            is_named = selector.device_ids or selector.addresses
            yield f"no {'PCI device' if is_named else 'GPU or accelerator'} matches its 'vfio' keys"

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        return [
            name for member in unit.detail.members for name in (member.address, member.device_id)
        ]

    def excluded(self, resource: Resource) -> Iterable[str | int]:
        selector: Selector = resource.source
        return selector.exclude

    def describe(self, unit: Unit) -> Facts:
        first: pci.Function = unit.detail.members[0]
        return Facts(
            type="companion" if unit.detail.is_ticket else "vfio",
            attributes={
                "driver": first.driver,
                "pciId": f"0x{first.device_id:04x}",
                "resource.kubernetes.io/pciBusID": first.address,
                "resource.kubernetes.io/pcieRoot": pci.pcie_root(first.devpath),
                "fastdp/iommuGroup": first.iommu_group,
                "fastdp/vgpuType": first.vgpu_type,
            },
            vendors_attributes={
                "deviceID": f"0x{first.device_id:04x}",
                "vendorID": f"0x{first.vendor:04x}",
                "productName": pciids.model(self.config.host, first.vendor, first.device_id),
                "iommuFDEnabled": False,
            },
            product=f"{first.vendor:04x}-{first.device_id:04x}",
            vendor=first.vendor,
            device_id=first.device_id,
            driver=first.driver,
            numa_node=first.numa_node,
        )

    def _functions(self) -> list[pci.Function]:
        """From Ada on, a vGPU is a VF that stays with NVIDIA's driver, which opens it to VFIO."""

        def with_type(function: pci.Function) -> pci.Function:
            if not (function.pf and function.driver == "nvidia"):
                return function
            text = peek(f"{sys}{function.devpath}/nvidia/current_vgpu_type", 16).strip()
            return function._replace(vgpu_type=int(text) if text.isdigit() else 0)

        sys = self.config.host.sys
        return list(map(with_type, pci.functions(sys)))

    def _unit(self, detail: Group) -> Unit:
        host, members, first = self.config.host, detail.members, detail.members[0]
        if (group := first.iommu_group) is None:
            address = first.address
            return Unit(
                _key(address), address, detail, hardware=Hardware(address, defect=_NO_IOMMU)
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
            is_for_vms=True,
            group=owner,
        )
        if not first.is_accelerator:
            hardware = hardware._replace(unwanted=_NOT_A_GPU)
        return Unit(
            key=self._keys[group],
            name=f"group{group}",
            detail=detail,
            nodes=(node,),
            on=tuple(sorted({member.pf for member in members if member.pf})),
            # It does not occupy its addresses. The kernel gives a device to one driver at a time,
            # and a card that has just left its DRM driver is still listed there as lost.
            occupies=(Part.of_node(node, host),),
            hardware=hardware,
        )

    def _defect(self, members: Sequence[pci.Function], node: str) -> str | None:
        if not any(map(is_bound, members)):
            return _not_bound(members[0])
        held = [m for m in members if not is_bound(m) and m.driver not in _HARMLESS_DRIVERS]
        if held:
            names = ", ".join(f"{member.address} ({member.driver})" for member in held)
            return f"a host driver still holds {names}, in the same IOMMU group"
        for path in (node, _CONTROL_NODE):
            if not os.path.exists(self.config.host.local_path(path)):
                return f"{path} is missing"
        return None


def _ticket(card: Unit, resource: str, function: pci.Function) -> Unit:
    """It occupies nothing, since whoever has it cannot open the group.

    Nor is it ever lost with its card, since its holder may have another card.
    """
    hardware = Hardware(
        vendor=card.hardware.vendor,
        dra_name=f"vfio-{dns_label(function.address)}",
        cut_from=card.key,
        is_for_vms=True,
    )
    detail = Group([function], is_ticket=True, cards_defect=card.hardware.defect)
    return Unit(_key(function.address), function.address, detail, resource, hardware=hardware)


def _variable(resource: str) -> str:
    return f"PCI_RESOURCE_{re.sub('[/.]', '_', resource.upper())}"


def _key(address: str) -> str:
    """Groups are numbered anew at each boot."""
    return f"vfio {address}"


def _not_bound(member: pci.Function) -> str:
    if member.pf and member.driver == "nvidia":
        return f"{member.address} is a VF with no vGPU type"
    return f"{member.address} is bound to {member.driver or 'no driver'}, not to vfio-pci"
