"""Owning a gRPC socket in a directory shared with the kubelet and with other instances."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from fastdp.api import rpc
from fastdp.limits import slug
from fastdp.model import Error

MAX_PATH_BYTES = 107
WORKERS = 16


def identity(path: str) -> tuple[int, int] | None:
    """Tells a socket from a later one at the same path, which may well reuse its inode."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino


def knock(path: str) -> int:
    """The errno of connecting to a socket, or 0."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path)


class Socket:
    """A socket whose name is this instance's alone, so no two instances fight over a path."""

    def __init__(self, directory: str, resource: str) -> None:
        self._family = f"fastdp-{slug(resource)}-"
        self.directory = directory
        self.name = f"{self._family}{os.urandom(3).hex()}.sock"
        self.path = os.path.join(directory, self.name)
        if (size := len(os.fsencode(self.path))) > MAX_PATH_BYTES:
            raise Error(f"a socket path in it takes {size} bytes; the limit is {MAX_PATH_BYTES}")
        self._pool = ThreadPoolExecutor(WORKERS, "grpc")
        self._lock = threading.Lock()  # keeps `close` from racing with `bind`
        self._server: grpc.Server | None = None
        self._identity: tuple[int, int] | None = None
        self._closed = False

    def in_place(self) -> bool:
        return self._identity is not None and identity(self.path) == self._identity

    def bind(self, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        """Serves on a new socket and ends every call on the old one.

        gRPC unlinks the path that it bound when it stops, whoever has it by then. So it gets a
        passing name, and a rename moves the socket into place, already listening and with no gap.
        """
        passing = os.path.join(self.directory, f".{self.name[:-5]}{os.urandom(2).hex()}")
        with self._lock:
            if self._closed:
                return
            # gRPC says only "failed to bind", and says it on stderr each time.
            with socket.socket(socket.AF_UNIX) as trial:
                trial.bind(passing)
            server = grpc.server(self._pool, list(handlers))
            try:
                server.add_insecure_port(rpc.target(passing))
            except RuntimeError:
                raise OSError(errno.EIO, "gRPC could not bind it") from None
            server.start()
            try:
                bound = identity(passing)
                os.rename(passing, self.path)
            except OSError:  # a starting kubelet deletes every socket
                server.stop(None)
                raise
            old, self._server, self._identity = self._server, server, bound
            if old:
                old.stop(None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            _unlink(self.path)
            if self._server:
                self._server.stop(None)
            self._pool.shutdown(wait=False, cancel_futures=True)

    def is_sibling(self, name: str) -> bool:
        """Is this the socket of another instance for the same resource?"""
        return name.startswith(self._family) and name != self.name

    def sweep(self, directories: Iterable[str]) -> tuple[set[str], bool]:
        """Clears dead siblings' sockets. Returns the live ones' paths, and whether any was dead."""
        live, died = set(), False
        for directory in directories:
            try:
                names = os.listdir(directory)
            except OSError:
                continue
            for name in filter(lambda name: self.is_sibling(name.removeprefix(".")), names):
                path = os.path.join(directory, name)
                dead = knock(path) == errno.ECONNREFUSED and _unlink(path)
                if self.is_sibling(name):  # rather than a passing name
                    died |= dead
                    live |= set() if dead else {path}
        return live, died

    def is_older_than(self, path: str) -> bool:
        ours, theirs = self._identity, identity(path)
        return ours is not None and theirs is not None and ours < theirs


def _unlink(path: str) -> bool:
    with contextlib.suppress(OSError):
        os.unlink(path)
        return True
    return False
