"""Reads one GPU from NVML and sysfs. Any function here may hang, or raise NVMLError."""

import os
import re
import uuid
from collections.abc import Iterator
from ctypes import byref
from typing import Any

import pynvml as nvml

from fastdp.host import Host
from fastdp.host.files import read_attribute
from fastdp.kinds.nvml.calls import optional
from fastdp.kinds.nvml.records import Gpu, Slice
from fastdp.parsing import values

Handle = Any
Bindings = dict[str, tuple[int, ...]]

_DRIVER = "bus/pci/drivers/nvidia"


def bindings(host: Host) -> Bindings:
    """For each address that the driver is bound to, a value that changes with each binding.

    The driver's nodes outlive a rebind, but its link to the device in sysfs is made again.
    """
    try:
        with os.scandir(f"{host.sys}/{_DRIVER}") as entries:
            return {each.name: (each.inode(),) for each in entries if ":" in each.name}
    except FileNotFoundError:
        return {}


def read_gpu(handle: Handle, index: int, host: Host, bound: Bindings) -> Gpu:
    """What stays the same for as long as NVML is initialised."""
    pci = nvml.nvmlDeviceGetPciInfo(handle)
    address = values.address(pci.busId)
    capability = optional(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    device = os.path.realpath(f"{host.sys}/bus/pci/devices/{address}")
    numa_node, pci_class = (
        read_attribute(f"{device}/{name}", 16).strip() for name in ("numa_node", "class")
    )
    return Gpu(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        number=index,
        nvml_index=index,
        minor=nvml.nvmlDeviceGetMinorNumber(handle),
        address=address,
        product=nvml.nvmlDeviceGetName(handle),
        device_id=pci.pciDeviceId >> 16,
        memory=_memory(handle),
        capability=capability and tuple(capability),
        driver_version=nvml.nvmlSystemGetDriverVersion(),
        cuda_version=optional(nvml.nvmlSystemGetCudaDriverVersion),
        nvlinks=tuple(_nvlinks(handle)),
        devpath=device.removeprefix(os.path.realpath(host.sys)),
        binding=bound.get(address, ()),
        numa_node=int(numa_node) if numa_node.isdigit() else None,
        pci_class=int(pci_class, 16) >> 8 if pci_class else None,
    )


def refresh(gpu: Gpu, handle: Handle, host: Host) -> Gpu:
    """Adds what can change while the driver runs."""
    mode = optional(nvml.nvmlDeviceGetMigMode, handle)
    enabled = mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE
    slices = tuple(_slices(handle, gpu.minor, host)) if enabled else ()
    return gpu._replace(clique=_clique(handle), mig_enabled=enabled, slices=slices)


def _memory(handle: Handle) -> int | None:
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    return memory.total if memory else None


def _nvlinks(handle: Handle) -> Iterator[str]:
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        active = optional(nvml.nvmlDeviceGetNvLinkState, handle, link)
        if active and (far := optional(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
            yield f"{far.domain:04x}:{far.bus:02x}:{far.device:02x}.0"


def _clique(handle: Handle) -> str | None:
    fabric = nvml.c_nvmlGpuFabricInfo_t()
    optional(nvml.nvmlDeviceGetGpuFabricInfo, handle, byref(fabric))
    cluster = uuid.UUID(bytes=bytes(fabric)[:16])
    joined = fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    return f"{cluster}.{fabric.cliqueId}" if joined and cluster.int else None


def _slices(parent: Handle, minor: int, host: Host) -> Iterator[Slice]:
    capabilities = _capabilities(minor, host)
    for index in range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        handle = optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index)
        # A slice's name is its GPU's, followed by "MIG 1g.10gb".
        if not handle or not (named := re.search(r"MIG (\S+)$", nvml.nvmlDeviceGetName(handle))):
            continue
        gi = nvml.nvmlDeviceGetGpuInstanceId(handle)
        ci = nvml.nvmlDeviceGetComputeInstanceId(handle)
        nodes = [capabilities.get(name) for name in (f"gi{gi}", f"gi{gi}/ci{ci}")]
        yield Slice(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            number=index,
            profile=named[1],
            gpu_instance=gi,
            compute_instance=ci,
            memory=_memory(handle),
            capabilities=tuple(filter(None, nodes)),
        )


def _capabilities(minor: int, host: Host) -> dict[str, str]:
    """The node that grants each of a GPU's instances, from lines like `gpu0/gi1/ci0/access 13`."""
    try:
        with open(f"{host.prefix}/proc/driver/nvidia-caps/mig-minors") as file:
            found = re.findall(rf"^gpu{minor}/(\S+)/access (\d+)$", file.read(), re.MULTILINE)
    except FileNotFoundError:
        return {}
    return {name: f"nvidia-caps/nvidia-cap{number}" for name, number in found}
