"""The scanner thread: turns the kernel's events into changes of the roster."""

import logging
import os
from time import monotonic
from typing import Protocol

from fastdp.config import Host
from fastdp.devscan import CREATED, DELETED, MISSED, REMOVED, SIGNALS, Card, Tree
from fastdp.follow import RESCAN_PERIOD
from fastdp.inventory import note_event
from fastdp.logs import Complaint
from fastdp.model import Error, Faults
from fastdp.sources.roster import Roster
from fastdp.watch import POLL_PERIOD, Watcher

log = logging.getLogger(__name__)

SETTLE = 0.1  # from an event to the full scan that checks what we made of it


class Listener(Protocol):
    def update(self, cards: tuple[Card, ...], lost: Faults) -> None:
        """Every listed card, and by address those that have vanished."""

    def signal(self, card: Card, signal: int, detail: str) -> None:
        """A uevent that bears on the card's health."""


class Scanner:
    """Reports once before it is started, so that the first list is complete."""

    def __init__(self, host: Host, listener: Listener) -> None:
        self._listener, self._dri = listener, f"{host.dev}/dri"
        self._tree = Tree(host.sys, host.dev)
        self._roster = Roster()
        self._scan_at = 0.0
        self._stopped = False
        self._complaint = Complaint(log)
        self._watcher = Watcher(uevents=True, attributes=True)
        self._watcher.watch(f"{host.dev}/{folder}" for folder in ("dri", "dri/by-path", "accel"))
        self._scan()

    def run(self) -> None:
        while not self._stopped:
            try:
                event = self._watcher.wait(self._scan_at - monotonic())
                note_event()
                if event:
                    self._handle(*event)
                else:
                    self._scan()
            except OSError as error:
                self._complaint.make(f"cannot scan for cards: {error.strerror}")
                self._scan_at = monotonic() + POLL_PERIOD

    def stop(self) -> None:
        self._stopped = True
        self._watcher.wake()

    def _handle(self, kind: int, name: str) -> None:
        roster, now = self._roster, monotonic()
        if kind in (DELETED, REMOVED):
            # Believe the event: sysfs lags behind it, and reading a dying GPU can block.
            if roster.lose(name, now):
                self._report()
            if kind == REMOVED and (owner := roster.owner(name)):
                self._listener.signal(owner, kind, "")
        elif kind in SIGNALS:
            owner = roster.owner(name)
            if not owner or owner.address in roster.faults or self._scan_at <= now:
                self._scan()  # it may be about a card that we have yet to see
                owner = roster.owner(name)
            if owner:
                self._listener.signal(owner, kind, self._watcher.detail())
        elif kind == MISSED:
            self._scan_at = now
        elif kind == CREATED:
            owner = roster.owner(name)
            if card := self._tree.probe(name) or (owner and self._tree.probe(owner.name)):
                roster.see(card, now)
                if card.is_vf:  # its PF must be withdrawn in the same breath
                    self._scan()
                self._report()
            elif not name.startswith("renderD"):  # that one comes just before its card
                self._scan_at = now
        self._scan_at = min(self._scan_at, now + SETTLE)

    def _report(self) -> None:
        self._listener.update(self._roster.cards, self._roster.faults)

    def _scan(self) -> None:
        cards = self._tree.scan()
        self._roster.see_all(cards, monotonic())
        self._complaint.withdraw()
        self._report()
        dead = _is_dead_mount(self._dri)
        if dead and any(card.driver and not card.is_npu for card in cards):
            raise Error(f"the mount of {self._dri} is dead, and a GPU is back: exiting to renew it")
        period = POLL_PERIOD if dead else RESCAN_PERIOD
        self._scan_at = min(monotonic() + period, self._roster.next_expiry)


def _is_dead_mount(path: str) -> bool:
    """/dev/dri is deleted with the last GPU, and a bind mount of it then stays empty for good."""
    try:
        return os.stat(path).st_nlink == 0 and os.path.lexists(path)
    except OSError:
        return False
