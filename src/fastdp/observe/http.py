"""A read-only HTTP server on one thread, which never waits for any one client."""

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from fastdp.model import Error

MAX_CLIENTS = 64  # past that, the oldest makes way
MAX_HEAD = 8192
DEADLINE = 10.0  # for a whole request and its reply
_REST = 3  # after making a reply, it idles this many times as long


class Reply(NamedTuple):
    body: str
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Routes = Mapping[str, Callable[[], Reply]]


@dataclass
class _Client:
    deadline: float
    received: bytes = b""
    unsent: memoryview | None = None


def listen(flag: str, address: str, port: int) -> socket.socket:
    """The address * means all of them."""
    try:
        if address == "*" and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address.strip("*"), port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else "no such address"
        raise Error(f"{flag} {port}: cannot listen on {address}: {why}") from None


class Server:
    def __init__(self, listener: socket.socket, routes: Routes) -> None:
        self._listener, self._routes = listener, routes
        self._clients: dict[socket.socket, _Client] = {}  # oldest first
        self._selector = selectors.PollSelector()
        self._stopped = False
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def run(self) -> None:
        while not self._stopped:
            oldest = next(iter(self._clients.values()), None)
            ready = self._selector.select(oldest.deadline - time.monotonic() if oldest else None)
            for key, _ in ready:
                if key.fileobj is self._listener:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._clients:
                    self._serve(key.fileobj)
            for connection, client in list(self._clients.items()):
                if client.deadline <= time.monotonic() or len(self._clients) > MAX_CLIENTS:
                    self._drop(connection)

    def stop(self) -> None:
        self._stopped = True
        self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors, the listener would stay ready
            return
        connection.setblocking(False)
        self._clients[connection] = _Client(time.monotonic() + DEADLINE)
        self._selector.register(connection, selectors.EVENT_READ)

    def _serve(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        with contextlib.suppress(BlockingIOError):
            try:
                if client.unsent is None:
                    self._receive(connection, client)
                elif not (rest := client.unsent[connection.send(client.unsent) :]):
                    self._drop(connection)
                else:
                    client.unsent = rest
            except (ConnectionError, TimeoutError):
                self._drop(connection)

    def _receive(self, connection: socket.socket, client: _Client) -> None:
        if not (data := connection.recv(MAX_HEAD)):
            raise ConnectionError
        client.received += data
        if b"\n\n" in client.received.replace(b"\r", b"") or len(client.received) > MAX_HEAD:
            started = time.thread_time()
            client.unsent = memoryview(self._answer(client.received))
            # So that no scraper can take the GIL, or a core, from the report of a lost GPU.
            time.sleep(_REST * (time.thread_time() - started))
            self._selector.modify(connection, selectors.EVENT_WRITE)

    def _answer(self, head: bytes) -> bytes:
        words = head.partition(b"\n")[0].decode("latin-1").split()
        if len(head) > MAX_HEAD or len(words) != 3:
            reply = Reply("bad request\n", HTTPStatus.BAD_REQUEST)
        elif words[0] not in ("GET", "HEAD"):
            reply = Reply("this server is read-only\n", HTTPStatus.METHOD_NOT_ALLOWED)
        elif route := self._routes.get(words[1].partition("?")[0]):
            reply = route()
        else:
            reply = Reply(f"routes: {' '.join(self._routes)}\n", HTTPStatus.NOT_FOUND)
        body = reply.body.encode(errors="replace")
        return (
            f"HTTP/1.1 {reply.status.value} {reply.status.phrase}\r\n"
            f"Content-Type: {reply.content_type}\r\nContent-Length: {len(body)}\r\n"
            "Allow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
        ).encode() + (b"" if words[:1] == ["HEAD"] else body)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._clients[connection]
        connection.close()
