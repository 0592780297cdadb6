"""One resource's current snapshot, and hearing of the next."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastdp.model import Device, Fault, Faults

HEAD_START = 0.005
"""How long other work waits after a change, so that the stream's thread gets the GIL first."""


class Snapshot(NamedTuple):
    devices: tuple[Device, ...]
    faults: Faults  # by device name


EMPTY = Snapshot((), {})


Subscriber = Callable[[Snapshot], object]


_event = threading.local()


def note_event() -> None:
    """What this thread publishes next is owed to something that it has just heard."""
    _event.time = time.monotonic()


class Inventory:
    """One thread at a time publishes; any may read `snapshot`."""

    def __init__(self) -> None:
        self.snapshot = EMPTY
        self.caused_at = 0.0  # when the event behind the snapshot was heard
        self._subscribers: tuple[Subscriber, ...] = ()
        self._subscribing = threading.Lock()

    def publish(self, snapshot: Snapshot) -> None:
        if snapshot != self.snapshot:
            self.caused_at = getattr(_event, "time", None) or time.monotonic()
            self.snapshot = snapshot
            for subscriber in self._subscribers:
                subscriber(snapshot)

    def report(self, devices: Iterable[Device]) -> None:
        """Publishes devices that carry their own health."""
        devices = tuple(devices)
        self.publish(Snapshot(devices, {d.name: self._dated(d) for d in devices if d.fault}))

    def _dated(self, device: Device) -> tuple[Fault, ...]:
        known = self.snapshot.faults.get(device.name)
        if known and known[0].reason == device.fault:
            return known
        return (Fault("source", str(device.fault), time.time()),)

    def subscribe(self, subscriber: Subscriber, *, last: bool = False) -> None:
        """Subscribers run in the publisher's thread, newest first, and must not block."""
        with self._subscribing:
            others = self._subscribers
            self._subscribers = (*others, subscriber) if last else (subscriber, *others)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        with self._subscribing:
            self._subscribers = tuple(s for s in self._subscribers if s != subscriber)
