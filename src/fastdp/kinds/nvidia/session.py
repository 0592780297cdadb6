"""Keeps a process of NVML running that matches the driver, and replaces one that does not."""

import logging
import threading
from collections.abc import Callable, Set
from concurrent.futures import wait
from time import monotonic

from fastdp.kinds.nvidia.records import PAUSED, STARTING
from fastdp.nvml.client import TIMEOUT, Nvml, OnXid
from fastdp.nvml.records import Failure

log = logging.getLogger(__name__)

_PATIENCE = 2 * TIMEOUT  # Seconds that a look waits for the library to start.
_START_LIMIT = 60.0  # Seconds. With no persistence daemon, a start sets up every GPU in turn.
_STUCK, _RETRY = 3 * TIMEOUT, 60.0  # Seconds before a stuck process is replaced, and again.
_MAX_UNDEAD = 4  # Each one keeps its memory until the kernel lets it go.


class Session:
    """One thread at a time calls `get`. Any thread may do the rest."""

    def __init__(self, on_xid: OnXid, on_change: Callable[[], object]) -> None:
        """`on_change` asks for another `get`."""
        self._on_xid, self._on_change = on_xid, on_change
        self.current: Nvml | None = None
        self._next: Nvml | None = None  # It is starting, while the current one goes on working.
        self._made_for: object = None  # What the newest one was started for.
        self._file: object = None  # The library's, as of then.
        self._made: dict[Nvml, set[str]] = {}  # Those that have not gone, and the GPUs they hear.
        self._retry_at, self._lock = 0.0, threading.Lock()
        self._holds: set[str] = set()  # The reasons to keep NVML closed.

    @property
    def is_paused(self) -> bool:
        return PAUSED in self._holds

    def get(self, library: str, file: object, circumstances: object) -> Nvml:
        """Raises Failure.

        NVML finds GPUs only when it starts, so other `circumstances` call for a new process.
        If the library's `file` has changed, the old process would hold up an upgrade.
        """
        if file != self._file:
            self._file = file
            self.close()
        with self._lock:
            if self._holds:
                raise Failure(min(self._holds.copy(), default=STARTING))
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
                raise Failure(min(self._holds.copy(), default=STARTING))
            return self.current

    def retire(self, answered: Set[str], silent: Set[str]) -> None:
        """Takes the UUIDs of the GPUs that the current process has just read, and of the others.

        An earlier process stays while it alone hears the XIDs of a GPU that hangs.
        """
        with self._lock:
            if self.current:
                self._made[self.current] |= answered
            unheard = set(silent if self.current else ())
            for each, heard in reversed(self._made.items()):
                if each not in (self.current, self._next) and unheard.isdisjoint(heard):
                    each.close()
                if not each.end:
                    unheard -= heard

    def close(self) -> None:
        with self._lock:
            self.current = self._next = None
        self.retire(set(), set())

    def pause(self, why: str = PAUSED) -> bool:
        """Returns whether every process has gone, and so has let go of the driver."""
        self._holds.add(why)
        self.close()
        deadline = monotonic() + TIMEOUT
        return all(each.gone.wait(deadline - monotonic()) for each in self._made)

    def resume(self, why: str = PAUSED) -> bool:
        """Returns whether it was paused."""
        was_paused = why in self._holds
        self._holds.discard(why)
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
        self._next = None
        self._made = {each: heard for each, heard in self._made.items() if not each.gone.is_set()}
        if len(self._made) <= _MAX_UNDEAD:
            self._next = Nvml(library, self._on_xid, self._on_change)
            self._made_for, self._made = circumstances, {**self._made, self._next: set()}

    def _take_over(self) -> None:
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
