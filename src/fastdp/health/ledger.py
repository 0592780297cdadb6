"""Every card's verdicts, whichever thread they come from."""

import math
import threading
import time
from collections.abc import Callable, Mapping

from fastdp.config import HealthConfig
from fastdp.devscan import REMOVED, Card
from fastdp.health import rules
from fastdp.health.rules import Moment, Verdicts
from fastdp.health.sensors import Readings
from fastdp.health.wedges import Wedges
from fastdp.model import Fault, Faults

Report = Callable[[tuple[Card, ...], Faults], None]
"""Takes every listed card, and their faults by address."""


class Ledger:
    """Adds faults to what the scanner reports. No file is touched while its lock is held."""

    def __init__(self, config: HealthConfig, wedges: Wedges, report: Report) -> None:
        self._config, self._wedges, self._report = config, wedges, report
        self.on_work: Callable[[], object] = lambda: None
        """Called when there is a new card to poll, or an earlier expiry."""
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._cards: tuple[Card, ...] = ()
        self._bound: dict[str, Card] = {}  # by address, like the rest
        self._lost: Faults = {}
        self._verdicts: dict[str, Verdicts] = {}  # only for cards that have some
        self._cordons: Mapping[str, Fault] = {}

    def present(self) -> list[Card]:
        with self._lock:
            return [card for address, card in self._bound.items() if address not in self._lost]

    def update(self, cards: tuple[Card, ...], lost: Faults) -> None:
        """From the scanner. A card whose driver was bound anew starts afresh."""
        bound, fresh = self._bound, {}
        if cards is not self._cards:
            bound = {card.address: card for card in cards if not card.missing_nodes}
            fresh = {a: self._recall(card) for a, card in bound.items() if not self._knows(card)}
        with self._lock:
            if bound is not self._bound:
                known = (self._verdicts | fresh).items()
                self._verdicts = {address: v for address, v in known if v and address in bound}
            self._cards, self._bound, self._lost = cards, bound, lost
            self._publish()
        if fresh:
            self.on_work()

    def signal(self, card: Card, signal: int, detail: str) -> None:
        """From the scanner: one of the kernel's uevents."""
        if signal == REMOVED:
            # Uevents come in order, so this voids any that we took for the card's successor's.
            self._amend(card, lambda _verdicts, _now: {})
        elif rules.CHECK_OF_SIGNAL[signal] in self._config.checks:
            hold_down = self._config.hold_down
            self._amend(card, lambda old, now: rules.on_signal(old, signal, detail, now, hold_down))

    def record(self, card: Card, readings: Readings) -> None:
        def apply(verdicts: Verdicts, now: Moment) -> Verdicts:
            for check, reason in readings.items():
                verdicts = rules.on_reading(verdicts, check, reason, now, self._config.hold_down)
            return verdicts

        if any(readings.values()) or card.address in self._verdicts:
            self._amend(card, apply)

    def cordon(self, cordons: Mapping[str, Fault]) -> None:
        with self._lock:
            self._cordons = cordons
            self._publish()

    def expire(self) -> float:
        """Ends the verdicts whose time is up, and returns when the next one's is."""
        with self._lock:
            cards = [self._bound[address] for address in self._verdicts]
        for card in cards:
            self._amend(card, rules.on_time)
        with self._lock:
            return min(map(_expiry, self._verdicts.values()), default=math.inf)

    def _knows(self, card: Card) -> bool:
        known = self._bound.get(card.address)
        return known is not None and known.binding == card.binding

    def _recall(self, card: Card) -> Verdicts:
        recorded = {verdict.fault.check: verdict for verdict in self._wedges.load(card)}
        return {check: each for check, each in recorded.items() if check in self._config.checks}

    def _amend(self, card: Card, rule: Callable[[Verdicts, Moment], Verdicts]) -> None:
        with self._lock:
            if not self._knows(card):  # a slow read, from before it was bound again
                return
            old = self._verdicts.pop(card.address, {})
            if new := rule(old, Moment(time.time(), time.monotonic())):
                self._verdicts[card.address] = new
            if new == old:
                return
            self._publish()
        if rules.announced(new) != rules.announced(old):
            with self._saving:  # whoever writes last must write the latest
                self._wedges.save(card, rules.announced(self._verdicts.get(card.address, {})))
        if _expiry(new) < _expiry(old):
            self.on_work()

    def _publish(self) -> None:
        faults = dict(self._lost)
        for address, verdicts in self._verdicts.items():
            faults[address] = (*faults.get(address, ()), *[v.fault for v in verdicts.values()])
        for address, cordon in self._cordons.items():
            faults[address] = (*faults.get(address, ()), cordon)
        self._report(self._cards, faults)


def _expiry(verdicts: Verdicts) -> float:
    return min([verdict.until for verdict in verdicts.values()], default=math.inf)
