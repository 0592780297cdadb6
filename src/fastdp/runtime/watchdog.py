"""Knows which threads are in the middle of work, so that /healthz can name one that is stuck.

Watch only work that a restart could get going again. Waiting for the kubelet, the API server, the
state disk or a GPU's sensor is not such work.
"""

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic

LIMIT = 30.0  # Seconds. The kubelet allows a pre-start hook as long.

_busy: dict[int, tuple[str, float]] = {}  # What each thread is doing and since when, by its ID.


class Watched:
    """A context manager around one piece of work. Any number of threads may share it."""

    def __init__(self, what: str) -> None:
        self._what = what

    def begin(self) -> None:
        """If the last attempt did not reach `end`, its time goes on counting."""
        _busy.setdefault(threading.get_ident(), (self._what, monotonic()))

    def end(self, *_: object) -> None:
        _busy.pop(threading.get_ident(), None)

    __enter__, __exit__ = begin, end


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A wait for the state disk in the middle of watched work. The work's time then starts anew."""
    thread = threading.get_ident()
    work = _busy.pop(thread, None)
    try:
        yield
    finally:
        if work:
            _busy[thread] = work[0], monotonic()


def stuck() -> list[str]:
    names, now = {thread.ident: thread.name for thread in threading.enumerate()}, monotonic()
    return [
        f"{names[thread]}: {what} has not finished in {now - since:.0f} s"
        for thread, (what, since) in _busy.copy().items()
        if now - since > LIMIT and thread in names
    ]
