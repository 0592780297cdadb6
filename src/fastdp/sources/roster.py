"""Which cards are listed: those that are there, and those that vanished a short while ago."""

import math
import time
from collections.abc import Iterable

from fastdp.devscan import Card
from fastdp.model import Fault, Faults

PRESENCE = "presence"
LINGER = 300.0  # as long as the kubelet remembers a plugin that went


def is_lost(faults: Iterable[Fault]) -> bool:
    return any(fault.check == PRESENCE for fault in faults)


class Roster:
    """Knows a card by its bus address, since its number can change. Does no I/O.

    `cards` and `faults` are replaced, never changed, and `cards` only when it differs.
    """

    def __init__(self) -> None:
        self.cards: tuple[Card, ...] = ()
        self.faults: Faults = {}  # by address
        self._cards: dict[str, Card] = {}
        self._owners: dict[str, Card] = {}  # by every name that an event may give
        self._expiry: dict[str, float] = {}

    @property
    def next_expiry(self) -> float:
        return min(self._expiry.values(), default=math.inf)

    def owner(self, name: str) -> Card | None:
        """The card that has, or had, a node or devpath of this name."""
        return self._owners.get(name)

    def lose(self, name: str, now: float) -> bool:
        """A node or a devpath went. Returns whether that is news."""
        card = self._owners.get(name)
        if card is None or card.address in self.faults:
            return False
        self._mark_lost(card.address, f"{name.rpartition('/')[2]} was removed", now)
        return True

    def see(self, card: Card, now: float) -> None:
        """One card as it is now."""
        self._see(card, now)
        self._settle()

    def see_all(self, cards: Iterable[Card], now: float) -> None:
        """Every card that sysfs lists."""
        found = {card.address: card for card in cards}
        for address in self._cards.keys() - found.keys():
            if (gone := self._cards[address]).missing_nodes:
                self._forget(address)
            elif address not in self.faults:  # in the event's words, since either may come first
                self._mark_lost(address, f"{gone.name} was removed", now)
        for address in [address for address, at in self._expiry.items() if at <= now]:
            self._forget(address)
        for card in found.values():
            self._see(card, now)
        self._settle()

    def _see(self, card: Card, now: float) -> None:
        known = self._cards.get(card.address)
        if known and not known.missing_nodes and (damage := _damage(known, card)):
            if card.address not in self.faults:
                self._mark_lost(card.address, damage, now)
            return
        if not card.missing_nodes and card != known:
            for other in list(self._cards.values()):
                if other.name == card.name and other.address != card.address:
                    self._forget(other.address)
        self._cards[card.address] = card
        self._clear(card.address)

    def _mark_lost(self, address: str, reason: str, now: float) -> None:
        self.faults = {**self.faults, address: (Fault(PRESENCE, reason, time.time()),)}
        self._expiry[address] = now + LINGER

    def _clear(self, address: str) -> None:
        if self._expiry.pop(address, None) is not None:
            self.faults = {key: value for key, value in self.faults.items() if key != address}

    def _forget(self, address: str) -> None:
        del self._cards[address]
        self._clear(address)

    def _settle(self) -> None:
        cards = tuple(self._cards.values())
        if cards != self.cards:
            self.cards = cards
        # A render number that a vanished card had may be a present one's by now.
        self._owners = {}
        for card in sorted(cards, key=lambda card: card.address not in self.faults):
            if not card.missing_nodes:
                self._owners.update(dict.fromkeys(_names(card), card))


def _damage(known: Card, card: Card) -> str | None:
    """Why a card that was whole no longer is. sysfs lists a card for a while after it went."""
    if missing := card.missing_nodes:
        return f"{missing[0]} was removed"
    if known.driver and not card.driver:
        return "its driver was unbound"
    return None


def _names(card: Card) -> list[str]:
    sysfs = f"{card.devpath}/{'accel' if card.is_npu else 'drm'}/"
    return [card.devpath] + [prefix + node.name for node in card.nodes for prefix in ("", sysfs)]
