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
_FAILED = 0  # in the pipe, where every other byte is a signal's number
_RETIREMENT = 5.0  # how long one that is stopped by itself gets
_GOODBYE = 0.3  # how long stopped threads get, together, to finish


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
        self._failure: BaseException | None = None
        self._open = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            # Any thread may catch a signal; the pipe wakes the main one whichever does.
            self._news, self._post = os.pipe()
            undo.callback(os.close, self._news)
            undo.callback(os.close, self._post)
            os.set_blocking(self._post, False)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._post))
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            self._undo = undo.pop_all()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        with self._undo:
            for worker in reversed(self._threads):
                worker.stop()
            deadline = time.monotonic() + _GOODBYE
            for thread in self._threads.values():
                thread.join(max(0, deadline - time.monotonic()))

    def start(self, name: str, worker: W) -> W:
        with self._lock:
            if self._open:
                self._threads[worker] = self._spawn(name, worker.run)
        return worker

    def stop(self, worker: Worker) -> None:
        """Returns once its thread has ended, or has had time to."""
        with self._lock:
            thread = self._threads.pop(worker, None) if self._open else None
        worker.stop()
        if thread:
            thread.join(_RETIREMENT)

    def dead_threads(self) -> list[str]:
        with self._lock:
            return [f"{t.name} has died" for t in self._threads.values() if not t.is_alive()]

    def run(self, start_up: Callable[[], None]) -> None:
        """Returns on a signal, and raises what a dying thread raised.

        Starting up reads from devices, which can hang, so it too has a thread.
        """
        self._spawn("start", start_up)
        while (number := os.read(self._news, 1)[0]) not in STOP_SIGNALS:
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
                    os.write(self._post, bytes([_FAILED]))
