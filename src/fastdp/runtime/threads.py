"""Lends threads, so that a part which has nothing to do holds none. None holds up the exit."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

_Job = tuple[str, Callable[[], object]]

_SPARES = 2  # Starting a thread takes longer than waking one, and some jobs come in pairs.


class _Lent(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs = SimpleQueue[_Job]()

    def run(self) -> None:
        while True:
            self.name, work = self.jobs.get()
            work()
            del work  # An idle thread must not keep a closed server or its like alive.
            if len(_idle) >= _SPARES:
                return
            _idle.append(self)
            retry()


_idle: list[_Lent] = []
_starved = deque[_Job]()
os.register_at_fork(after_in_child=_idle.clear)


def start(name: str, work: Callable[[], object]) -> None:
    """Runs `work` in a thread that does nothing else until it returns.

    It never fails. If the system has no thread to give, the work waits for `retry`.
    """
    try:
        thread = _idle.pop()
    except IndexError:
        try:
            (thread := _Lent()).start()
        except RuntimeError:
            _starved.append((name, work))
            return
    thread.jobs.put((name, work))


def retry() -> bool:
    """Returns whether any work still waits for a thread."""
    for _ in range(len(_starved)):
        with contextlib.suppress(IndexError):  # Another thread may be retrying too.
            start(*_starved.popleft())
    return bool(_starved)
