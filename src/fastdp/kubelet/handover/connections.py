"""Takes open connections away from gRPC, so that they can outlive this process's server."""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Collection, Iterator

_GO_AWAY = struct.Struct(">xHBxIII")  # An HTTP/2 frame: length, type, stream, last stream, error.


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


def refuse_calls(connection: socket.socket, early_calls: int = 0) -> None:
    """Has the client fail every call but its stream, whether in flight or yet to come.

    Nobody answers on a connection that was handed over, and Allocate has no deadline. Only the
    client knows which calls are open, since gRPC may have read one and never passed it on.
    The client numbers its calls 1, 3, 5. The stream follows the request for our options, unless
    some of the `early_calls` got in between.
    """
    try:
        connection.send(_GO_AWAY.pack(8, 7, 0, 3 + 2 * early_calls, 0), socket.MSG_DONTWAIT)
    except OSError:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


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
