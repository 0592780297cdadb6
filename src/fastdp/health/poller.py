"""The health thread: polls the sensors of all hardware, and ends verdicts whose time is up."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

from fastdp.health.table import FaultTable
from fastdp.inventory.capabilities import HasSensors
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Readings
from fastdp.runtime.calls import Pool
from fastdp.runtime.latency import HEAD_START
from fastdp.runtime.watchdog import Watched

log = logging.getLogger(__name__)

_TAKEOVER = 0.02  # Seconds before another reader takes over from one that may be stuck.
_READERS = 4096  # More than can ever be stuck. The pool starts a thread only when none is idle.
_POLLING = Watched("a round of health polls")


class _Sensors(NamedTuple):
    unit: Unit
    read: Callable[[], Readings] | None


class Poller:
    """One reader thread goes through all units, which costs far less than a thread for each.

    A reader that gets stuck is left behind with its unit, so there is at most one for each unit.
    """

    def __init__(self, table: FaultTable, period: float, wake: threading.Event) -> None:
        self._table, self._period, self._wake = table, period, wake
        self._readers = Pool(_READERS, "health read")
        self._running: set[Future[None]] = set()
        self._sensors: dict[tuple[str, object], _Sensors] = {}  # By key and binding.
        self._present: object = None  # What those were made from.
        self._reading: dict[str, float] = {}  # When each read began, by key.
        self._stuck: set[str] = set()
        self._stop, self._polling = threading.Event(), threading.Lock()

    def run(self) -> None:
        due = monotonic() + self._period
        while not self._stop.is_set():
            if self._wake.wait(min(due, self._table.expire()) - monotonic()):
                self._stop.wait(HEAD_START)
                self._wake.clear()
            if everything := monotonic() >= due:
                due = monotonic() + self._period
            with _POLLING:
                self.poll(everything=everything)

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()

    def poll(self, *, everything: bool = False) -> None:
        """By default, polls only the units that are new since the last call."""
        with self._polling:
            known = self._sensors
            if (present := self._table.present) is not self._present:
                self._present, self._sensors = present, {}
                for kind, unit in present:
                    key = unit.key, unit.hardware.binding
                    if isinstance(kind, HasSensors):
                        self._sensors[key] = known.get(key) or _Sensors(unit, kind.sensors(unit))
            self._read([s for key, s in self._sensors.items() if everything or key not in known])

    def _read(self, wanted: list[_Sensors]) -> None:
        reading = self._reading.copy()
        stuck = {key for key, since in reading.items() if monotonic() - since > 1}
        for key in stuck - self._stuck:
            log.warning("a health read of %s is stuck; it is not polled meanwhile", key)
        self._stuck = stuck

        todo = deque((unit, read) for unit, read in wanted if read and unit.key not in reading)
        while todo:
            newest = self._readers.submit(self._work, todo)
            self._running.add(newest)
            with contextlib.suppress(TimeoutError):
                newest.exception(_TAKEOVER)
        for ended in [each for each in self._running if each.done()]:
            self._running.remove(ended)
            ended.result()  # An exception that killed a reader must end the daemon.

    def _work(self, todo: deque[tuple[Unit, Callable[[], Readings]]]) -> None:
        while True:
            try:
                unit, read = todo.popleft()
            except IndexError:
                return
            self._reading[unit.key] = monotonic()
            self._table.record(unit, read())
            self._reading.pop(unit.key, None)
