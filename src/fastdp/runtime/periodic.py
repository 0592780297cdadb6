"""A worker that converges on something outside, which may be down for any length of time."""

import logging
import os
import threading
from collections.abc import Callable

from fastdp.model import Error
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.text import describe

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 0.25, 10.0


class RetryLater(Error):
    """A failure that says how many seconds to wait before the next attempt."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Periodic:
    """Runs `work` every `period` seconds, and `gap` seconds after a wake.

    `work` may return the seconds until its next run.
    Whatever `work` raises is logged and retried, so a failing feature never ends the daemon.
    """

    def __init__(
        self, what: str, work: Callable[[], float | None], period: float, gap: float = 0
    ) -> None:
        self._what, self._work, self._period, self._gap = what, work, period, gap
        self._wake, self._hurry, self._stop = (threading.Event() for _ in range(3))

    def wake(self, _: object = None) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def hurry(self) -> None:
        """Wakes it with no gap."""
        self._hurry.set()
        self._wake.set()

    def run(self) -> None:
        problem, retry = WarnOnce(log), _FIRST_RETRY
        while not self._stop.is_set():
            self._hurry.clear()
            self._wake.clear()
            try:
                soon = self._work()
            except Exception as error:
                problem.warn(f"cannot {self._what}: {describe(error)}")
                # The jitter keeps a fleet of nodes from coming back to a server all at once.
                # `random` is imported late, which would fail if descriptors have run out.
                least = error.retry_after if isinstance(error, RetryLater) else 0
                self._stop.wait(least + retry * (0.5 + os.urandom(1)[0] / 510))
                retry = min(2 * retry, _LAST_RETRY)
                continue
            if problem.clear():
                log.info("can %s again", self._what)
            retry = _FIRST_RETRY
            if not self._stop.is_set() and self._wake.wait(min(soon or self._period, self._period)):
                self._hurry.wait(self._gap)

    def stop(self) -> None:
        self._stop.set()
        self.hurry()
