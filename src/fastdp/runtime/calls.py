"""Runs work that may never return, so that it holds up neither its caller nor the exit."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, thread, wait
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")


class Pool(ThreadPoolExecutor):
    """Python joins every pool's threads when it exits. It leaves this one's alone."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        known, future = len(self._threads), super().submit(work, *args, **kwargs)
        if len(self._threads) > known:
            joined: Any = thread._threads_queues
            for each in list(self._threads):
                joined.pop(each, None)
        return future


class Call(Future[T]):
    """Runs at once, in a thread of its own."""

    def __init__(self, work: Callable[[], T], timeout: float) -> None:
        super().__init__()
        self._timeout, self._deadline = timeout, monotonic() + timeout
        threading.Thread(target=self._run, args=[work], name="call", daemon=True).start()

    def answer(self) -> T:
        """Raises what the work raised, or TimeoutError."""
        if not wait([self], self._deadline - monotonic()).done:
            raise TimeoutError(f"no answer within {self._timeout:g} s")
        return self.result()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.set_result(work())
        except Exception as error:
            self.set_exception(error)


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
