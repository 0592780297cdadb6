"""The health thread: polls every card's sensors, and ends verdicts whose time is up."""

import logging
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic

from fastdp.config import HealthConfig
from fastdp.health.ledger import Ledger
from fastdp.health.sensors import Sensors
from fastdp.inventory import HEAD_START

log = logging.getLogger(__name__)

_PATIENCE = 0.02  # before another reader takes over from one that may be stuck
_READERS = 4096  # more than there can be stuck cards; the pool makes one only when none is idle


class Poller:
    """Polls once before it is started, so that the first list has the faults too.

    One reader thread goes through all the cards, which costs far less than a thread for each. If it
    gets stuck it is left behind with its card, so there is at most one for each.
    """

    def __init__(self, ledger: Ledger, sys: str, config: HealthConfig) -> None:
        self._ledger, self._sys, self._config = ledger, sys, config
        self._readers = ThreadPoolExecutor(_READERS, "health read")
        self._rounds: set[Future[None]] = set()  # that have not ended
        self._sensors: dict[object, Sensors] = {}
        self._reading: dict[str, float] = {}  # since when, by address
        self._stuck: set[str] = set()
        self._wake, self._stop = threading.Event(), threading.Event()
        ledger.on_work = self._wake.set
        self._read(self._new_cards())

    def run(self) -> None:
        due = monotonic() + self._config.period
        while not self._stop.is_set():
            if self._wake.wait(min(due, self._ledger.expire()) - monotonic()):
                self._stop.wait(HEAD_START)
                self._wake.clear()
            todo = self._new_cards()
            if monotonic() >= due:
                todo, due = list(self._sensors.values()), monotonic() + self._config.period
            self._read(todo)

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()

    def _new_cards(self) -> list[Sensors]:
        known = self._sensors
        self._sensors = {
            card.binding: known.get(card.binding) or Sensors(card, self._sys, self._config)
            for card in self._ledger.present()
        }
        return [sensors for binding, sensors in self._sensors.items() if binding not in known]

    def _read(self, wanted: list[Sensors]) -> None:
        reading = self._reading.copy()
        stuck = {address for address, since in reading.items() if monotonic() - since > 1}
        for address in stuck - self._stuck:
            log.warning("a health read of %s is stuck; it is not polled meanwhile", address)
        self._stuck = stuck

        todo = deque(sensors for sensors in wanted if sensors.card.address not in reading)
        while todo:
            newest = self._readers.submit(self._work, todo)
            self._rounds.add(newest)
            wait([newest], _PATIENCE)
        for ended in [each for each in self._rounds if each.done()]:
            self._rounds.remove(ended)
            ended.result()  # what killed a reader must take the daemon down

    def _work(self, todo: deque[Sensors]) -> None:
        while True:
            try:
                sensors = todo.popleft()
            except IndexError:
                return
            self._reading[sensors.card.address] = monotonic()
            self._ledger.record(sensors.card, sensors.read())
            self._reading.pop(sensors.card.address, None)
