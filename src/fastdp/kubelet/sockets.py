"""Owning gRPC sockets in a directory shared with the kubelet and with other instances."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from fastdp.api import rpc
from fastdp.api.shortcuts import Receiver
from fastdp.kubelet.spare import SpareSocket
from fastdp.model import Error
from fastdp.parsing.names import slug
from fastdp.runtime.calls import Pool

MAX_PATH_BYTES = 107
WORKERS = 128  # Every pod's Prepare may wait for the API server.
_STOP_TIMEOUT = 0.25  # Seconds. A server cannot finish stopping while a client does not read.


def family(resource: str) -> str:
    """How the names of a resource's sockets start. Releases find each other by it."""
    return f"fastdp-{slug(resource)}-"


def is_stranger(name: str) -> bool:
    """Whether it names the socket of a plugin other than fastdp."""
    return name.endswith(".sock") and not name.startswith(("fastdp-", "kubelet.sock"))


def identity(path: str) -> tuple[int, int] | None:
    """Tells a socket from a later one at the same path, which may well reuse its inode."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino


def try_connect(path: str) -> int:
    """The errno of connecting to a socket, or 0."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            return probe.connect_ex(path)
    except OSError as error:
        return error.errno or errno.EIO


def check_descriptors() -> None:
    """gRPC aborts the process if it runs out while it makes a server or a channel."""
    spare = []
    try:
        for _ in range(8):
            spare.append(os.eventfd(0))
    except OSError as error:
        raise Error(f"cannot register: {error.strerror}") from None
    finally:
        for descriptor in spare:
            os.close(descriptor)


def unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class Socket(NamedTuple):
    name: str
    path: str
    address: str  # The temporary path that it was bound to, which its connections still report.
    server: grpc.Server


class Sockets:
    """One instance's sockets for a resource, oldest first.

    Each has a name that was never used before: later kubelets refuse a path that they still hold,
    and then refuse it for good.
    """

    def __init__(
        self, directory: str, resource: str, handlers: Sequence[grpc.GenericRpcHandler]
    ) -> None:
        self.directory, self._family, self._handlers = directory, family(resource), handlers
        size = len(os.fsencode(os.path.join(directory, self._new_name())))
        if size > MAX_PATH_BYTES:
            raise Error(f"a socket path in it takes {size} bytes; the limit is {MAX_PATH_BYTES}")
        self.open: tuple[Socket, ...] = ()
        self._pool, self._spare = Pool(WORKERS, "grpc"), SpareSocket(directory, resource)
        self._lock = threading.Lock()  # This keeps `shut_down` from racing with `add`.
        self._shut_down = False

    @property
    def running_calls(self) -> int:
        return self._pool.running

    def in_place(self) -> bool:
        """Whether the newest socket's file is there."""
        return any(os.path.exists(each.path) for each in self.open[-1:])

    def keep_spare(self) -> None:
        """Lets `restore_newest` undo the deletion of its file, until `remove_spare`."""
        with self._lock:
            for each in self.open[-1:]:
                self._spare.keep(each.path)

    def restore_newest(self) -> bool:
        with self._lock:
            return any(self._spare.restore(each.path) for each in self.open[-1:])

    def remove_spare(self) -> None:
        self._spare.remove()

    def add(self) -> None:
        """gRPC binds a temporary name, and a rename moves the socket into place.

        So the socket is listening when it appears, and gRPC cannot unlink it when it stops.
        """
        name = self._new_name()
        path = os.path.join(self.directory, name)
        temporary = os.path.abspath(os.path.join(self.directory, f".{name.removesuffix('.sock')}"))
        with self._lock:
            if self._shut_down:
                raise Error("stopping")
            # gRPC says only "failed to bind", and says it on stderr each time.
            with socket.socket(socket.AF_UNIX) as trial:
                trial.bind(temporary)
            server = rpc.server(Receiver(self._pool, self._pool.post), self._handlers)
            try:
                server.add_insecure_port(rpc.target(temporary))
            except RuntimeError:
                raise OSError(errno.EIO, "gRPC could not bind it") from None
            server.start()
            self.open += (Socket(name, path, temporary, server),)
            try:
                os.rename(temporary, path)
            except OSError:  # A starting kubelet deletes every socket.
                self.open = self.open[:-1]
                server.stop(None)
                raise

    def close(self, sockets: Sequence[Socket], *, keep_files: bool = False) -> None:
        """Ends every call on these sockets."""
        with self._lock:
            for each in (each for each in self.open if each in sockets):
                if not keep_files:
                    unlink(each.path)
                each.server.stop(0).wait(_STOP_TIMEOUT)
            self.open = tuple(each for each in self.open if each not in sockets)

    def shut_down(self) -> None:
        with self._lock:
            self._shut_down = True
        self.close(self.open)
        self._spare.remove()

    def _new_name(self) -> str:
        return f"{self._family}{os.urandom(3).hex()}.sock"
