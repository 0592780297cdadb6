"""Reads one GPU's sensors."""

import pynvml as nvml

from fastdp.nvml.calls import Handle, ask, field
from fastdp.telemetry import Telemetry, known, scaled

_THROTTLES = {
    "power": nvml.nvmlClocksEventReasonSwPowerCap | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "thermal": nvml.nvmlClocksEventReasonSwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwThermalSlowdown,
}


def read(handle: Handle) -> Telemetry:
    rates = ask(nvml.nvmlDeviceGetUtilizationRates, handle)  # A GPU in MIG mode has none.
    encoder, _ = ask(nvml.nvmlDeviceGetEncoderUtilization, handle) or (None, 0)
    decoder, _ = ask(nvml.nvmlDeviceGetDecoderUtilization, handle) or (None, 0)
    # The first version counts what the driver reserves for itself as used.
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, handle)

    def hertz(clock: int) -> float | None:
        return scaled(ask(nvml.nvmlDeviceGetClockInfo, handle, clock), 1e6)

    def errors(kind: int) -> int | None:
        count: int | None = ask(
            nvml.nvmlDeviceGetTotalEccErrors, handle, kind, nvml.NVML_VOLATILE_ECC
        )
        return count

    return Telemetry(
        utilization=scaled(rates and rates.gpu, 0.01),
        engines=known(
            memory=scaled(rates and rates.memory, 0.01),
            encoder=scaled(encoder, 0.01),
            decoder=scaled(decoder, 0.01),
        ),
        memory_used_bytes=memory and memory.used,
        memory_total_bytes=memory and memory.total,
        temperature_celsius=known(
            gpu=ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            # A GPU without this sensor may answer 0.
            memory=field(handle, nvml.NVML_FI_DEV_MEMORY_TEMP) or None,
        ),
        power_watts=scaled(ask(nvml.nvmlDeviceGetPowerUsage, handle), 1e-3),
        energy_joules=scaled(ask(nvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1e-3),
        clock_hertz=known(graphics=hertz(nvml.NVML_CLOCK_SM), memory=hertz(nvml.NVML_CLOCK_MEM)),
        throttled=_throttled(handle),
        memory_errors=known(
            corrected=errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            uncorrected=errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ),
    )


def _throttled(handle: Handle) -> dict[str, bool]:
    reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # Older drivers have it under this name.
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return {} if reasons is None else {why: bool(reasons & b) for why, b in _THROTTLES.items()}
