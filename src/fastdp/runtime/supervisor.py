"""Runs the daemon's workers until a signal comes or one of them dies."""

import contextlib
import logging
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

from fastdp.runtime import threads
from fastdp.runtime.calls import Call
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.signals import STOP_SIGNALS

log = logging.getLogger(__name__)

STOP_TIMEOUT = 5.0  # Seconds to wait when stopping a single worker.
EXIT_TIMEOUT = 0.3  # Seconds to wait for all workers together, when the daemon exits.
_STARVED = 0.1  # Seconds between tries, while some work has found no thread.
_LONGEST_WAIT = 60.0  # Nothing wakes the main thread when another one's work finds none.
_LOOK = b"\0"  # It wakes the main thread. Other bytes in that pipe are signal numbers.


class Loop(Protocol):
    """A worker that has a thread for as long as it runs."""

    def run(self) -> None:
        """Returns only after `stop`."""

    def stop(self) -> None:
        """Called from another thread, perhaps before `run`."""


Worker = Loop | Periodic
W = TypeVar("W", bound=Worker)


class Supervisor:
    """A context manager for the main thread. Leaving it stops every worker, newest first."""

    def __init__(self) -> None:
        self._running: dict[Worker, threading.Thread | Periodic] = {}  # With what to join.
        self._notices: dict[Worker, Callable[[], None]] = {}
        self._failure: BaseException | None = None
        self._open = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            # Any thread may catch a signal; the pipe wakes the main one whichever does.
            self._pipe_out, self._pipe_in = os.pipe()
            undo.callback(self._close_pipe)
            os.set_blocking(self._pipe_in, False)
            self._poll = select.poll()
            self._poll.register(self._pipe_out, select.POLLIN)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._pipe_in))
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            self._undo = undo.pop_all()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        with self._undo:  # A stop may wait for a repair or a successor, so the rounds must go on.
            stopping = Call(self._stop_all, math.inf)
            stopping.add_done_callback(lambda _: self._wake())
            while not stopping.done():
                self._wait(self._start_rounds())
            stopping.result()

    def start(self, name: str, worker: W, notice: Callable[[], None] | None = None) -> W:
        """At exit, `notice` is called before any worker is stopped, so that slow stops overlap."""
        with self._lock:
            if not self._open:
                return worker
            if isinstance(worker, Periodic):
                self._running[worker] = worker
                worker.schedule(name, self._wake)
            else:
                self._running[worker] = self._spawn(name, worker.run)
            if notice:
                self._notices[worker] = notice
        return worker

    def stop(self, worker: Worker, *, wait: bool = True) -> None:
        """With `wait`, returns once the worker has ended, or after STOP_TIMEOUT."""
        with self._lock:
            running = self._running.pop(worker, None) if self._open else None
            if running:
                self._notices.pop(worker, None)
        worker.stop()
        if running and wait:
            running.join(STOP_TIMEOUT)

    def dead_threads(self) -> list[str]:
        with self._lock:
            loops = [each for each in self._running.values() if not isinstance(each, Periodic)]
        return [f"{each.name} has died" for each in loops if not each.is_alive()]

    def run(self, start_up: Callable[[], None]) -> None:
        """Starts each periodic round. Returns on a signal, and raises what a dying thread raised.

        Starting up reads from devices, which can hang, so it too has a thread.
        """
        self._spawn("start", start_up)
        while not (caught := self._wait(self._start_rounds())):
            if self._failure:
                raise self._failure
        log.info("stopping on %s", caught[0].name)

    def _stop_all(self) -> None:
        for notice in self._notices.values():
            notice()
        for worker in reversed(self._running):
            worker.stop()
        deadline = time.monotonic() + EXIT_TIMEOUT
        for each in self._running.values():
            each.join(max(0, deadline - time.monotonic()))

    def _start_rounds(self) -> float:
        """Returns when the next one is due."""
        periodic = [each for each in list(self._running) if isinstance(each, Periodic)]
        due = [each.start_if_due() for each in periodic]
        return min([*due, time.monotonic() + (_STARVED if threads.retry() else _LONGEST_WAIT)])

    def _wait(self, until: float) -> list[signal.Signals]:
        milliseconds = max(0, until - time.monotonic()) * 1000
        numbers = os.read(self._pipe_out, 4096) if self._poll.poll(milliseconds) else b""
        return [each for each in STOP_SIGNALS if each in numbers]

    def _wake(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._pipe_in >= 0:
                os.write(self._pipe_in, _LOOK)

    def _close_pipe(self) -> None:
        with self._lock:
            os.close(self._pipe_in)
            os.close(self._pipe_out)
            self._pipe_in = -1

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
                    self._wake()
