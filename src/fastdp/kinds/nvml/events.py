"""Hears the XIDs of one initialisation of NVML."""

import ctypes
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

import pynvml as nvml

from fastdp.kinds.nvml.calls import TIMEOUT, optional
from fastdp.kinds.nvml.probe import Handle
from fastdp.runtime.calls import Call
from fastdp.runtime.latency import note_event
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

_WAIT = 0.5  # Seconds. Nothing can interrupt NVML's wait, so closing takes up to this long.


class Xid(NamedTuple):
    uuid: str
    number: int
    gpu_instance: int  # This and the next are all ones unless MIG confines the error.
    compute_instance: int


class Events:
    """NVML queues events from `register` on, and they are delivered from `listen` on."""

    def __init__(self) -> None:
        self._set = optional(nvml.nvmlEventSetCreate)
        self._uuids: dict[int, str] = {}  # A GPU that has just failed cannot be asked for its UUID.
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._listener: Call[None] | None = None

    def register(self, handle: Handle, uuid: str) -> None:
        """A GPU that cannot be registered is still offered, since it is polled too."""
        try:
            self._register(handle, uuid)
        except nvml.NVMLError as error:
            log.warning("cannot hear the XIDs of %s: %s; its other checks still apply", uuid, error)

    def _register(self, handle: Handle, uuid: str) -> None:
        wanted = nvml.nvmlEventTypeXidCriticalError
        if self._set and (optional(nvml.nvmlDeviceGetSupportedEventTypes, handle) or 0) & wanted:
            self._uuids[_identity(handle)] = uuid
            nvml.nvmlDeviceRegisterEvents(handle, wanted, self._set)
        else:
            log.warning("the driver reports no XIDs for %s; its other checks still apply", uuid)

    def listen(self, on_xid: Callable[[Xid], None]) -> None:
        """Starts the thread once. A later call raises whatever has killed that thread."""
        with self._lock:
            if not self._listener and self._set and not self._closed.is_set():
                self._listener = Call(lambda: self._listen(on_xid), TIMEOUT)
        if self._listener and self._listener.done():
            self._listener.result()

    def stop(self) -> None:
        with self._lock:
            self._closed.set()

    def close(self) -> None:
        """The set is left to NVML if a wait on it is stuck."""
        self.stop()
        try:
            if self._listener:
                self._listener.result(TIMEOUT)
            if self._set:
                nvml.nvmlEventSetFree(self._set)
        except (TimeoutError, nvml.NVMLError) as error:
            log.debug("cannot free NVML's event set: %r", error)

    def _listen(self, on_xid: Callable[[Xid], None]) -> None:
        problem = WarnOnce(log)
        while not self._closed.is_set():
            try:
                event = nvml.nvmlEventSetWait_v2(self._set, int(_WAIT * 1000))
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:  # The polls find the GPU at fault.
                    problem.warn(f"cannot wait for XIDs: {error}")
                    self._closed.wait(_WAIT)
                continue
            note_event()
            if event.device and (uuid := self._uuids.get(_identity(event.device))):
                on_xid(Xid(uuid, event.eventData, event.gpuInstanceId, event.computeInstanceId))
            else:
                log.warning("XID %d came for no GPU that is known", event.eventData)


def _identity(handle: Handle) -> int:
    return ctypes.addressof(handle.contents)
