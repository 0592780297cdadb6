"""HTTP to the API server. urllib3 would take 3 MiB more, and httpx 4.5."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterator
from functools import partial
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from time import monotonic
from urllib.parse import urlsplit

from fastdp import __version__
from fastdp.cluster.access import Access

TIMEOUT = 10.0  # Seconds, for each step of a call.
_MAX_IDLE, _IDLE_TIME = 4, 5.0  # A load balancer may drop an older connection without a word.
# A watch is silent until something changes, so only these tell that the server's host has died.
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)


class Connections:
    """Thread-safe. Each call has a connection to itself."""

    def __init__(self, access: Access) -> None:
        self._access, self._url, self._lock = access, urlsplit(access.server), threading.Lock()
        self._idle: list[tuple[HTTPConnection, float]] = []  # With the end of its last call.

    @contextlib.contextmanager
    def call(
        self, method: str, target: str, body: bytes | None, kind: str, timeout: float
    ) -> Iterator[HTTPResponse]:
        """Raises OSError, HTTPException or ValueError."""
        headers = {"User-Agent": f"fastdp/{__version__}", "Content-Type": kind}
        send = partial(self._send, method, target, body, headers, timeout)
        with send(first := self._access.authorization()) as response:
            if response.status == 401:
                self._access.expire()
            if response.status != 401 or (renewed := self._access.authorization()) == first:
                yield response
                return
        with send(renewed) as response:
            yield response

    @contextlib.contextmanager
    def _send(
        self,
        method: str,
        target: str,
        body: bytes | None,
        headers: dict[str, str],
        timeout: float,
        authorization: str | None,
    ) -> Iterator[HTTPResponse]:
        headers = {**headers, "Authorization": authorization} if authorization else headers
        with contextlib.ExitStack() as closing:
            connection = self._reuse() or self._connect(min(timeout, TIMEOUT))
            closing.callback(connection.close)
            connection.sock.settimeout(timeout)
            connection.request(method, self._url.path.rstrip("/") + target, body, headers)
            yield (response := connection.getresponse())
            with self._lock:
                if response.isclosed() and connection.sock and len(self._idle) < _MAX_IDLE:
                    self._idle.append((connection, monotonic()))
                    closing.pop_all()

    def _reuse(self) -> HTTPConnection | None:
        with self._lock:
            while self._idle:
                (connection, since), hang_up = self._idle.pop(), select.poll()
                hang_up.register(connection.sock, select.POLLIN)
                if monotonic() < since + _IDLE_TIME and not hang_up.poll(0):
                    return connection
                connection.close()
        return None

    def _connect(self, timeout: float) -> HTTPConnection:
        connection = (
            HTTPConnection(self._url.netloc, timeout=timeout)
            if self._url.scheme == "http"
            else HTTPSConnection(self._url.netloc, timeout=timeout, context=self._access.tls)
        )
        connection.connect()
        for option in _KEEPALIVE:
            connection.sock.setsockopt(*option)
        return connection
