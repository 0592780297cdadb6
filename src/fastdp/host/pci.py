"""What sysfs says of any PCI device, whatever its driver. A failed read raises OSError."""

import os
import re
import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from fastdp.host.files import list_folder, read_attribute

_STEP = re.compile(r"pci\w+:.*|[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MEMORY_SPACE = 0x2  # The bit of the command register that lets a device answer at its addresses.
_BARS = struct.Struct("<16x6I")  # The base address registers, which hold those addresses.


class Function(NamedTuple):
    """One PCI function, such as a GPU or its HDMI audio."""

    address: str
    vendor: int
    device_id: int
    pci_class: int
    driver: str | None
    iommu_group: str | None
    numa_node: int | None
    pf: str | None  # The address of a VF's physical function.
    devpath: str  # Below /sys.
    vgpu_type: int = 0  # Set on a VF that NVIDIA's driver has made into a vGPU.

    @property
    def is_accelerator(self) -> bool:
        return _is_accelerator(self.pci_class)

    @property
    def is_gpu(self) -> bool:
        """AMD calls its MI300 a processing accelerator."""
        return self.pci_class >> 16 == 0x03 or (self.vendor, self.pci_class >> 16) == (0x1002, 0x12)


def functions(sys: str) -> list[Function]:
    """All of them, by address. This reads only values that the kernel has cached."""
    folder = f"{sys}/bus/pci/devices"
    return [each for name in list_folder(folder) if (each := _function(sys, f"{folder}/{name}"))]


def gpus(sys: str, but: Container[str] = ()) -> Iterator[Function]:
    """Each GPU or accelerator, whether or not it has a card. Other devices cost one read each."""
    folder = f"{sys}/bus/pci/devices"
    for device in (f"{folder}/{name}" for name in list_folder(folder) if name not in but):
        is_wanted = _is_accelerator(int(read_attribute(f"{device}/class", 32) or b"0", 0))
        if is_wanted and (function := _function(sys, device)):
            yield function


def _is_accelerator(pci_class: int) -> bool:
    """A display controller, a processing accelerator or a co-processor."""
    return pci_class >> 16 in (0x03, 0x12) or pci_class >> 8 == 0x0B40


def ancestry(devpath: str) -> tuple[str, ...]:
    """The PCI root and each bridge above a device, from the top."""
    return tuple(filter(_STEP.fullmatch, devpath.split("/")[:-1]))


def pcie_root(devpath: str) -> str | None:
    """Kubernetes defines it only for a root at the top of /sys/devices, which Hyper-V's is not."""
    return found[1] if (found := re.match(r"/devices/(pci[^/]+)/", devpath)) else None


def is_asleep(device: str) -> bool:
    """Asking this does not wake the device."""
    return read_attribute(f"{device}/power/runtime_status", 256).startswith(b"suspend")


def bus_fault(device: str, *, is_vf: bool) -> str | None:
    """Why the device cannot be reached, if it cannot. This read wakes it, and can block."""
    # A healthy VF's vendor and device ID read as all ones too, but not its status and class.
    size = 12 if is_vf else 6
    config = read_attribute(f"{device}/config", size)
    if config == b"\xff" * size:
        return "it has fallen off the bus"
    # A healthy VF has neither this bit nor BARs of its own.
    if not is_vf and len(config) == size and not config[4] & _MEMORY_SPACE and _lost_bars(device):
        return "its PCI link was reset, and its driver has not set it up again"
    return None


def _lost_bars(device: str) -> bool:
    """After a fatal PCIe error the kernel resets the link, and only a driver can restore them."""
    if read_attribute(f"{device}/enable", 16).strip() in (b"", b"0"):
        return False
    config = read_attribute(f"{device}/config", _BARS.size)
    # The lowest four bits of a BAR are flags.
    return len(config) == _BARS.size and not any(bar >> 4 for bar in _BARS.unpack(config))


def _function(sys: str, device: str) -> Function | None:
    """None if it is being removed."""
    vendor, device_id, numa_node, pci_class = (
        int(read_attribute(f"{device}/{name}", 32) or b"-1", 0)
        for name in ("vendor", "device", "numa_node", "class")
    )
    if pci_class < 0:  # This was read last, so it vouches for the others.
        return None
    return Function(
        os.path.basename(device),
        vendor,
        device_id,
        pci_class,
        driver=link_name(f"{device}/driver"),
        iommu_group=link_name(f"{device}/iommu_group"),
        numa_node=None if numa_node < 0 else numa_node,
        pf=link_name(f"{device}/physfn"),
        devpath=os.path.realpath(device).removeprefix(os.path.realpath(sys)),
    )


def link_name(link: str) -> str | None:
    try:
        return os.path.basename(os.readlink(link))
    except FileNotFoundError:
        return None


def is_vfio(driver: str | None) -> bool:
    """Whether the driver sets a device aside for virtual machines, which is done on purpose."""
    return "vfio" in (driver or "")


def describe_unusable(address: str, driver: str | None) -> str:
    return f"the GPU at {address} {f'is bound to {driver}' if driver else 'has no driver'}"
