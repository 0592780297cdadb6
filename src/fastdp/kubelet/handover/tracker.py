"""Follows the other instances from one look to the next."""

import math
import os
from collections.abc import Callable, Sequence
from time import monotonic

from fastdp.kubelet.handover.peers import Neighbourhood, Peer, Status, outclassed, socket_names
from fastdp.kubelet.sockets import unlink

_PERIOD = 0.05  # No event tells that a peer's status has changed, or that it was killed.
_LINGER = 1.0  # A starting kubelet deletes a peer's sockets, so its absence counts only after this.
_RESENDS = (0.0, 0.1, 1.0)  # We cannot see when the kubelet has read a peer's last message.


class PeerTracker:
    """Belongs to the registration loop's thread, except that any thread may read `peers`."""

    def __init__(
        self,
        neighbours: Neighbourhood,
        own: Callable[[], Status],
        *,
        on_lost: Callable[[], None],
        on_resend: Callable[[], None],
    ) -> None:
        """`on_lost` is called when a peer's socket goes and nobody holds it. `on_resend` is called
        a few times after any peer has gone.
        """
        self._neighbours, self._own = neighbours, own
        self._on_lost, self._on_resend = on_lost, on_resend
        self.peers: Sequence[Peer] = ()
        self._deleted: set[str] = set()
        self._resend_at: list[float] = []
        self._outclassed_until = 0.0
        self._failed = False

    @property
    def outclassed(self) -> bool:
        return monotonic() < self._outclassed_until

    @property
    def next_look(self) -> float:
        polling = self.peers or self._failed or self._outclassed_until
        return min([monotonic() + _PERIOD if polling else math.inf, *self._resend_at])

    def note_deleted(self, name: str) -> None:
        """This catches an instance that came and went between two looks."""
        if self._neighbours.is_sibling(name):
            self._deleted.add(name)

    def forget_deleted(self) -> None:
        self._deleted = set()

    def look(self) -> None:
        try:
            peers, dead = self._neighbours.look(self._own)
        except OSError:  # A failed look is no answer, so the last one stands.
            self._failed = True
        else:
            self._failed = False
            self._compare(peers, dead)
        if outclassed(ours := self._own(), self.peers):
            self._outclassed_until = monotonic() + _LINGER
        elif self.peers or (ours.offers and ours.works) or not self.outclassed:
            self._outclassed_until = 0.0
        if self._resend_at and monotonic() >= self._resend_at[0]:
            del self._resend_at[0]
            self._on_resend()

    def _compare(self, peers: Sequence[Peer], dead: Sequence[str]) -> None:
        for path in dead:
            unlink(path)
            self.note_deleted(os.path.basename(path))
        earlier, self.peers = self.peers, peers
        expected = self._deleted | {name for peer in earlier for name in peer.status.sockets}
        self.forget_deleted()
        if expected - socket_names([self._own(), *(peer.status for peer in peers)]):
            self._on_lost()
        if len(peers) < len(earlier):
            self._resend_at = [monotonic() + each for each in _RESENDS]
