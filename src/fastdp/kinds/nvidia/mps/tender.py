"""`fastdp mps`: runs each control daemon that is wanted, and looks after its GPUs' compute mode."""

import contextlib
import logging
import signal
import threading
from time import monotonic

from fastdp.host import Host
from fastdp.host.locks import locked
from fastdp.kinds.nvidia import roots
from fastdp.kinds.nvidia.mps.board import Board, Daemon, Running
from fastdp.kinds.nvidia.mps.control import Control, remove_folders
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.roots import Root
from fastdp.model import Error
from fastdp.nvml.client import Nvml
from fastdp.nvml.records import LIBRARY, Failure, Gpu
from fastdp.runtime.supervisor import STOP_SIGNALS

log = logging.getLogger(__name__)

_EXCLUSIVE_PROCESS = 3  # In this mode, no program can go around the server.
_POLL, _RETRY, _NVML_START = 0.1, 3.0, 60.0  # Seconds.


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
    def __init__(self, board: Board, host: Host) -> None:
        self._board, self._host = board, host
        self._running: dict[Daemon, Running] = {}  # As posted.
        self._controls: dict[Daemon, Control] = {}
        self._retry_at: dict[Daemon, float] = {}
        self._nvml: tuple[Nvml, Root, dict[str, Gpu]] | None = None
        self._driver_root = ""
        for each in board.running().values():  # Those daemons ended with our predecessor.
            self._post(Running(each.daemon, each.modes))

    def tend(self) -> None:
        with locked(self._board.wanted_in):  # Nobody may find ready what is about to stop.
            wanted = self._board.wanted()
            unwanted = [each for daemon, each in self._running.items() if daemon not in wanted]
            for each in unwanted:
                self._post(each._replace(is_ready=False))
        for daemon, control in list(self._controls.items()):
            if daemon in wanted and (status := control.process.poll()) is not None:
                self._fail(daemon, f"its MPS control daemon has ended ({status})", retry=0.5)
                self._controls.pop(daemon).stop()
        for daemon in (each.daemon for each in unwanted if self._is_due(each.daemon)):
            self._stop(daemon, for_good=True)
        for daemon in filter(self._is_due, wanted.keys() - self._controls.keys()):
            others = {uuid for each in self._running.keys() - {daemon} for uuid in each.gpus}
            if others.isdisjoint(daemon.gpus):
                self._driver_root = wanted[daemon]
                self._start(daemon)
        self._close_nvml()

    def leave(self) -> None:
        wanted = self._board.wanted()
        for daemon in list(self._running):
            self._stop(daemon, for_good=daemon not in wanted)
        self._close_nvml()

    def _start(self, daemon: Daemon) -> None:
        running = self._running.get(daemon, Running(daemon))
        try:
            modes = {uuid: self._compute_mode(uuid, None) for uuid in daemon.gpus}
            self._post(running := running._replace(modes={**modes, **running.modes}))
            for uuid in daemon.gpus:
                self._compute_mode(uuid, _EXCLUSIVE_PROCESS)
            _, root, gpus = self._open_nvml()
            version = str(gpus[daemon.gpus[0]].driver_version)
            self._controls[daemon] = Control(daemon, self._host, root, version)
        except (Error, Failure, OSError) as error:
            self._fail(daemon, f"its MPS control daemon cannot start: {error}")
        else:
            self._post(running._replace(is_ready=True, problem=""))
            log.info("started %s for %s", daemon.name, ", ".join(daemon.gpus))

    def _stop(self, daemon: Daemon, *, for_good: bool) -> None:
        if control := self._controls.pop(daemon, None):
            control.stop()
            log.info("stopped %s", daemon.name)
        try:
            for uuid, mode in self._running[daemon].modes.items():
                self._compute_mode(uuid, mode)
            self._post(Running(daemon))
            if for_good:
                remove_folders(daemon)
                self._board.forget(self._running.pop(daemon).daemon)
                self._retry_at.pop(daemon, None)
        except (Error, Failure, OSError) as error:
            self._fail(daemon, f"its MPS setup cannot be undone: {error}")

    def _fail(self, daemon: Daemon, problem: str, retry: float = _RETRY) -> None:
        running = self._running.get(daemon, Running(daemon))
        if problem != running.problem:
            log.warning("%s: %s", ", ".join(daemon.gpus), problem)
        self._post(running._replace(is_ready=False, problem=problem))
        self._retry_at[daemon] = monotonic() + retry

    def _is_due(self, daemon: Daemon) -> bool:
        return self._retry_at.get(daemon, 0) <= monotonic()

    def _post(self, running: Running) -> None:
        if running != self._running.get(running.daemon):
            self._board.post(running)
            self._running[running.daemon] = running

    def _compute_mode(self, uuid: str, new: int | None) -> int:
        return int(self._open_nvml()[0].call("compute_mode", uuid, new).answer())

    def _open_nvml(self) -> tuple[Nvml, Root, dict[str, Gpu]]:
        """It is closed after each round, since it would be in the way of a reset or an upgrade."""
        if not self._nvml:
            root = roots.driver_root(self._host, Options(nvidia_driver_root=self._driver_root))
            library = root.local + found if (found := root.library()) else LIBRARY
            self._nvml = nvml, _, gpus = Nvml(library, lambda _: None, lambda: None), root, {}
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
