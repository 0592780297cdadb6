"""Hears XIDs."""

import ctypes
import threading
import time
from collections.abc import Callable

import pynvml as nvml

from fastdp.nvml.calls import Handle, optional

_WAIT = 0.5  # Seconds. A GPU that is registered during a wait may be heard only in the next one.


class Events:
    def __init__(self, send: Callable[[object], object]) -> None:
        """`send` gets the fields of each Xid."""
        self._set, self._send = optional(nvml.nvmlEventSetCreate), send
        self._uuids: dict[int, str] = {}  # A GPU that has just failed cannot be asked for its UUID.
        if self._set:
            threading.Thread(target=self._listen, daemon=True).start()

    def register(self, handle: Handle, uuid: str) -> str | None:
        """Returns why the GPU's XIDs cannot be heard, if they cannot."""
        wanted = nvml.nvmlEventTypeXidCriticalError
        try:
            if not (self._set and nvml.nvmlDeviceGetSupportedEventTypes(handle) & wanted):
                return "the driver reports none"
            self._uuids[ctypes.addressof(handle.contents)] = uuid
            nvml.nvmlDeviceRegisterEvents(handle, wanted, self._set)
        except nvml.NVMLError as error:
            return str(error)
        return None

    def _listen(self) -> None:
        while True:
            try:
                event = nvml.nvmlEventSetWait_v2(self._set, int(_WAIT * 1000))
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:  # The polls find the GPU at fault.
                    time.sleep(_WAIT)
                continue
            device = event.device
            uuid = self._uuids.get(ctypes.addressof(device.contents), "") if device else ""
            self._send((uuid, event.eventData, event.gpuInstanceId, event.computeInstanceId))
