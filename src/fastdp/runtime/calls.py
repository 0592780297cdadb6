"""Runs work that may never return, so that it holds up neither its caller nor the exit."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, wait
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from fastdp.runtime import threads

T = TypeVar("T")


class Pool(Executor):
    """Unlike ThreadPoolExecutor, it keeps no idle thread, and Python exits without it."""

    def __init__(self, limit: int, name: str) -> None:
        self._limit, self._name, self._lock = limit, name, threading.Lock()
        self._waiting = deque[Callable[[], object]]()
        self.running = 0

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        self.post(partial(_fulfil, future, partial(work, *args, **kwargs)))
        return future

    def post(self, work: Callable[[], object]) -> None:
        """Is cheaper than `submit`. The work must not raise."""
        with self._lock:
            if self.running == self._limit:
                self._waiting.append(work)
            else:
                threads.start(self._name, partial(self._work, work))
                self.running += 1

    def _work(self, work: Callable[[], object]) -> None:
        while True:
            work()
            with self._lock:
                if not self._waiting:
                    self.running -= 1
                    return
                work = self._waiting.popleft()


class Call(Future[T]):
    """Runs at once, in a thread of its own."""

    def __init__(self, work: Callable[[], T], timeout: float) -> None:
        super().__init__()
        self._timeout, self._deadline = timeout, monotonic() + timeout
        threads.start("call", partial(_fulfil, self, work))

    def answer(self) -> T:
        """Raises what the work raised, or TimeoutError."""
        if not wait([self], self._deadline - monotonic()).done:
            raise TimeoutError(f"no answer within {self._timeout:g} s")
        return self.result()


class Calls:
    """Thread-safe. It keeps one call for each key, so threads do not pile up behind a hang."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._running = timeout, dict[Hashable, Call[Any]]()
        self._lock = threading.Lock()

    def start(self, key: Hashable, work: Callable[[], T]) -> Call[T]:
        """Returns the earlier call with this key instead, if that is still running."""
        with self._lock:
            self._running = {k: call for k, call in self._running.items() if not call.done()}
            if key not in self._running:
                self._running[key] = Call(work, self._timeout)
            return self._running[key]

    def finish(self) -> bool:
        """Waits for the running calls. Returns whether they have all ended."""
        with self._lock:
            running = list(self._running.values())
        return not wait(running, self._timeout).not_done


def _fulfil(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
