"""Lends threads, so that a part which has nothing to do holds none. None holds up the exit."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_Job = tuple[str, Callable[[], object]]

_SPARES = 2  # Starting a thread takes twice as long as waking one, and some jobs come in pairs.
_idle: list[SimpleQueue[_Job]] = []


def start(name: str, work: Callable[[], object]) -> None:
    """Runs `work` at once, in a thread that does nothing else until it returns."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    inbox.put((name, work))


def _serve(inbox: SimpleQueue[_Job]) -> None:
    thread = threading.current_thread()
    while True:
        thread.name, work = inbox.get()
        work()
        del work  # An idle thread must not keep a closed server or its like alive.
        if len(_idle) >= _SPARES:
            return
        _idle.append(inbox)
