"""A worker that converges on something outside, which may be down for any length of time."""

import logging
import math
import os
import threading
from collections.abc import Callable
from time import monotonic

from fastdp.model import Error
from fastdp.runtime import threads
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
    """Runs `work` every `period` seconds, and `gap` seconds after a wake, one round at a time.

    It has a thread only during a round. `work` may return the seconds until the next one.
    Whatever `work` raises is logged and retried, so a failing feature never ends the daemon.
    """

    def __init__(
        self, what: str, work: Callable[[], float | None], period: float, gap: float = 0
    ) -> None:
        self._what, self._work, self._period, self._gap = what, work, period, gap
        self._problem, self._retry = WarnOnce(log), _FIRST_RETRY
        self._name, self._reschedule = what, _nothing
        self._due, self._ended = 0.0, 0.0  # Of the next round if nobody wakes it, and of the last.
        self._woken = math.inf  # The time of the first wake since the last round began.
        self._has_failed = self._is_hurried = False
        self._in_round, self._is_stopped = threading.Lock(), False

    def wake(self, _: object = None) -> None:
        if self._woken == math.inf:
            self._woken = monotonic()
            self._reschedule()

    def hurry(self) -> None:
        """Wakes it with no gap."""
        self._is_hurried = True
        self._reschedule()

    def schedule(self, name: str, reschedule: Callable[[], None]) -> None:
        """`reschedule` is called, from any thread, whenever `start_if_due` should be."""
        self._name, self._reschedule = name, reschedule
        reschedule()

    def start_if_due(self) -> float:
        """Returns when to call it again. Only one thread may call it."""
        if self._in_round.locked() or self._is_stopped:
            return math.inf
        asked = 0 if self._is_hurried else max(self._woken, self._ended) + self._gap
        due = self._due if self._has_failed else min(self._due, asked)  # No wake ends a back-off.
        if due > monotonic():
            return due
        self._in_round.acquire()
        threads.start(self._name, self._run_round)
        return math.inf

    def stop(self) -> None:
        self._is_stopped = True

    def join(self, timeout: float) -> None:
        """Waits for the round that is under way."""
        if self._in_round.acquire(timeout=timeout):
            self._in_round.release()

    def _run_round(self) -> None:
        self._woken, self._is_hurried = math.inf, False
        try:
            soon = None if self._is_stopped else self._work()
            pause = min(soon or self._period, self._period)
            if self._problem.clear():
                log.info("can %s again", self._what)
            self._has_failed, self._retry = False, _FIRST_RETRY
        except Exception as error:
            self._problem.warn(f"cannot {self._what}: {describe(error)}")
            # The jitter keeps a fleet of nodes from coming back to a server all at once.
            # `random` is imported late, which would fail if descriptors have run out.
            pause = error.retry_after if isinstance(error, RetryLater) else 0
            pause += self._retry * (0.5 + os.urandom(1)[0] / 510)
            self._has_failed, self._retry = True, min(2 * self._retry, _LAST_RETRY)
        self._ended = monotonic()
        self._due = self._ended + pause
        self._in_round.release()
        self._reschedule()


def _nothing() -> None:
    pass
