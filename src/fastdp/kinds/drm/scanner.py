"""The scanner thread: turns the kernel's events into reports of cards."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING

from fastdp.health import uevents
from fastdp.host.devscan import CREATED, DELETED, MISSED, REMOVED, SIGNALS, UEVENTS_LOST, Card, Tree
from fastdp.host.eventloop import EventLoop
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.host.watch import POLL_PERIOD, Watcher
from fastdp.inventory.kind import Reporter
from fastdp.inventory.unit import Unit
from fastdp.kinds.drm.units import to_unit
from fastdp.model import Error
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.losses import LOSSES
from fastdp.settings import Config

if TYPE_CHECKING:
    from fastdp.kinds.drm.partitions import Partitions

log = logging.getLogger(__name__)

SETTLE = 0.1  # Seconds from an event to the full scan that confirms it.


class Scanner(EventLoop):
    """Reports once from its constructor, so that the first list is complete."""

    def __init__(self, config: Config, to: Reporter) -> None:
        watcher = Watcher(uevents=True, attributes=True)
        super().__init__(
            watcher, WarnOnce(log), work="a scan for cards", warning="cannot scan for cards"
        )
        self._host, self._hold_down, self._to = config.host, config.health.hold_down, to
        self._config = config
        self._partitions: Partitions | None = None
        self._tree = Tree(self._host.sys, self._host.dev)
        self._present: dict[str, Unit] = {}  # By address, like `_whole`.
        self._whole: dict[str, Card] = {}  # Each card as it was when it last had no defect.
        self._owners: dict[str, Card] = {}  # By every node name and devpath that an event may give.
        self._rested_at = 0.0  # New cards are not looked at before this.
        self._watcher.watch(f"{self._host.dev}/{each}" for each in ("dri", "dri/by-path", "accel"))
        self.scan()

    @property
    def cards(self) -> list[Card]:
        return [unit.detail for unit in list(self._present.values())]

    def _advance(self) -> None:
        if monotonic() >= self._report_at:
            self.scan()

    def handle(self, event: int, name: str) -> None:
        owner = self._owners.get(name)
        if event in (DELETED, REMOVED) and owner:
            # Believe the event: sysfs lags behind it, and reading a dying GPU can block.
            self._to.lose(owner.address, f"{name.rpartition('/')[2]} was removed")
            self._present.pop(owner.address, None)
            if event == REMOVED:
                # Earlier uevents were about the removed card. Clear any that were applied to its
                # replacement.
                self._to.amend(owner.address, lambda _verdicts, _now: {})
        elif event in SIGNALS:
            self._signal(event, name)
        elif event in (MISSED, UEVENTS_LOST):
            if event == UEVENTS_LOST:
                LOSSES["uevent_overflows_total"] += 1
                log.warning("the kernel dropped uevents: a GPU may have wedged unnoticed")
            self._scan_soon()
        elif event == CREATED:
            card, now = None, monotonic()
            if now >= self._rested_at:
                card = self._tree.probe(name) or (owner and self._tree.probe(owner.name))
            if card and not card.is_vf:  # A VF's PF must be withdrawn in the same message.
                self._report({**self._present, **self._units([card])}, now)
            elif owner or not name.startswith("renderD"):  # That node comes just before its card.
                self._scan_soon()
        self._report_at = min(self._report_at, monotonic() + SETTLE)

    def scan(self) -> None:
        began, cards = monotonic(), self._tree.scan()
        self._failure.clear()
        report_within = self._report(self._units(cards), began)
        dri = f"{self._host.dev}/dri"
        dead = _is_dead_mount(dri)
        if dead and any(card.driver and not card.is_npu for card in cards):
            raise Error(f"the mount of {dri} is dead, and a GPU is back: exiting to renew it")
        self._report_at = monotonic() + min(POLL_PERIOD if dead else RESCAN_PERIOD, report_within)

    def _scan_soon(self) -> None:
        self._report_at = min(self._report_at, self._rested_at)

    def _signal(self, signal: int, devpath: str) -> None:
        detail, hold_down = self._watcher.detail(), self._hold_down
        with contextlib.suppress(OSError):  # The kernel will not repeat it, so apply it regardless.
            if self._is_outdated(devpath):
                self.scan()
        if owner := self._owners.get(devpath):
            self._to.amend(
                owner.address,
                lambda old, now: uevents.on_signal(old, signal, detail, now, hold_down),
            )

    def _is_outdated(self, devpath: str) -> bool:
        """Whether a uevent is about a card, or a binding of it, that we have not seen yet."""
        if owner := self._owners.get(devpath):
            return owner.address not in self._present or self._tree.probe(owner.name) != owner
        device = self._host.sys + re.sub(r"/(drm|accel)/[^/]*$", "", devpath)
        return any(os.path.isdir(f"{device}/{name}") for name in ("drm", "accel"))

    def _units(self, cards: Iterable[Card]) -> dict[str, Unit]:
        units = {}
        for card in cards:
            unit = self._present.get(card.address)
            if not unit or unit.detail != card:
                unit = to_unit(card, self._host, _defect(card, self._whole.get(card.address)))
            if not unit.hardware.defect:
                self._whole[card.address] = card
            units[card.address] = unit
        return units

    def _report(self, present: dict[str, Unit], began: float) -> float:
        units = list(present.values())
        if not self._partitions and any(unit.detail.is_amd for unit in units):
            from fastdp.kinds.drm.partitions import Partitions

            # Only the first report may wait: later ones would hold up events.
            starting = not self._rested_at
            self._partitions = Partitions(self._config, self._watcher.wake, patient=starting)
        if partitions := self._partitions:
            report_within = min(self._to.report(partitions.arrange(units)), partitions.period)
        else:
            report_within = self._to.report(units)
        if present != self._present:
            self._present = present
            # Present cards come last, since one may have taken over a vanished card's numbers.
            cards = [*self._whole.values(), *self.cards]
            self._owners = {name: card for card in cards for name in _names(card)}
            nodes = {node.name: card.address for card in cards for node in card.nodes}
            self._lose_on_delete(self._to.lose, nodes)
        # In a burst, such as when VFs are made, this leaves half of the time for faults' events.
        self._rested_at = 2 * monotonic() - began
        return report_within


def _defect(card: Card, earlier: Card | None) -> str | None:
    """sysfs lists a card for a while after it went, and drops its driver link first."""
    if missing := card.missing_nodes:
        return f"{missing[0]} was removed"
    if earlier and earlier.driver and not card.driver:
        return "its driver was unbound"
    return None


def _names(card: Card) -> list[str]:
    sysfs = f"{card.devpath}/{'accel' if card.is_npu else 'drm'}/"
    return [card.devpath] + [prefix + node.name for node in card.nodes for prefix in ("", sysfs)]


def _is_dead_mount(path: str) -> bool:
    """/dev/dri is deleted with the last GPU, and a bind mount of it then stays empty for good."""
    try:
        return os.stat(path).st_nlink == 0 and os.path.lexists(path)
    except OSError:
        return False
