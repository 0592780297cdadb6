"""Keeps one ListAndWatch stream up to date."""

import threading
from collections.abc import Iterator
from time import monotonic, sleep

import grpc

from fastdp.api.shortcuts import Sender
from fastdp.deviceplugin.catalog import Catalog, Catalogs
from fastdp.health.counters import Counters
from fastdp.inventory.inventory import Inventory, Snapshot
from fastdp.kubelet.link import Link
from fastdp.runtime.latency import event_time

# Seconds to pause after sending a loss. gRPC's writer and the kubelet may be waiting for this CPU,
# and updating our own tables first would delay them.
_SEND_TIME = 0.0005


class Lister:
    """The thread that publishes a change of health starts the kubelet's send itself, if it can.

    Otherwise it wakes the stream's own thread, which alone may wait for the client. One send is
    under way at a time, and each takes the newest snapshot, so no list is stale or out of order.
    """

    def __init__(
        self,
        context: grpc.ServicerContext,
        inventory: Inventory,
        catalogs: Catalogs,
        counters: Counters,
        link: Link,
    ) -> None:
        self._inventory, self._catalogs, self._counters, self._link = (
            inventory,
            catalogs,
            counters,
            link,
        )
        self._sending = threading.Lock()  # It is held from choosing a list until that has left.
        self._stream, self._sender = link.open(context), Sender(context, self._sending.release)
        self._sent: bytes | None = None
        self._resends = 0
        self._catalog = Catalog([])  # It is the one that `_sent` came from.

    def lists(self) -> Iterator[bytes]:
        stream, inventory = self._stream, self._inventory
        if self._link.is_kubelets(stream):
            inventory.subscribe(self._on_change)
            inventory.subscribe_to_losses(self._on_loss)
        else:  # Other clients must not take the publisher's time from the kubelet.
            inventory.subscribe(stream.wake)
        try:
            while stream.wait():
                with self._sending:
                    snapshot, caused_at = inventory.settled(), inventory.caused_at
                    if stream.muted:
                        continue
                    if self._resends != stream.resends:
                        self._sent, self._resends = None, stream.resends
                    self._catalog = self._catalogs.of(snapshot.items)
                    listing = self._catalog.listing(snapshot.faults)
                    if listing != self._sent:
                        yield listing
                        if self._sent is not None and self._link.is_kubelets(stream):
                            self._counters.sent(monotonic() - caused_at)
                    self._sent = listing
        finally:
            inventory.unsubscribe(self._on_change, self._on_loss, stream.wake)

    def _on_loss(self, name: str, stays_listed: bool) -> None:
        if self._sending.acquire(False):
            listing = self._catalog.after_loss(self._sent or b"", name, stays_listed)
            if self._send(listing):
                sleep(_SEND_TIME)

    def _on_change(self, snapshot: Snapshot) -> None:
        began = False
        if self._sending.acquire(False):
            # New devices need encoding, which the publisher must not wait for.
            is_encoded = self._catalogs.ready(snapshot.items) is self._catalog
            began = self._send(self._catalog.listing(snapshot.faults) if is_encoded else None)
        if not began:
            self._stream.wake()

    def _send(self, listing: bytes | None) -> bool:
        """Returns whether a send began. `_sending` is released when that ends, or else now."""
        earlier, stream = self._sent, self._stream
        # A stream that was muted has missed changes, and its own thread must send them all.
        is_current = not stream.muted and self._resends == stream.resends
        if listing is not None and earlier not in (None, listing) and is_current:
            self._sent = listing
            if self._sender.send(listing):
                self._counters.sent(monotonic() - event_time())
                return True
            self._sent = earlier
        self._sending.release()
        return False
