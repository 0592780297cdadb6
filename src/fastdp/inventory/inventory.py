"""One resource's current snapshot, and the subscribers to its changes."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from fastdp.inventory.kind import Item, Kind
from fastdp.model import Faults, is_lost
from fastdp.runtime.latency import event_time
from fastdp.settings import Resource


class Snapshot(NamedTuple):
    resource: Resource
    kind: Kind
    items: tuple[Item, ...]  # The same object for as long as only health changes.
    faults: Faults  # By device name.

    def present(self) -> list[Item]:
        """The items that exist, healthy or not. A lost one's nodes may be another's by now."""
        return [item for item in self.items if not is_lost(self.faults.get(item.unit.name, ()))]


Subscriber = Callable[[Snapshot], object]
LossSubscriber = Callable[[str, bool], object]
"""Takes the name of a lost device, and whether it stays listed."""


class Inventory:
    """Only the board publishes. Any thread may read `snapshot`."""

    def __init__(self, resource: Resource, kind: Kind) -> None:
        self.snapshot = Snapshot(resource, kind, (), {})
        self.caused_at = 0.0  # When the event behind the snapshot was received.
        self._subscribers: tuple[Subscriber, ...] = ()
        self._loss_subscribers: tuple[LossSubscriber, ...] = ()
        self._subscribing = threading.Lock()
        self._announced, self._announcing = False, threading.Lock()

    def announce_loss(self, name: str, stays_listed: bool) -> None:
        """Tells of a loss before the snapshot with it is worked out. `publish` must follow."""
        self._announced = self._announcing.acquire()
        for subscriber in self._loss_subscribers:
            subscriber(name, stays_listed)

    def publish(self, snapshot: Snapshot) -> bool:
        """Returns whether it differs from the last one."""
        if changed := snapshot != self.snapshot:
            self.caused_at, self.snapshot = event_time(), snapshot
        if self._announced:
            self._announced = False
            self._announcing.release()
        for subscriber in self._subscribers if changed else ():
            subscriber(snapshot)
        return changed

    def settled(self) -> Snapshot:
        """The snapshot, once it has every loss that was announced."""
        with self._announcing:
            return self.snapshot

    def subscribe(self, subscriber: Subscriber) -> None:
        """Subscribers run in the publisher's thread, newest first, and must not block."""
        with self._subscribing:
            self._subscribers = (subscriber, *self._subscribers)

    def subscribe_to_losses(self, subscriber: LossSubscriber) -> None:
        with self._subscribing:
            self._loss_subscribers = (subscriber, *self._loss_subscribers)

    def unsubscribe(self, *gone: Subscriber | LossSubscriber) -> None:
        with self._subscribing:
            self._subscribers = tuple(s for s in self._subscribers if s not in gone)
            self._loss_subscribers = tuple(s for s in self._loss_subscribers if s not in gone)
