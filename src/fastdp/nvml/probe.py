"""Reads what one GPU is. Any function here may hang, or raise NVMLError."""

import math
from collections.abc import Iterator

import pynvml as nvml

from fastdp.nvml.calls import ABSENT, Handle, optional
from fastdp.nvml.records import Engines, Gpu, Slice

_SUFFIXES = {  # By the index of a GPU instance's profile.
    **dict.fromkeys((7, 8), "+me"),
    **dict.fromkeys((10, 11, 12, 17), "+gfx"),
    **dict.fromkeys((13, 14), "-me"),
    **dict.fromkeys((15, 16), "+me.all"),
}


def read_gpu(handle: Handle, index: int) -> Gpu:
    """What stays the same for as long as NVML is initialised."""
    pci = nvml.nvmlDeviceGetPciInfo(handle)
    capability = optional(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    mode = optional(nvml.nvmlDeviceGetVirtualizationMode, handle)
    return Gpu(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        index_now=index,
        node=node_of(handle),
        product=nvml.nvmlDeviceGetName(handle),
        address=_address(pci),
        device_id=pci.pciDeviceId >> 16,
        memory=memory.total if memory else None,
        capability=capability and tuple(capability),
        brand=optional(nvml.nvmlDeviceGetBrand, handle) or 0,
        addressing_mode=optional(nvml.nvmlDeviceGetAddressingMode, handle),
        is_virtual=mode == nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        driver_version=nvml.nvmlSystemGetDriverVersion(),
        cuda_version=optional(nvml.nvmlSystemGetCudaDriverVersion),
        nvlinks=tuple(_nvlinks(handle)),
    )


def node_of(handle: Handle) -> str:
    return f"nvidia{nvml.nvmlDeviceGetMinorNumber(handle)}"


def with_layout(gpu: Gpu, handle: Handle) -> Gpu:
    mode = optional(nvml.nvmlDeviceGetMigMode, handle)
    gpu = gpu._replace(mig_enabled=mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    if mode:  # A change of mode may change its number.
        gpu = gpu._replace(node=node_of(handle))
    try:
        return gpu._replace(slices=tuple(_slices(handle, gpu))) if gpu.mig_enabled else gpu
    except nvml.NVMLError_NoPermission:
        return gpu._replace(slices=None)


def _address(pci: nvml.nvmlPciInfo_t) -> str:
    """NVML gives the domain eight digits, and the kernel four."""
    return f"{pci.domain:04x}:{pci.busId.partition(':')[2].lower()}"


def _nvlinks(handle: Handle) -> Iterator[str]:
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        active = optional(nvml.nvmlDeviceGetNvLinkState, handle, link)
        if active and (far := optional(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
            yield f"{far.domain:04x}:{far.bus:02x}:{far.device:02x}.0"


def _slices(parent: Handle, gpu: Gpu) -> Iterator[Slice]:
    indexes = {}  # By a profile's ID, which is not its index.
    for index in _SUFFIXES:
        ask = nvml.nvmlDeviceGetGpuInstanceProfileInfo
        if profile := optional(ask, parent, index, 1, unless=ABSENT):
            indexes[profile.id] = index
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        # A slice can be destroyed between any two calls.
        if piece := optional(_slice, parent, index, gpu, indexes, unless=ABSENT):
            yield piece


def _slice(parent: Handle, index: int, gpu: Gpu, indexes: dict[int, int]) -> Slice:
    handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
    has, gi = nvml.nvmlDeviceGetAttributes(handle), nvml.nvmlDeviceGetGpuInstanceId(handle)
    instance = nvml.nvmlGpuInstanceGetInfo(nvml.nvmlDeviceGetGpuInstanceById(parent, gi))
    whole, own = has.gpuInstanceSliceCount, has.computeInstanceSliceCount
    memory = has.memorySizeMB << 20
    profile = profile_name(gpu, whole, memory, indexes.get(instance.profileId))
    return Slice(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        number=index,
        profile=f"{own}c." * (own != whole) + profile,
        gpu_instance=gi,
        compute_instance=nvml.nvmlDeviceGetComputeInstanceId(handle),
        memory=memory,
        sevenths=(whole, own),
        engines=Engines(
            has.multiprocessorCount,
            has.sharedCopyEngineCount,
            has.sharedDecoderCount,
            has.sharedEncoderCount,
            has.sharedJpegCount,
            has.sharedOfaCount,
        ),
    )


def profile_name(gpu: Gpu, sevenths: int, memory: int, index: int | None) -> str:
    """A profile is named for its eighths of the GPU's memory, with halves rounded up."""
    total = gpu.memory or memory
    gigabytes = (math.ceil(8 * memory / total) * math.ceil(total / 2**30) + 4) // 8
    return f"{sevenths}g.{gigabytes}gb{_SUFFIXES.get(index or 0, '')}"
