"""Passes the kubelet's connections from an instance that stops to the one that follows it.

Up to 1.34 the kubelet drops a resource when the stream of any instance ends, or when the socket of
any instance leaves plugins_registry. So the successor keeps those streams open, with nothing on
them, and those sockets' files in place.
"""

import contextlib
import json
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence

from fastdp.kubelet.handover import connections, peers
from fastdp.kubelet.handover.peers import Status
from fastdp.kubelet.sockets import Socket, identity, unlink

log = logging.getLogger(__name__)

MAX_HELD = 128  # One message carries them all, and the kernel allows it 253 descriptors.


class PeerSocket:
    """Tells peers our status and offers, and holds what they hand over."""

    def __init__(
        self,
        resource: str,
        path: str,
        status: Callable[[], Status],
        offers: Callable[[], object],
        accepts: Callable[[], bool],
    ) -> None:
        self._resource, self._path, self._status, self._accepts = resource, path, status, accepts
        self._offers = offers
        self.held_names: tuple[str, ...] = ()
        self._held: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None
        self._identity: object = None
        self._lock = threading.Lock()
        self._poll = select.epoll()
        self._stop: int | None = None  # An eventfd that wakes the thread.
        self._closed = False

    def start(self) -> None:
        """It has a thread of its own, so that it answers while the loop waits for the kubelet."""
        with self._lock:
            self._stop = os.eventfd(0)
            self._poll.register(self._stop, select.EPOLLIN)
        threading.Thread(target=self._run, args=[self._stop], name="peers", daemon=True).start()

    def keep_in_place(self) -> None:
        """A starting kubelet deletes this socket too. Registration reports a bad directory."""
        with self._lock, contextlib.suppress(OSError):
            if self._closed or (self._identity and identity(self._path) == self._identity):
                return
            self._close_listener()
            self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._listener.setblocking(False)
            self._listener.bind(self._path)
            self._listener.listen()
            self._poll.register(self._listener, select.EPOLLIN)
            self._identity = identity(self._path)

    def give(
        self,
        successor: str,
        sockets: Sequence[Socket],
        early_calls: int,
        stop_serving: Callable[[], None],
    ) -> None:
        """Hands over the connections of these sockets, and all that we hold.

        If the successor takes them, this calls `stop_serving`.
        """
        names = [*self.held_names, *(each.name for each in sockets)]
        ours: dict[int, socket.socket] = {}
        try:
            ours = connections.accepted_on([each.address for each in sockets])
            for copy in ours.values():
                connections.refuse_calls(copy, early_calls)
            with self._lock:
                numbers = [*self._held, *(each.fileno() for each in ours.values())]
                if peers.call(successor, {"hold": names, "quiet": True}, numbers) is not True:
                    return
            for number, copy in ours.items():
                connections.detach(number, copy)
            self.release()
            stop_serving()
            log.info("%s: handed the kubelet's connections over", self._resource)
        except (OSError, ValueError) as error:
            log.warning("%s: cannot hand over: %s", self._resource, error)
        finally:
            for copy in ours.values():
                copy.close()

    def release(self) -> Sequence[str]:
        """Closes the held connections. Returns the names of the files that may now go."""
        with self._lock:
            for number in list(self._held):
                self._drop(number)
            names, self.held_names = self.held_names, ()
        return names

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._close_listener()
                if self._stop is not None:
                    os.eventfd_write(self._stop, 1)

    def _run(self, stop: int) -> None:
        while not self._closed:
            for number, _ in self._poll.poll():
                try:
                    self._serve(number)
                except (BlockingIOError, ValueError):
                    continue
                except OSError:  # If descriptors are short, the listener stays readable.
                    time.sleep(0.05)
        with self._lock:
            self._poll.close()
            os.close(stop)

    def _serve(self, number: int) -> None:
        with self._lock:
            if number in self._held:
                self._check(number)
                return
            if not self._listener or number != self._listener.fileno():
                return
            connection, _ = self._listener.accept()
        with connection:
            connection.settimeout(peers.TIMEOUT)
            data, numbers, *_ = socket.recv_fds(connection, peers.MAX_MESSAGE_BYTES, 2 * MAX_HELD)
            with contextlib.ExitStack() as received:
                sockets = [received.enter_context(socket.socket(fileno=each)) for each in numbers]
                match json.loads(data):
                    case {"hold": list(names), **more} if all(isinstance(n, str) for n in names):
                        for each in () if "quiet" in more else sockets:  # They are from 0.2.0.
                            connections.refuse_calls(each)
                        answer: object = self._hold(names, sockets)
                    case {"offers": _}:
                        answer = self._offers()
                    case _:
                        answer = self._status()._asdict()
            connection.send(json.dumps(answer).encode())

    def _hold(self, names: Sequence[str], sockets: Sequence[socket.socket]) -> bool:
        with self._lock:
            if self._closed or not self._accepts() or len(self.held_names) + len(names) > MAX_HELD:
                return False
            for copy in [each.dup() for each in sockets]:
                self._held[copy.fileno()] = copy
                self._poll.register(copy, select.EPOLLIN)
            self.held_names += tuple(names)
        log.info("%s: took over from another instance", self._resource)
        return True

    def _check(self, number: int) -> None:
        """Discards what the kubelet sends, until it hangs up."""
        try:
            data = self._held[number].recv(peers.MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except ConnectionError:
            data = b""
        if not data:
            self._drop(number)

    def _drop(self, number: int) -> None:
        with self._held.pop(number), contextlib.suppress(ValueError):  # The poll may be closed.
            self._poll.unregister(number)

    def _close_listener(self) -> None:
        unlink(self._path)
        if self._listener:
            self._listener.close()
        self._listener = self._identity = None
