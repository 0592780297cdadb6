"""Keeps a process of NVML running that matches the driver, and replaces one that does not."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from time import monotonic

from fastdp.kinds.nvidia.records import PAUSED
from fastdp.nvml.client import TIMEOUT, Nvml
from fastdp.nvml.records import Failure, Xid

log = logging.getLogger(__name__)

_PATIENCE = 2 * TIMEOUT  # Seconds that a look waits for the library to start.
_START_LIMIT = 60.0  # Seconds. With no persistence daemon, a start sets up every GPU in turn.
_STUCK, _RETRY = 3 * TIMEOUT, 60.0  # Seconds before a stuck process is replaced, and again.
_MAX_UNDEAD = 4  # Each one keeps its memory until the kernel lets it go.


class Session:
    """One thread at a time calls `get`. Any thread may do the rest."""

    def __init__(self, on_xid: Callable[[Xid], object], on_change: Callable[[], object]) -> None:
        """`on_change` asks for another `get`."""
        self._on_xid, self._on_change = on_xid, on_change
        self.current: Nvml | None = None
        self._next: Nvml | None = None  # It is starting, while the current one goes on working.
        self._made_for: object = None  # What the newest one was started for.
        self._made: list[Nvml] = []  # Those that have not gone.
        self._retry_at, self._is_paused, self._lock = 0.0, False, threading.Lock()

    def get(self, library: str, circumstances: object) -> Nvml:
        """Raises Failure.

        NVML finds GPUs only when it starts, so other `circumstances` call for a new process.
        """
        with self._lock:
            if self._is_paused:
                raise Failure(PAUSED)
            if self.current and self.current.end:
                log.warning("%s: starting it again", self.current.end)
                self.current = None
            is_new = circumstances != self._made_for or (not self._next and self._is_useless())
            if is_new:
                self._start(library, circumstances)
            current, starting = self.current, self._next
        if starting and is_new and (current or not wait([starting.started], _PATIENCE).done):
            starting.started.add_done_callback(lambda _: self._on_change())
        with self._lock:
            self._take_over()
            if not self.current:
                raise Failure(PAUSED if self._is_paused else "NVML does not answer")
            return self.current

    def retire(self) -> None:
        """Ends the processes that the current one has replaced, now that it hears every XID."""
        with self._lock:
            for each in self._made:
                if each not in (self.current, self._next):
                    each.close()

    def close(self) -> None:
        with self._lock:
            self.current = self._next = None
        self.retire()

    def pause(self) -> bool:
        """Returns whether every process has gone, and so has let go of the driver."""
        self._is_paused = True
        self.close()
        deadline = monotonic() + TIMEOUT
        return all(each.gone.wait(deadline - monotonic()) for each in self._made)

    def resume(self) -> bool:
        """Returns whether it was paused."""
        was_paused, self._is_paused = self._is_paused, False
        return was_paused

    def _is_useless(self) -> bool:
        if not self.current:
            return True
        if self.current.longest_wait() < _STUCK or monotonic() < self._retry_at:
            return False
        log.warning("a call into NVML is stuck: starting it again")
        self._retry_at = monotonic() + _RETRY
        return True

    def _start(self, library: str, circumstances: object) -> None:
        if self._next:
            self._next.close()
        self._next, self._made = None, [each for each in self._made if not each.gone.is_set()]
        if len(self._made) <= _MAX_UNDEAD:
            self._next = Nvml(library, self._on_xid, self._on_change)
            self._made_for, self._made = circumstances, [*self._made, self._next]

    def _take_over(self) -> None:
        """If the new process has failed, the old one goes too, or it would hold up an upgrade."""
        if not (starting := self._next):
            return
        if not starting.started.done():
            if starting.longest_wait() > _START_LIMIT:
                starting.close()
                self._next = self._made_for = None
            return
        self.current, self._next = starting, None
        if failure := starting.started.exception():
            self.current = None
            raise failure
