"""Keeps one ListAndWatch stream up to date."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic

import grpc

from fastdp.allocations.state import NodeState
from fastdp.api.shortcuts import Sender
from fastdp.deviceplugin.catalog import Catalog
from fastdp.inventory.snapshot import Listed, Snapshot
from fastdp.kubelet.link import Link


class Lister:
    """The thread that publishes a change of health starts the kubelet's send itself, if it can.

    Otherwise it wakes the stream's own thread, which alone may wait for the client. One send is
    under way at a time, and each takes the newest snapshot, so no list is stale or out of order.
    """

    def __init__(
        self,
        context: grpc.ServicerContext,
        resource: str,
        state: NodeState,
        catalog_of: Callable[[Sequence[Listed]], Catalog],
        link: Link,
    ) -> None:
        self._resource, self._state = resource, state
        self._catalog_of, self._link = catalog_of, link
        self._sending = threading.Lock()  # It is held from choosing a list until that has left.
        self._stream, self._sender = link.open(context), Sender(context, self._on_sent)
        self._sent: bytes | None = None
        self._lost = list[str]()  # The losses that are ahead of the snapshot, and not yet sent.
        self._told_at = 0.0  # When the last of them was sent.
        self._resends = 0
        self._catalog = Catalog(())  # It is the one that `_sent` came from.

    def lists(self) -> Iterator[bytes]:
        stream, is_kubelets = self._stream, self._link.is_kubelets(self._stream)
        # Other clients must not take the publisher's time from the kubelet.
        hooks = (self._on_change, self._on_loss) if is_kubelets else (stream.wake, None)
        with self._state.streams.subscribed(self._resource, *hooks):
            while stream.wait():
                with self._sending:
                    snapshot = self._state.snapshot()
                    if stream.muted:
                        continue
                    if self._resends != stream.resends:
                        self._sent, self._resends = None, stream.resends
                    self._catalog = self._catalog_of(snapshot.lists.get(self._resource, ()))
                    listing = self._catalog.listing(snapshot.faults)
                    if listing != self._sent:
                        yield listing
                        if self._sent is not None and self._link.is_kubelets(stream):
                            self._count(snapshot, monotonic())
                    self._sent = listing

    def _on_loss(self, keys: Iterable[str]) -> None:
        """A loss that cannot be sent now goes after the present send, or else with the snapshot."""
        self._lost.extend(keys)
        if self._lost and self._sending.acquire(False):
            listing, lost, self._lost = self._sent or b"", self._lost, []
            for key in lost:
                listing = self._catalog.after_loss(listing, key)
            if self._send(listing):
                self._told_at = monotonic()

    def _on_sent(self) -> None:
        self._sending.release()
        self._on_loss(())  # This sends the losses that came during that send.

    def _on_change(self, snapshot: Snapshot) -> None:
        catalog, told_at, self._lost, self._told_at = self._catalog, self._told_at, [], 0.0
        if told_at > snapshot.caused_at:
            self._count(snapshot, told_at)
        # New devices need encoding, which the publisher must not wait for.
        is_encoded = snapshot.lists.get(self._resource, ()) == catalog.rows
        listing = catalog.listing(snapshot.faults) if is_encoded else None
        if not self._sending.acquire(False):
            self._stream.wake()
        elif listing is not None and listing == self._sent:
            self._sending.release()
        elif self._send(listing if catalog is self._catalog else None):
            self._count(snapshot, monotonic())
        else:
            self._stream.wake()

    def _send(self, listing: bytes | None) -> bool:
        """Returns whether a send began. `_sending` is released when that ends, or else now."""
        earlier, stream = self._sent, self._stream
        # A stream that was muted has missed changes, and its own thread must send them all.
        is_current = not stream.muted and self._resends == stream.resends
        if listing is not None and earlier not in (None, listing) and is_current:
            self._sent = listing
            if self._sender.send(listing):
                return True
            self._sent = earlier
        self._sending.release()
        return False

    def _count(self, snapshot: Snapshot, sent_at: float) -> None:
        self._state.counters.sent(self._resource, sent_at - snapshot.caused_at)
