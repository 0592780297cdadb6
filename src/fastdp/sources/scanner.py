"""The scanner thread: turns the kernel's events into changes of the roster."""

import logging
from collections.abc import Callable
from time import monotonic

from fastdp.config import Host
from fastdp.devscan import CREATED, DELETED, MISSED, REMOVED, Card, Tree
from fastdp.follow import RESCAN_PERIOD
from fastdp.logs import Complaint
from fastdp.model import Faults
from fastdp.sources.roster import Roster
from fastdp.watch import POLL_PERIOD, Watcher

log = logging.getLogger(__name__)

SETTLE = 0.1  # from an event to the full scan that checks what we made of it

Report = Callable[[tuple[Card, ...], Faults], None]
"""Takes every listed card, and their faults by address."""


class Scanner:
    """Reports once before it is started, so that the first list is complete."""

    def __init__(self, host: Host, report: Report) -> None:
        self._report = report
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
                self._report(roster.cards, roster.faults)
        elif kind == MISSED:
            self._scan_at = now
        elif kind == CREATED:
            owner = roster.owner(name)
            if card := self._tree.probe(name) or (owner and self._tree.probe(owner.name)):
                roster.see(card, now)
                self._report(roster.cards, roster.faults)
            elif not name.startswith("renderD"):  # that one comes just before its card
                self._scan_at = now
        self._scan_at = min(self._scan_at, now + SETTLE)

    def _scan(self) -> None:
        self._roster.see_all(self._tree.scan(), monotonic())
        self._complaint.withdraw()
        self._scan_at = min(monotonic() + RESCAN_PERIOD, self._roster.next_expiry)
        self._report(self._roster.cards, self._roster.faults)
