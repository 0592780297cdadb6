"""`fastdp mps`: runs each control daemon that is wanted, and looks after its GPUs' compute mode."""

import contextlib
import logging
import signal
import threading
from time import monotonic

from fastdp.host import Host
from fastdp.host.locks import locked
from fastdp.kinds.nvidia import roots
from fastdp.kinds.nvidia.mps import modes
from fastdp.kinds.nvidia.mps.board import Board, Daemon, Running
from fastdp.kinds.nvidia.mps.control import Control, remove_folders
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.roots import Root
from fastdp.model import Error
from fastdp.nvml.client import Nvml
from fastdp.nvml.records import LIBRARY, Failure, Gpu
from fastdp.runtime.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

_POLL, _FIRST_RETRY, _LAST_RETRY, _NVML_START = 0.1, 0.5, 30.0, 60.0  # Seconds.


def run(state_dir: str, host: Host) -> None:
    """Until a signal comes. A second one waits for the first to end."""
    board, stopped = Board(state_dir, host), threading.Event()
    with locked(board.running_in):
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: stopped.set())
        tender = _Tender(board, host)
        with locked(board.folder):
            log.info("running the MPS control daemons that fastdp asks for")
            while not stopped.wait(_POLL):
                tender.tend()
        tender.leave()


class _Tender:
    """Each daemon has a thread that reports its end, since the main one may be waiting for NVML."""

    def __init__(self, board: Board, host: Host) -> None:
        self._board, self._host, self._lock = board, host, threading.RLock()
        self._running: dict[Daemon, Running] = {}  # As posted.
        self._controls: dict[Daemon, Control] = {}
        self._retries: dict[Daemon, tuple[float, float]] = {}  # The last wait, and when it ends.
        self._nvml: tuple[Nvml, Root, dict[str, Gpu]] | None = None
        for each in board.running().values():  # Those daemons ended with our predecessor.
            self._post(each._replace(is_ready=False, problem=""))

    def tend(self) -> None:
        # Nobody may find ready what is about to stop.
        with locked(self._board.wanted_in), self._lock:
            wanted = self._board.wanted()
            unwanted = [daemon for daemon in self._running if daemon not in wanted]
            for daemon in unwanted:
                self._post(self._running[daemon]._replace(is_ready=False))
        for daemon in [key for key, each in self._controls.copy().items() if each.is_outdated()]:
            self._fail(daemon, "its MPS control daemon restarts, since the driver was loaded again")
            self._end(daemon)
        for daemon in filter(self._is_due, unwanted):
            self._stop(daemon, for_good=True)
        for daemon in filter(self._is_due, wanted.keys() - self._controls.keys()):
            others = (each for other, each in self._running.copy().items() if other != daemon)
            if all(each.modes.keys().isdisjoint(daemon.gpus) for each in others):
                self._start(daemon, wanted[daemon])
        self._close_nvml()

    def leave(self) -> None:
        wanted = self._board.wanted()
        for daemon in list(self._running):
            self._stop(daemon, for_good=daemon not in wanted)
        self._close_nvml()

    def _start(self, daemon: Daemon, driver_root: str) -> None:
        running = self._running.get(daemon, Running(daemon, ""))._replace(driver_root=driver_root)
        self._post(running)
        try:
            nvml, root, gpus = self._open_nvml(driver_root)
            found = {uuid: modes.swap(nvml, uuid, None) for uuid in daemon.gpus}
            self._post(running := running._replace(modes={**found, **running.modes}))
            for uuid in daemon.gpus:
                modes.swap(nvml, uuid, modes.EXCLUSIVE_PROCESS)
            control = Control(daemon, self._host, root, [gpus[uuid] for uuid in daemon.gpus])
        except (Error, Failure, OSError) as error:
            self._fail(daemon, f"its MPS control daemon cannot start: {error}")
            return
        self._controls[daemon] = control
        self._retries.pop(daemon, None)
        self._post(running._replace(is_ready=True, problem=""))
        threading.Thread(target=self._await_end, args=[daemon, control], daemon=True).start()
        log.info("started %s for %s", daemon.name, ", ".join(daemon.gpus))

    def _await_end(self, daemon: Daemon, control: Control) -> None:
        status = control.process.wait()
        with self._lock:
            if self._controls.get(daemon) is control:
                self._fail(daemon, f"its MPS control daemon has ended ({status})")
                self._end(daemon)

    def _end(self, daemon: Daemon) -> None:
        with self._lock:
            control = self._controls.pop(daemon, None)
        if control:
            control.stop()

    def _stop(self, daemon: Daemon, *, for_good: bool) -> None:
        self._end(daemon)
        running = self._running[daemon]._replace(is_ready=False)
        try:
            if left := running.modes:
                left = modes.restore(self._open_nvml(running.driver_root)[0], left)
            self._post(running._replace(modes=left))
            if left:
                raise Error("NVML cannot give the compute mode back")
            if for_good:
                remove_folders(daemon)
                self._board.forget(self._running.pop(daemon).daemon)
                self._retries.pop(daemon, None)
            log.info("stopped %s", daemon.name)
        except (Error, Failure, OSError) as error:
            self._fail(daemon, f"its MPS setup cannot be undone: {error}")

    def _fail(self, daemon: Daemon, problem: str) -> None:
        with self._lock:
            if problem != self._running[daemon].problem:
                log.warning("%s: %s", ", ".join(daemon.gpus), problem)
            self._post(self._running[daemon]._replace(is_ready=False, problem=problem))
            wait = min(2 * self._retries.get(daemon, (_FIRST_RETRY / 2, 0))[0], _LAST_RETRY)
            self._retries[daemon] = wait, monotonic() + wait

    def _is_due(self, daemon: Daemon) -> bool:
        return self._retries.get(daemon, (0, 0))[1] <= monotonic()

    def _post(self, running: Running) -> None:
        with self._lock:
            if running != self._running.get(running.daemon):
                self._board.post(running)
                self._running[running.daemon] = running

    def _open_nvml(self, driver_root: str) -> tuple[Nvml, Root, dict[str, Gpu]]:
        """It is closed after each round, since it would be in the way of a reset or an upgrade."""
        if not self._nvml:
            root = roots.driver_root(self._host, Options(nvidia_driver_root=driver_root))
            library = root.local + found if (found := root.library()) else LIBRARY
            self._nvml = nvml, _, gpus = Nvml(library, lambda *_: None, lambda: None), root, {}
            nvml.started.answer(_NVML_START)
            for reply in [nvml.call("read", n) for n in range(nvml.call("count").answer())]:
                with contextlib.suppress(Failure):  # Another GPU's fault must not stop this one.
                    gpu = reply.answer()[0]
                    gpus[gpu.uuid] = gpu
        return self._nvml

    def _close_nvml(self) -> None:
        if self._nvml:
            self._nvml[0].close()
        self._nvml = None
