"""The loop of a thread that turns the kernel's events into reports of hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from time import monotonic

from fastdp.host.devscan import Alarms
from fastdp.host.watch import POLL_PERIOD, Event, Watcher
from fastdp.runtime.latency import note_event
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.watchdog import Watched

_MAX_BATCH = 64  # A storm of events must not delay a scan for ever.


class EventLoop(ABC):
    """A worker. After an OSError it warns and tries again soon.

    Reports that keep failing count for /healthz as one that is stuck, so a subclass must clear
    `_failure` when one succeeds.
    """

    def __init__(self, watcher: Watcher, failure: WarnOnce, *, work: str, warning: str) -> None:
        """`work` names a report for /healthz, and `warning` starts the log line of a failed one."""
        self._watcher, self._failure = watcher, failure
        self._work, self._warning = Watched(work), warning
        self._report_at, self._stopped = 0.0, False
        self._alarmed: Mapping[str, str] = {}

    def run(self) -> None:
        while not self._stopped:
            event = self._wait()
            note_event()
            self._work.begin()
            try:
                if event:
                    self.handle(*event)
                    self._catch_up()
                self._advance()
            except OSError as error:
                self._failure.warn(f"{self._warning}: {error.strerror}")
                self._report_at = monotonic() + POLL_PERIOD
            if not self._failure.message:
                self._work.end()

    def stop(self) -> None:
        self._stopped = True
        self._watcher.wake()

    def _catch_up(self) -> None:
        """Handles the events that are already queued.

        Otherwise a scan could find that a GPU is back, and an older event then mark it as lost.
        """
        for _ in range(_MAX_BATCH):
            if not (event := self._watcher.wait(0)):
                return
            note_event()
            self.handle(*event)

    def _lose_on_delete(self, lose: Callable[..., object], keys: Mapping[str, str]) -> None:
        """`keys` has the key of each node's unit, by the node's name."""
        if keys != self._alarmed:
            self._alarmed = keys
            losses = {name: (key, f"{name} was removed") for name, key in keys.items()}
            self._watcher.set_alarms(Alarms(lose, losses))

    def _wait(self) -> Event | None:
        return self._watcher.wait(self._report_at - monotonic())

    @abstractmethod
    def handle(self, event: int, name: str) -> None: ...

    @abstractmethod
    def _advance(self) -> None:
        """Does whatever is due, such as the report at `_report_at`."""
