"""The restart loop: keeps one socket served and registered, whatever the kubelet does."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from time import monotonic

import grpc

from fastdp.devscan import DELETED
from fastdp.kubelet.link import Link
from fastdp.kubelet.registration import DENIED, Registration
from fastdp.kubelet.sockets import Socket
from fastdp.logs import Complaint
from fastdp.model import Error
from fastdp.watch import Watcher

log = logging.getLogger(__name__)

FIRST_DELAY, LAST_DELAY = 0.001, 1.0
_GRACE = 0.01  # the kubelet is still tidying up when its stream closes, and would drop a new one
_SIBLING_PERIOD = 0.05  # a killed instance leaves its socket, so no event tells of it


class Endpoint:
    """Converges on state: our socket in place, and the kubelet's stream open. Events only wake it.

    The kubelet keeps one client for a resource, and drops it when any instance's stream ends. So
    when a sibling goes we register again, though our own stream may look fine.
    """

    def __init__(
        self,
        name: str,
        handlers: Sequence[grpc.GenericRpcHandler],
        registration: Registration,
        link: Link,
        elsewhere: Sequence[str],
    ) -> None:
        """`elsewhere` has the other directories in which a sibling's socket may be."""
        self._name, self._registration, self._link = name, registration, link
        self._handlers = [*handlers, *registration.handlers]
        self._socket = Socket(registration.directory, name)
        self._directories = [registration.directory]
        self._directories += [each for each in elsewhere if os.access(each, os.R_OK)]
        self._watcher = Watcher()
        link.on_change = self._watcher.wake
        self.on_registered: Callable[[], object] = lambda: None
        self._complaint = Complaint(log)
        self._stopped = False
        self._kubelet: object = None
        self._siblings: set[str] = set()
        self._deserted = False
        self._up_since: float | None = None
        self._delay, self._retry_at = FIRST_DELAY, 0.0

    def run(self) -> None:
        self._watcher.watch(self._directories)
        while not self._stopped:
            trouble = self._look()
            if trouble and monotonic() >= self._retry_at:
                self._register(trouble)
            else:
                self._wait(self._retry_at if trouble else self._link.deadline)
        self._watcher.close()

    def stop(self) -> None:
        self._stopped = True
        self._socket.close()
        self._watcher.wake()

    def unready(self) -> str | None:
        """Why the kubelet is not listening. An instance that stands by must not stall an update."""
        trouble = self._link.trouble()
        if self._link.listening or (trouble == Link.ENDED and self._is_superseded()):
            return None
        said = (self._complaint.message or "").removeprefix(f"{self._name}: ")
        return trouble or said or "waiting for the kubelet to connect"

    def has_successor(self) -> bool:
        """Whether a live instance has a newer socket beside ours."""
        return any(
            os.path.dirname(path) == self._socket.directory and self._socket.is_older_than(path)
            for path in self._siblings
        )

    def _look(self) -> str | None:
        """Why to register again, if there is a reason. Decides how soon, too."""
        live, died = self._socket.sweep(self._directories)
        self._deserted |= died or not self._siblings <= live
        self._siblings = live

        trouble = self._link.trouble()
        if trouble == Link.ENDED and self._is_superseded():
            trouble = None
        if not trouble and not self._socket.in_place() and not self._stopped:
            trouble = "our socket was removed"
        if not trouble and self._deserted and self._link.exclusive:
            trouble = "another instance went"

        if trouble and trouble != Link.STARTING:
            self._complaint.make(f"{self._name}: {trouble}")
        if trouble and self._up_since is not None:
            if monotonic() - self._up_since > LAST_DELAY:
                self._delay = FIRST_DELAY
            self._up_since, self._retry_at = None, monotonic() + max(self._delay, _GRACE)
        if self._registration.kubelet() not in (None, self._kubelet):
            self._up_since, self._delay, self._retry_at = None, FIRST_DELAY, 0.0
            return "the kubelet started"
        if not trouble and not self._link.listening:
            self._up_since = None
        if not trouble and self._up_since is None and self._link.listening:
            self._up_since = monotonic()
            self._complaint.withdraw()
            self.on_registered()
            log.info(
                "%s: registered; the kubelet is listening on %s", self._name, self._socket.path
            )
        return trouble

    def _is_superseded(self) -> bool:
        """A new socket makes the plugin watcher drop the current client, whoever's it is.

        Two instances that each answered that with a new socket would take turns for ever, so the
        one with the older socket stands by.
        """
        return self._registration.needs_new_socket and self.has_successor()

    def _register(self, trouble: str) -> None:
        log.debug("%s: registering: %s", self._name, trouble)
        self._watcher.drain()
        self._deserted = False
        self._kubelet = self._registration.kubelet()
        # Only a new socket ends a stream that the kubelet has forgotten about.
        rebind = self._link.listening or self._registration.needs_new_socket
        self._link.expect()
        try:
            if rebind or not self._socket.in_place():
                self._bind()
            self._registration.announce(self._socket.name)
        except Error as error:
            self._link.fail(str(error))
        self._retry_at = monotonic() + self._delay
        self._delay = min(2 * self._delay, LAST_DELAY)

    def _bind(self) -> None:
        directory = self._socket.directory
        try:
            self._socket.bind(self._handlers)
        except FileNotFoundError:
            raise Error(f"waiting for the kubelet to make {directory}") from None
        except OSError as error:
            hint = f": {DENIED}" if isinstance(error, PermissionError) else ""
            raise Error(f"cannot make a socket in {directory} ({error.strerror}){hint}") from None

    def _wait(self, until: float) -> None:
        until = min(until, monotonic() + _SIBLING_PERIOD if self._siblings else math.inf)
        while event := self._watcher.wait(until - monotonic()):
            kind, name = event
            self._deserted |= kind == DELETED and self._socket.is_sibling(name)
            if not name or name.endswith(".sock"):  # the kubelet's checkpoints are written here too
                return
