"""Lends threads, so that a part which has nothing to do holds none. None holds up the exit."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_SPARES = 2  # Starting a thread takes longer than waking one, and some jobs come in pairs.


class _Lent(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs = SimpleQueue[tuple[str, Callable[[], object]]]()

    def run(self) -> None:
        while True:
            self.name, work = self.jobs.get()
            work()
            del work  # An idle thread must not keep a closed server or its like alive.
            if len(_idle) >= _SPARES:
                return
            _idle.append(self)


_idle: list[_Lent] = []


def start(name: str, work: Callable[[], object]) -> None:
    """Runs `work` at once, in a thread that does nothing else until it returns."""
    try:
        thread = _idle.pop()
    except IndexError:
        (thread := _Lent()).start()
    thread.jobs.put((name, work))
