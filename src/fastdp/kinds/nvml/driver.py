"""Loads and initialises NVML, again when the driver's GPUs change, and lists those GPUs."""

import contextlib
import ctypes
import glob
import itertools
import logging
import os
from collections import defaultdict
from functools import partial

import pynvml as nvml

from fastdp.host import Host
from fastdp.kinds.nvml import probe
from fastdp.kinds.nvml.calls import TIMEOUT
from fastdp.kinds.nvml.events import Events
from fastdp.kinds.nvml.records import Gpu
from fastdp.model import Error
from fastdp.runtime.calls import Calls
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

_LIBRARY = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = ("usr/lib64", "usr/lib/*-linux-gnu", "usr/lib", "lib64", "lib/*-linux-gnu")


class Driver:
    """One thread at a time calls `look`. Any thread may read the attributes."""

    def __init__(self, host: Host, root: str, *, optional: bool) -> None:
        """With `optional`, the library is not looked for until the driver has a GPU."""
        self.calls = Calls(TIMEOUT)
        self.events: Events | None = None  # None until NVML is initialised.
        self.problem: str | None = None  # Why the last look failed.
        # By UUID, for this initialisation. NVML's own search by UUID fails if any GPU is lost.
        self.handles: dict[str, probe.Handle] = {}
        self._host, self._root, self._optional = host, root, optional
        self._bound: probe.Bindings = {}  # As of the initialisation.
        self._gpus: dict[int, Gpu] = {}  # By NVML's index.
        self._numbers: dict[str, int] = {}  # By address. No entry is ever changed or removed.
        self._matched = False  # The loaded library has not always been the wrong version.
        self._stale: tuple[int, ...] | None = None  # The library's file at the first mismatch.
        self._warnings: defaultdict[int, WarnOnce] = defaultdict(lambda: WarnOnce(log))

    def look(self) -> list[Gpu]:
        """May hang. A GPU that does not answer keeps its last record, for as long as it is bound.

        Raises Error if only a new process can go on, as when the driver has been upgraded.
        """
        bound = self._bound
        try:
            bound = probe.bindings(self._host)
            if self._optional and not (bound or self.events):
                self.problem = None
                return []
            # NVML finds GPUs only when it is initialised, and may not be shut down during a call.
            if self.events and (bound != self._bound or self.problem):
                if self.calls.finish():
                    self._shut_down(self.events)
                elif new := sorted(bound.items() - self._bound.items()):
                    # The next process starts with these bindings, so it does not exit for them.
                    raise Error(
                        f"a call into NVML is stuck: exiting to find the GPU at {new[0][0]}"
                    )
            self._read_all(self.events or self._initialise(bound))
            self.problem = None
        except OSError as error:  # This says nothing about GPUs that NVML already has.
            self.problem = self.problem if self.events else f"{error.filename}: {error.strerror}"
        except nvml.NVMLError as error:
            self.problem = self._explain(error)
        gpus = [gpu for _, gpu in sorted(self._gpus.copy().items())]
        return [self._numbered(gpu) for gpu in gpus if gpu.binding == bound.get(gpu.address, ())]

    def _numbered(self, gpu: Gpu) -> Gpu:
        """NVML renumbers after an unbind, which must not move a held GPU to another resource."""
        if gpu.address not in self._numbers:
            free = (n for n in itertools.count(gpu.nvml_index) if n not in self._numbers.values())
            self._numbers[gpu.address] = next(free)
        return gpu._replace(number=self._numbers[gpu.address])

    def _initialise(self, bound: probe.Bindings) -> Events:
        for folder in _LIBRARY_FOLDERS if self._root != "/" else ():
            for path in glob.glob(f"{glob.escape(self._root)}/{folder}/{_LIBRARY}"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(path)  # Loading it by name then finds this copy.
        nvml.nvmlInit()
        self._matched = True
        try:
            self.events = Events()
        except nvml.NVMLError:
            nvml.nvmlShutdown()
            raise
        self._bound, self._gpus = bound, {}
        return self.events

    def _shut_down(self, events: Events) -> None:
        self.events, self.handles = None, {}
        events.close()
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()

    def _read_all(self, events: Events) -> None:
        indexes = range(nvml.nvmlDeviceGetCount())
        calls = [self.calls.start(index, partial(self._read, index, events)) for index in indexes]
        for index, call in enumerate(calls):
            try:
                call.answer()
                self._warnings[index].clear()
            except (nvml.NVMLError, OSError) as error:
                self._warnings[index].warn(f"NVML cannot read the GPU of index {index}: {error}")

    def _read(self, index: int, events: Events) -> None:
        handle, gpu = nvml.nvmlDeviceGetHandleByIndex(index), self._gpus.get(index)
        if not gpu:
            gpu = probe.read_gpu(handle, index, self._host, self._bound)
            events.register(handle, gpu.uuid)
            self.handles[gpu.uuid] = handle
        self._gpus[index] = probe.refresh(gpu, handle, self._host)

    def _explain(self, error: nvml.NVMLError) -> str:
        if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return (
                f"cannot load {_LIBRARY}: run fastdp with NVIDIA's container runtime, or say where "
                "the driver is with --nvidia-driver-root"
            )
        if error.value != nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            self._matched = True
            return f"cannot use NVML: {error}"
        if self._matched:
            raise Error("NVIDIA's driver has changed its version: exiting to load its new library")
        file = _library_file()
        if self._stale is None:
            self._stale = file
        elif file and file != self._stale:
            raise Error(f"{_LIBRARY} has been replaced: exiting to load its new version")
        return f"{_LIBRARY} and NVIDIA's kernel module have different versions"


def _library_file() -> tuple[int, ...]:
    """Identifies the file that is now at the loaded library's path. Empty if there is none."""
    info = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the path that was loaded.
    try:
        ctypes.CDLL(None).dladdr(ctypes.CDLL(_LIBRARY).nvmlShutdown, info)
        found = os.stat(info[0] or b"")
    except OSError:
        return ()
    return found.st_ino, found.st_mtime_ns
