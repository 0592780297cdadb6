"""What an operator should know that is no fault of a device. Each notice is logged once."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastdp.model import Pod

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    reason: str  # One word in the style of an Event's, such as RegistrationLost.
    message: str
    pods: tuple[Pod, ...] = ()  # Those whose owners should hear of it too.


class _Posted(NamedTuple):
    since: dict[Notice, float]  # Unix time, like `until`.
    until: float


class Notices:
    """Thread-safe."""

    def __init__(self) -> None:
        self._posted: dict[object, _Posted] = {}  # By source. Replaced, never changed in place.
        self._subscribers: list[Callable[[Notice], object]] = []
        self._lock = threading.Lock()

    def post(self, source: object, notices: Iterable[Notice], lasting: float = math.inf) -> None:
        """Replaces the notices of that source."""
        with self._lock:
            now, known = time.time(), self.current()
            since = {each: known.get(each, now) for each in notices}
            self._posted = {**self._posted, source: _Posted(since, now + lasting)}
            for each in (each for each in since if each not in known):
                log.warning("%s", each.message)
                for subscriber in self._subscribers:
                    subscriber(each)

    def subscribe(self, subscriber: Callable[[Notice], object]) -> None:
        """It gets the present notices and each new one, and must not block."""
        with self._lock:
            self._subscribers.append(subscriber)
            for each in self.current():
                subscriber(each)

    def current(self) -> dict[Notice, float]:
        """Each with the Unix time at which it was posted."""
        live = (each for each in self._posted.values() if time.time() < each.until)
        return {notice: since for each in live for notice, since in each.since.items()}
