"""A worker that converges on something outside, which may be down for any length of time."""

import logging
import threading
from collections.abc import Callable

from fastdp.logs import Complaint
from fastdp.model import Error

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 0.25, 10.0


class Periodic:
    """Runs `work` every `period` seconds and `gap` seconds after a wake, retrying on Error."""

    def __init__(
        self, what: str, work: Callable[[], object], period: float, gap: float = 0
    ) -> None:
        self._what, self._work, self._period, self._gap = what, work, period, gap
        self._wake, self._stop = threading.Event(), threading.Event()

    def wake(self, _: object = None) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def run(self) -> None:
        complaint, retry = Complaint(log), _FIRST_RETRY
        while not self._stop.is_set():
            self._wake.clear()
            try:
                self._work()
            except Error as error:
                complaint.make(f"cannot {self._what}: {error}")
                self._stop.wait(min(retry, self._period))
                retry = min(2 * retry, _LAST_RETRY)
                continue
            if complaint.withdraw():
                log.info("can %s again", self._what)
            retry = _FIRST_RETRY
            if not self._stop.is_set() and self._wake.wait(self._period):
                self._stop.wait(self._gap)

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()
