"""The polled health of a GPU or a slice."""

import contextlib
import os

import pynvml as nvml

from fastdp.host import pci
from fastdp.inventory.verdicts import Readings
from fastdp.kinds.nvml.calls import optional
from fastdp.kinds.nvml.driver import Driver
from fastdp.kinds.nvml.probe import Handle
from fastdp.kinds.nvml.records import Member
from fastdp.settings import HealthConfig

_RECOVERY_ACTIONS = {
    1: "a reset of the GPU",
    2: "a reboot of the node",
    3: "its peer-to-peer traffic to be drained",
    4: "the GPU to be drained and reset",
    5: "a recovery of the IMEX domain",
    6: "a reset of its bus",
    7: "a reboot of the system",
}


class Sensors:
    def __init__(self, member: Member, driver: Driver, sys: str, config: HealthConfig) -> None:
        self._member, self._driver, self._config = member, driver, config
        self._device = sys + member.gpu.devpath
        self._bus_fault: str | None = None

    def read(self) -> Readings:
        readings = self._ask_driver()
        if self._member.slice:  # Its GPU's faults reach it anyway.
            return {"xid": None} if "xid" in readings else {}
        with contextlib.suppress(OSError):  # The last verdict then stands.
            if "bus" not in self._config.disabled and not self._may_sleep_on():
                is_vf = os.path.islink(f"{self._device}/physfn")
                readings["bus"] = self._bus_fault = pci.bus_fault(self._device, is_vf=is_vf)
        return readings

    def _may_sleep_on(self) -> bool:
        """Only a healthy GPU is left to sleep, since nothing but a read can end a bus fault."""
        return not self._bus_fault and pci.is_asleep(self._device)

    def _ask_driver(self) -> Readings:
        if problem := self._driver.problem:
            return {"nvml": problem}
        if not self._driver.events:  # NVML is being initialised again.
            return {}
        try:
            return self._driver.calls.start(("health", self._member.uuid), self._ask).answer()
        except (nvml.NVMLError, TimeoutError) as error:
            return {"nvml": f"NVML cannot reach it: {error}"} if self._driver.events else {}

    def _ask(self) -> Readings:
        if not (handle := self._driver.handles.get(self._member.gpu.uuid)):
            return {}  # NVML has been initialised again, and has not read this GPU yet.
        optional(nvml.nvmlDeviceGetMemoryInfo, handle)  # Every driver fails this for a lost GPU.
        readings: Readings = {"nvml": None}
        if action := _field(handle, nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION):
            what = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
            if "recovery" not in self._config.disabled:
                readings["recovery"] = f"the driver asks for {what}"
        elif action == nvml.NVML_GPU_RECOVERY_ACTION_NONE:
            readings |= {"recovery": None, "xid": None}
        if "temperature" not in self._config.disabled:
            readings["temperature"] = self._too_hot(handle)
        return readings

    def _too_hot(self, handle: Handle) -> str | None:
        config = self._config
        core = optional(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
        for name, degrees, limit in (
            ("the GPU", core, config.gpu_temp_limit),
            ("its memory", _field(handle, nvml.NVML_FI_DEV_MEMORY_TEMP), config.memory_temp_limit),
        ):
            if degrees and degrees > limit:
                return f"{name} reached {degrees} C, above the limit of {limit} C"
        return None


def _field(handle: Handle, field: int) -> int | None:
    """None if the driver is too old to have it."""
    found = optional(nvml.nvmlDeviceGetFieldValues, handle, [field])
    return found[0].value.uiVal if found and found[0].nvmlReturn == nvml.NVML_SUCCESS else None
