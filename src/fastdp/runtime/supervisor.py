"""Runs the daemon's threads until a signal comes or one of them dies."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
STOP_TIMEOUT = 5.0  # Seconds to wait when stopping a single worker.
EXIT_TIMEOUT = 0.3  # Seconds to wait for all workers together, when the daemon exits.
_FAILED = 0  # A dying thread writes this to the wake-up pipe. Other bytes are signal numbers.


class Worker(Protocol):
    def run(self) -> None:
        """Returns only after `stop`."""

    def stop(self) -> None:
        """Called from another thread, perhaps before `run`."""


W = TypeVar("W", bound=Worker)


class Supervisor:
    """A context manager for the main thread. Leaving it stops every worker, newest first."""

    def __init__(self) -> None:
        self._threads: dict[Worker, threading.Thread] = {}
        self._notices: dict[Worker, Callable[[], None]] = {}
        self._failure: BaseException | None = None
        self._open = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            # Any thread may catch a signal; the pipe wakes the main one whichever does.
            self._pipe_out, self._pipe_in = os.pipe()
            undo.callback(os.close, self._pipe_out)
            undo.callback(os.close, self._pipe_in)
            os.set_blocking(self._pipe_in, False)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._pipe_in))
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            self._undo = undo.pop_all()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        with self._undo:
            for notice in self._notices.values():
                notice()
            for worker in reversed(self._threads):
                worker.stop()
            deadline = time.monotonic() + EXIT_TIMEOUT
            for thread in self._threads.values():
                thread.join(max(0, deadline - time.monotonic()))

    def start(self, name: str, worker: W, notice: Callable[[], None] | None = None) -> W:
        """At exit, `notice` is called before any worker is stopped, so that slow stops overlap."""
        with self._lock:
            if self._open:
                self._threads[worker] = self._spawn(name, worker.run)
                if notice:
                    self._notices[worker] = notice
        return worker

    def stop(self, worker: Worker, *, wait: bool = True) -> None:
        """With `wait`, returns once the worker's thread has ended, or after STOP_TIMEOUT."""
        with self._lock:
            thread = self._threads.pop(worker, None) if self._open else None
            if thread:
                self._notices.pop(worker, None)
        worker.stop()
        if thread and wait:
            thread.join(STOP_TIMEOUT)

    def dead_threads(self) -> list[str]:
        with self._lock:
            return [f"{t.name} has died" for t in self._threads.values() if not t.is_alive()]

    def run(self, start_up: Callable[[], None]) -> None:
        """Returns on a signal, and raises what a dying thread raised.

        Starting up reads from devices, which can hang, so it too has a thread.
        """
        self._spawn("start", start_up)
        while (number := os.read(self._pipe_out, 1)[0]) not in STOP_SIGNALS:
            if self._failure:
                raise self._failure
        log.info("stopping on %s", signal.Signals(number).name)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._guard, args=[work], name=name, daemon=True)
        thread.start()
        return thread

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as failure:
            with self._lock:
                if self._open and not self._failure:
                    self._failure = failure
                    os.write(self._pipe_in, bytes([_FAILED]))
