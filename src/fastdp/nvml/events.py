"""Hears XIDs."""

import ctypes
import os
import struct
import threading
import time

import pynvml as nvml

from fastdp.nvml.calls import Handle, optional
from fastdp.nvml.records import LIBRARY

_WAIT = 0.5  # Seconds. A GPU that is registered during a wait may be heard only in the next one.
_UUID = struct.Struct("96p")  # The start of an XID_MESSAGE.
_NO_UUID = _UUID.pack(b"")


class Events:
    def __init__(self, pipe: int) -> None:
        self._set, self._pipe = optional(nvml.nvmlEventSetCreate), pipe
        # By handle, since a GPU that has just failed cannot be asked for its UUID.
        self._uuids: dict[int | None, bytes] = {}
        if self._set:
            threading.Thread(target=self._listen, daemon=True).start()

    def register(self, handle: Handle, uuid: str) -> str | None:
        """Returns why the GPU's XIDs cannot be heard, if they cannot."""
        wanted = nvml.nvmlEventTypeXidCriticalError
        try:
            if not (self._set and nvml.nvmlDeviceGetSupportedEventTypes(handle) & wanted):
                return "the driver reports none"
            self._uuids[ctypes.addressof(handle.contents)] = _UUID.pack(uuid.encode())
            nvml.nvmlDeviceRegisterEvents(handle, wanted, self._set)
        except nvml.NVMLError as error:
            return str(error)
        return None

    def _listen(self) -> None:
        """It bypasses pynvml, since each step is slow in a thread that has just woken."""
        wait, event = ctypes.CDLL(LIBRARY).nvmlEventSetWait_v2, nvml.c_nvmlEventData_t()
        into, device = ctypes.byref(event), ctypes.c_void_p.from_buffer(event)
        while True:
            if not (status := wait(self._set, into, int(_WAIT * 1000))):
                os.write(self._pipe, self._uuids.get(device.value, _NO_UUID) + event)
            elif status != nvml.NVML_ERROR_TIMEOUT:  # The polls find the GPU at fault.
                time.sleep(_WAIT)
