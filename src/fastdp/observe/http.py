"""A read-only HTTP server, whose probes wait for no client and no other route."""

import os
import selectors
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from http import HTTPStatus
from typing import NamedTuple

import h11

from fastdp.model import Error
from fastdp.runtime.calls import Pool
from fastdp.runtime.text import describe

MAX_CLIENTS = 64  # Past this, the oldest connection is closed.
MAX_HEAD = 8192  # Bytes in a request's line and headers.
DEADLINE = 10.0  # Seconds for a whole request and its reply.
_IDLE_RATIO = 3  # After making a reply, its thread sleeps this many times as long as that took.


class Reply(NamedTuple):
    body: str
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Routes = Mapping[str, Callable[[], Reply]]


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self.deadline = time.monotonic() + DEADLINE
        self.reply: Future[Reply] = Future()
        self._connection, self._http = connection, h11.Connection(h11.SERVER, MAX_HEAD)
        self._unsent: memoryview | None = None
        self._head_only = False

    def receive(self) -> str | Reply | None:
        """Reads what has arrived. Returns the path that is asked for, or a refusal."""
        if not (data := self._connection.recv(MAX_HEAD)):
            raise ConnectionError
        self._http.receive_data(data)
        try:
            request = self._http.next_event()
        except h11.RemoteProtocolError:
            return Reply("bad request\n", HTTPStatus.BAD_REQUEST)
        if not isinstance(request, h11.Request):
            return None
        if request.method not in (b"GET", b"HEAD"):
            return Reply("this server is read-only\n", HTTPStatus.METHOD_NOT_ALLOWED)
        self._head_only = request.method == b"HEAD"
        return request.target.decode().partition("?")[0]

    def await_reply(self, reply: Future[Reply], eventfd: int) -> None:
        self.reply = reply
        reply.add_done_callback(lambda _: os.eventfd_write(eventfd, 1))

    def send(self) -> bool:
        """Returns whether the whole reply has been sent."""
        self._unsent = self._unsent or self._encode(self.reply.result())
        self._unsent = self._unsent[self._connection.send(self._unsent) :]
        return not self._unsent

    def _encode(self, reply: Reply) -> memoryview:
        body = reply.body.encode(errors="replace")
        headers = [
            ("Content-Type", reply.content_type),
            ("Content-Length", str(len(body))),
            ("Allow", "GET, HEAD"),
            ("X-Content-Type-Options", "nosniff"),
            ("Connection", "close"),
        ]
        head = h11.Response(status_code=reply.status, reason=reply.status.phrase, headers=headers)
        return memoryview(self._http.send(head) + (b"" if self._head_only else body))


def _call(route: Callable[[], Reply]) -> Reply:
    started = time.thread_time()
    try:
        return route()
    except Exception as error:  # A failing route must cost nothing but its own reply.
        return Reply(f"{describe(error)}\n", HTTPStatus.INTERNAL_SERVER_ERROR)
    finally:
        # The pause keeps a scraper from taking the GIL, or a core, from the report of a lost GPU.
        time.sleep(_IDLE_RATIO * (time.thread_time() - started))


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
    def __init__(self, listener: socket.socket, probes: Routes, queries: Routes) -> None:
        """A second thread answers the queries, one at a time."""
        self._listener, self._probes, self._queries = listener, probes, queries
        self._worker, self._answered = Pool(1, "query"), os.eventfd(0)
        self._clients: dict[socket.socket, _Client] = {}  # The oldest comes first.
        self._selector = selectors.PollSelector()
        self._stopped = False
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._answered, selectors.EVENT_READ)

    def run(self) -> None:
        while not self._stopped:
            oldest = next(iter(self._clients.values()), None)
            ready = self._selector.select(oldest.deadline - time.monotonic() if oldest else None)
            for key, events in ready:
                if key.fileobj is self._listener:
                    self._accept()
                elif key.fileobj == self._answered:
                    os.eventfd_read(self._answered)
                elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._clients:
                    self._serve(key.fileobj, events)
            for connection, client in list(self._clients.items()):
                if client.deadline <= time.monotonic() or len(self._clients) > MAX_CLIENTS:
                    self._drop(connection)
                elif client.reply.done() and connection not in self._selector.get_map():
                    self._selector.register(connection, selectors.EVENT_WRITE)

    def stop(self) -> None:
        self._stopped = True
        self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            # Without a free descriptor the listener stays ready, and we would spin.
            time.sleep(0.01)
            return
        connection.setblocking(False)
        self._clients[connection] = _Client(connection)
        self._selector.register(connection, selectors.EVENT_READ)

    def _serve(self, connection: socket.socket, events: int) -> None:
        client = self._clients[connection]
        try:
            if events & selectors.EVENT_WRITE:
                if client.send():
                    self._drop(connection)
            elif (asked := client.receive()) is not None:
                self._selector.unregister(connection)
                self._answer(client, asked)
        except BlockingIOError:
            pass
        except (ConnectionError, TimeoutError):
            self._drop(connection)

    def _answer(self, client: _Client, asked: str | Reply) -> None:
        if isinstance(asked, Reply):
            client.reply.set_result(asked)
        elif asked in self._probes:
            client.reply.set_result(_call(self._probes[asked]))
        elif asked in self._queries:
            client.await_reply(self._worker.submit(_call, self._queries[asked]), self._answered)
        else:
            routes = " ".join([*self._probes, *self._queries])
            client.reply.set_result(Reply(f"routes: {routes}\n", HTTPStatus.NOT_FOUND))

    def _drop(self, connection: socket.socket) -> None:
        if connection in self._selector.get_map():
            self._selector.unregister(connection)
        self._clients.pop(connection).reply.cancel()
        connection.close()
