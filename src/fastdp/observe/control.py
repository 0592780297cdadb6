"""A socket in the state directory, through which commands talk to a running daemon.

A command cannot find every device by itself: it may lack the daemon's flags, or its library scan.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastdp.inventory.lookup import Matches
from fastdp.model import Error
from fastdp.runtime.text import describe

log = logging.getLogger(__name__)

_TIMEOUT = 5.0
_REPLY_TIMEOUT = 10.0  # The daemon may wait for two calls to a kubelet that hangs.
_MAX_QUESTION = 1 << 16


class Answer(NamedTuple):
    matches: Matches
    ignores_cordons: bool


class Reached(NamedTuple):
    """A device on offer that a cordon applies to."""

    device: str
    resource: str
    faults: str  # Why it is out of service, if it is.
    pods: list[str] | None  # Those that hold it. None if that is unknown.


class ControlSocket:
    """Each instance has its own, since several may share a state directory."""

    def __init__(self, state_dir: str, answer: Callable[[str, str], object]) -> None:
        """`answer` takes a verb and a device's name, and returns something that JSON can hold."""
        self._state_dir, self._answer, self._stopped = state_dir, answer, threading.Event()
        self._path = f"{_folder(state_dir)}/{os.urandom(4).hex()}.sock"
        self._listener = socket.socket(socket.AF_UNIX)
        self.is_set_up = threading.Event()  # It is also set if that failed.

    def run(self) -> None:
        """Only this thread touches the disk, so that a hung one delays neither start nor exit."""
        while not self._stopped.is_set():
            try:
                self._listen()
                break
            except OSError as error:  # Commands go by their own flags meanwhile.
                log.debug("no control socket in %s: %s", self._state_dir, error.strerror)
                self.is_set_up.set()
                self._stopped.wait(_TIMEOUT)
        self.is_set_up.set()
        while not self._stopped.is_set():
            try:
                self._serve(self._listener.accept()[0])
            except Exception as error:  # A command must never end the daemon.
                log.debug("cannot answer a command: %s", describe(error))
                time.sleep(0.01)  # Without a free descriptor, accept would fail in a tight loop.
        self._listener.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.

    def _listen(self) -> None:
        os.makedirs(_folder(self._state_dir), mode=0o700, exist_ok=True)
        for _ in _connections(self._state_dir):  # This clears the sockets of killed instances.
            pass
        if not self._listener.getsockname():  # Another instance would take it for dead as yet.
            with _short(f"{self._path}.new") as temporary:
                self._listener.bind(temporary)
        os.chmod(f"{self._path}.new", 0o600)  # Nobody can connect before the next line.
        self._listener.listen()
        os.rename(f"{self._path}.new", self._path)

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT)
        with connection, connection.makefile("rb") as question:
            ((verb, name),) = dict(json.loads(question.readline(_MAX_QUESTION))).items()
            connection.sendall(json.dumps(self._answer(verb, str(name))).encode())


def call_daemons(state_dir: str, verb: str, name: str = "") -> Iterator[Any]:
    """The reply of each running daemon that knows the verb. Raises Error if we may not ask."""
    if os.path.exists(_folder(state_dir)) and not os.access(_folder(state_dir), os.R_OK | os.X_OK):
        raise Error(f"no permission to reach the daemon in {state_dir}: run this as root")
    for connection in _connections(state_dir):
        with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as reply:
            connection.sendall(json.dumps({verb: name}).encode() + b"\n")
            yield json.load(reply)


def ask_daemons(state_dir: str, name: str) -> Answer:
    """What the running daemons know by this name."""
    matches: Matches = {}
    ignores_cordons = False
    for answer in call_daemons(state_dir, "look_up", name):
        matches |= answer["matches"]
        ignores_cordons |= bool(answer["matches"] and answer["ignores_cordons"])
    return Answer(matches, ignores_cordons)


def _folder(state_dir: str) -> str:
    return os.path.join(state_dir, "control-v1")


def _connections(state_dir: str) -> Iterator[socket.socket]:
    with contextlib.suppress(OSError), os.scandir(_folder(state_dir)) as entries:
        for path in [entry.path for entry in entries if entry.name.endswith(".sock")]:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_REPLY_TIMEOUT)
                try:
                    with _short(path) as address:
                        connection.connect(address)
                except ConnectionRefusedError:
                    os.unlink(path)
                else:
                    yield connection


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """Another path to the same file, which fits in a socket's address of 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
