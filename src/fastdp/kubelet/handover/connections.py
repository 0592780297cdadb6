"""Takes open connections away from gRPC, so that they can outlive this process's server."""

import contextlib
import os
import select
import socket
from collections.abc import Collection, Iterator

_HEADER_BYTES, _HEADERS = 9, 1  # An HTTP/2 frame's header, and the type that starts a call.


def accepted_on(addresses: Collection[str]) -> dict[int, socket.socket]:
    """Copies of the open connections that came in on these addresses, by gRPC's descriptor."""
    return {number: copy for number, copy in _sockets() if _keep_if_accepted(copy, addresses)}


def detach(number: int, copy: socket.socket) -> None:
    """Swaps a dead socket in under gRPC's descriptor.

    A server that stops ends its streams and shuts its connections down, whoever else holds them.
    After this it does that to the dead socket, and the client notices nothing.
    """
    dead, other_end = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with dead, other_end, contextlib.suppress(OSError):
        if os.path.sameopenfile(number, copy.fileno()):  # gRPC may have closed it meanwhile.
            os.dup2(dead.fileno(), number, inheritable=False)


def starts_a_call(data: bytes) -> bool:
    """Whether these HTTP/2 frames need an answer. An idle client sends only pings and credit."""
    while len(data) >= _HEADER_BYTES:
        if data[3] == _HEADERS:
            return True
        data = data[_HEADER_BYTES + int.from_bytes(data[:3]) :]
    return False


def _sockets() -> Iterator[tuple[int, socket.socket]]:
    """gRPC does not tell its descriptors, so this copies each socket of the process in turn."""
    links = {}
    for name in os.listdir("/proc/self/fd"):  # All are read first, or we would copy our copies.
        with contextlib.suppress(OSError):
            links[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    for number in [number for number, link in links.items() if link.startswith("socket:")]:
        with contextlib.suppress(OSError):
            copy = os.dup(number)
            try:
                # With the flag, Python leaves the blocking mode of the original alone.
                yield number, socket.socket(type=socket.SOCK_NONBLOCK, fileno=copy)
            except OSError:
                os.close(copy)


def _keep_if_accepted(copy: socket.socket, addresses: Collection[str]) -> bool:
    with contextlib.suppress(OSError):
        if copy.getsockname() in addresses:
            copy.getpeername()  # This fails for the listener.
            hung_up = select.poll()
            hung_up.register(copy, select.POLLRDHUP)
            if not hung_up.poll(0):
                return True
    copy.close()
    return False
