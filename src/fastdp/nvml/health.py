"""Reads how one GPU is. It judges nothing."""

from ctypes import byref
from typing import Any

import pynvml as nvml

from fastdp.nvml.calls import ABSENT, LOST, Handle, ask, field, optional
from fastdp.nvml.records import Fabric, Health


def read(handle: Handle) -> Health:
    optional(nvml.nvmlDeviceGetMemoryInfo, handle)  # Every driver fails this for a lost GPU.
    uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    # GPUs before Ampere retire pages, and later ones remap rows.
    retiring = ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    *_, pending, failed = ask(nvml.nvmlDeviceGetRemappedRows, handle) or (retiring, None)
    return Health(
        recovery=field(handle, nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
        uncorrected_errors=ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=None if failed is None else bool(failed),
        fabric=_fabric(handle),
        degrees=ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
        memory_degrees=field(handle, nvml.NVML_FI_DEV_MEMORY_TEMP),
    )


def _fabric(handle: Handle) -> Fabric | None:
    for function, info in (
        (nvml.nvmlDeviceGetGpuFabricInfoV, nvml.c_nvmlGpuFabricInfo_v2_t()),
        (nvml.nvmlDeviceGetGpuFabricInfo, nvml.c_nvmlGpuFabricInfo_t()),
    ):
        try:
            function(handle, byref(info))
        except nvml.NVMLError as error:
            if error.value in LOST:
                raise
            if error.value == nvml.NVML_ERROR_NOT_READY:
                return Fabric(nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
            if error.value in (*ABSENT, nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
                continue
            return None
        if info.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            return Fabric(info.state)
        if info.status:
            return Fabric(info.state, str(nvml.NVMLError(info.status)))
        return Fabric(info.state, None, getattr(info, "healthMask", 0), _clique(info))
    return Fabric(nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED)


def _clique(info: Any) -> str | None:
    cluster = bytes(info.clusterUuid)
    groups = cluster[:4], cluster[4:6], cluster[6:8], cluster[8:10], cluster[10:]
    return f"{'-'.join(each.hex() for each in groups)}.{info.cliqueId}" if any(cluster) else None
