"""The process itself. Each call has a thread, so that one GPU that hangs delays no other."""

import ctypes
import errno
import os
import pickle
import sys
import threading
from typing import TYPE_CHECKING

import pynvml as nvml

from fastdp.nvml import health, probe, telemetry, usage
from fastdp.nvml.calls import LOST, Handle
from fastdp.nvml.events import Events
from fastdp.nvml.records import LIBRARY, Failure, Gpu, Health, Layout, Process
from fastdp.telemetry import Telemetry

if TYPE_CHECKING:
    from fastdp.nvml.mig import Divider


class Server:
    """The daemon calls its public methods by name."""

    def __init__(self) -> None:
        self._out, self._sending = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # Whatever the library prints must stay out of our replies.
        # By index. NVML's own search by UUID fails if any GPU is lost.
        self._gpus: dict[int, tuple[Handle, Gpu]] = {}
        self._deaf: dict[int, str | None] = {}
        self._dividers: dict[str, Divider] = {}  # By UUID.

    def serve(self) -> None:
        try:
            while True:
                request = pickle.load(sys.stdin.buffer)
                threading.Thread(target=self._answer, args=request).start()
        finally:
            os._exit(0)  # The daemon has gone, and a stuck call must not keep us here.

    def start(self, library: str) -> None:
        try:
            ctypes.CDLL(library)  # Loading it by name then finds this copy.
        except OSError as error:
            raise Failure(f"cannot load {LIBRARY}: {error}") from None
        try:
            nvml.nvmlInit()
        except nvml.NVMLError_LibRmVersionMismatch:
            problem = f"{LIBRARY} and NVIDIA's kernel module have different versions"
            raise Failure(f"{problem}: reload the module, or reboot") from None
        except nvml.NVMLError as error:
            raise Failure(f"cannot use NVML: {error}{_lack_of_rights()}") from None
        self._events = Events(int(sys.argv[1]))

    def count(self) -> int:
        return int(nvml.nvmlDeviceGetCount())

    def read(self, index: int) -> tuple[Gpu, Health, str | None]:
        """Also says why the GPU's XIDs cannot be heard, if they cannot."""
        if index not in self._gpus:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            self._gpus[index] = handle, probe.read_gpu(handle, index)
        handle, gpu = self._gpus[index]
        if self._deaf.get(index, "not tried"):
            self._deaf[index] = self._events.register(handle, gpu.uuid)
        state = health.read(handle)
        gpu = gpu._replace(clique=state.fabric.clique if state.fabric else None)
        return probe.with_layout(gpu, handle), state, self._deaf[index]

    def usage(self, uuid: str, since: float) -> list[Process]:
        return usage.read(self._find(uuid)[0], since)

    def telemetry(self, uuid: str) -> Telemetry:
        return telemetry.read(self._find(uuid)[0])

    def mig(self, request: tuple[str, str, tuple[int, ...]]) -> Layout:
        """Takes a UUID, a method of Divider and its arguments. Only equal requests are joined."""
        from fastdp.nvml.mig import Divider

        uuid, method, arguments = request
        if uuid not in self._dividers:
            self._dividers.setdefault(uuid, Divider(*self._find(uuid)))
        return self._dividers[uuid].run(method, arguments)

    def compute_mode(self, uuid: str, new: int | None) -> int:
        """Returns the one that it had."""
        handle = self._find(uuid)[0]
        old = int(nvml.nvmlDeviceGetComputeMode(handle))
        if new not in (None, old):
            nvml.nvmlDeviceSetComputeMode(handle, new)
        return old

    def _find(self, uuid: str) -> tuple[Handle, Gpu]:
        for handle, gpu in self._gpus.copy().values():
            if gpu.uuid == uuid:
                return handle, gpu
        raise Failure(f"NVML has not read {uuid}")

    def _answer(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            result = getattr(self, method)(*arguments)
        except nvml.NVMLError as error:
            result = Failure(str(error), error.value in LOST)
        except Exception as error:
            result = error if isinstance(error, Failure) else Failure(repr(error))
        message = pickle.dumps((number, result))
        with self._sending:
            try:
                self._out.write(message)
                self._out.flush()
            except BrokenPipeError:
                os._exit(0)


def _lack_of_rights() -> str:
    """NVML's own errors do not tell a pod without rights from a node without a driver."""
    try:
        os.close(os.open("/dev/nvidiactl", os.O_RDWR))
    except OSError as error:
        is_hidden = error.errno == errno.ENOENT and os.path.exists("/sys/module/nvidia")
        if is_hidden or isinstance(error, PermissionError):
            return "; to open /dev/nvidiactl, the pod must be privileged or have NVIDIA's runtime"
    return ""


Server().serve()
