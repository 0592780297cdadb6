"""The registration loop: it looks, takes one step of `states`, and acts."""

import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

import grpc

from fastdp.allocations.state import NodeState
from fastdp.host.devscan import DELETED
from fastdp.host.watch import Watcher
from fastdp.kubelet.backoff import Backoff
from fastdp.kubelet.handover.peers import Neighbourhood, Peer, Status, describe_offers, outclassed
from fastdp.kubelet.handover.peersocket import PeerSocket
from fastdp.kubelet.handover.tracker import PeerTracker
from fastdp.kubelet.link import Link
from fastdp.kubelet.registration import DENIED, Registration
from fastdp.kubelet.sockets import Socket, Sockets, check_descriptors, is_stranger
from fastdp.kubelet.states import Action, Seen, State, step
from fastdp.model import Error
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.watchdog import Watched

log = logging.getLogger(__name__)

HAND_OVER_TIMEOUT = 3.0  # Seconds that a stopping instance waits for another to take over.
MAX_SOCKETS = 5  # An earlier socket's stream must stay open, and it holds a worker.
_SETTLE = 0.5  # A call that the kubelet began before it took our successor arrives within this.
_CONNECTED = State.SERVING, State.STANDING_BY
_NO_DEVICES = "it has no devices, but another instance of fastdp has; compare their settings"


class Endpoint:
    """Keeps a service registered, whatever the kubelet and other instances do.

    It converges on state, and events only wake it. The kubelet never reopens a stream, and looks at
    each socket in plugins_registry only once, so it must be told again, of a new socket. The
    package `handover` describes an update.
    """

    def __init__(
        self,
        name: str,
        handlers: Sequence[grpc.GenericRpcHandler],
        node: NodeState,
        *,
        registration: Registration,
        link: Link,
        watcher: Watcher,
        on_peers: Callable[[Status, Sequence[Peer]], object] = lambda *_: None,
        on_stranger: Callable[[], object] = lambda: None,
        obstacle: Callable[[], str | None] = lambda: None,
        writing: Callable[[], bool] = lambda: False,
    ) -> None:
        """The link must wake `watcher` when it changes.

        `obstacle` says why this instance is not fit to replace a working one. `on_peers` is called
        after each look, and `on_stranger` when another plugin's socket comes or goes.
        """
        self._name, self._node, self._registration = name, node, registration
        self.link, self._watcher = link, watcher
        self._on_peers, self._on_stranger = on_peers, on_stranger
        self._obstacle, self._writing = obstacle, writing
        directory = registration.directory
        self._watched = [directory, *registration.elsewhere]  # A rival's socket may be in any.
        self._sockets = Sockets(directory, name, [*handlers, *registration.handlers])
        # A dead socket that we could not remove would look like a new loss at every look.
        usable = [each for each in registration.elsewhere if os.access(each, os.R_OK | os.W_OK)]
        self._neighbours = Neighbourhood(name, [directory, *usable])
        own_path = os.path.join(directory, self._neighbours.own_name)
        self._peer_socket = PeerSocket(
            name, own_path, self.status, self._offers, self._can_take_over
        )
        self._tracker = PeerTracker(
            self._neighbours, self.status, on_lost=self._on_peer_lost, on_resend=link.resend
        )
        self._backoff = Backoff()
        self._problem, self._deferral = WarnOnce(log), WarnOnce(log)
        self._state, self._started = State.UNREGISTERED, monotonic()
        self._stop_by, self._began, self._done = math.inf, False, threading.Event()
        self._kubelet: object = None
        self._announced = False  # The kubelet may know the name of our newest socket.
        self._in_use: Sequence[Socket] = ()  # Earlier sockets that it is still connected to.
        self._peer_lost = False  # Another instance went, and the kubelet may have dropped us too.
        self._ousted: str | None = None  # Why the kubelet lacks our devices, despite its stream.
        self.strangers: set[str] = set()  # The sockets that other plugins made since we registered.

    def run(self) -> None:
        self._began = True
        self._peer_socket.start()
        self._watcher.watch(self._watched)
        action = None
        try:
            while action not in (Action.HAND_OVER, Action.EXIT):
                # Each call to the kubelet or a peer has a deadline, so neither can trip this.
                with Watched("a step of registration"):
                    state, action = step(self._state, self._look())
                    self._enter(state)
                    self._act(action)
                if action is Action.WAIT:
                    self._wait()
        finally:
            self._close()
            self._done.set()
        self._watcher.close()

    def begin_stopping(self) -> None:
        self._stop_by = min(self._stop_by, monotonic() + HAND_OVER_TIMEOUT)
        self._watcher.wake()

    def stop(self) -> None:
        """With a peer about, this returns once it has taken over, or after HAND_OVER_TIMEOUT."""
        self.begin_stopping()
        # The loop may not have seen a new peer yet.
        if self._began and (self._tracker.peers or self.peers()):
            self._done.wait(self._stop_by + 1 - monotonic())
        self._close()  # The loop may be waiting for a hung kubelet.

    @property
    def is_serving(self) -> bool:
        return self._state is State.SERVING

    @property
    def is_listening(self) -> bool:
        return self.link.listening and not self._ousted

    @property
    def should_have_devices(self) -> bool:
        """Whether the kubelet's list should be ours, with no other instance about to change it."""
        is_leaving = self._is_stopping or any(p.leaving for _, p in self._tracker.peers)
        return bool(self._ousted or self.is_serving) and self.link.listening and not is_leaving

    def doubt(self, reason: str, longest_wait: float) -> None:
        """Has it register again, from any thread."""
        self._backoff.ousted(longest_wait, is_news=not self._ousted)
        self._ousted = reason
        self._watcher.wake()

    def has_devices(self) -> bool:
        """Withheld ones count."""
        snapshot = self._node.snapshot()
        return bool(snapshot.present(snapshot.placement.of_plugin(self._name)))

    def status(self) -> Status:
        greeted, connected = self.link.times if self.link.listening else (0.0, 0.0)
        return Status(
            started=self._started,
            offers=self.has_devices(),
            works=not self._obstacle(),
            writing=self._writing(),
            leaving=self._is_stopping,
            greeted=greeted,
            connected=connected,
            sockets=[each.name for each in self._sockets.open],
            held=self._peer_socket.held_names,
        )

    def peers(self) -> Sequence[Peer]:
        """The other instances as they are now. The loop need not be running."""
        try:
            return self._neighbours.look(self.status)[0]
        except OSError:
            return self._tracker.peers

    def defers(self) -> bool:
        return self._state is State.STANDING_BY or outclassed(self.status(), self.peers())

    def unready(self) -> str | None:
        """Why an update must not go on. Having no devices is no reason, unless a peer has some."""
        if not self.has_devices():
            has_moved = self._node.snapshot().takes_over_from(self._name)
            if not has_moved and outclassed(self.status(), self.peers()):
                self._deferral.warn(f"{self._name}: not taking over: {_NO_DEVICES}")
                return _NO_DEVICES
            return None
        if self.link.listening:
            return self._ousted
        if self._state is State.DEFERRING:
            return self._obstacle() or "waiting for another instance"
        warning = (self._problem.message or "").removeprefix(f"{self._name}: ")
        return self.link.trouble() or warning or "waiting for the kubelet to connect"

    @property
    def _is_stopping(self) -> bool:
        return self._stop_by < math.inf

    def _offers(self) -> object:
        return describe_offers(self._node.snapshot(), self._name)

    def _look(self) -> Seen:
        self._peer_socket.keep_in_place()
        self._tracker.look()
        ours, now, link = self.status(), monotonic(), self.link
        self._on_peers(ours, self._tracker.peers)
        staying = [each for _, each in self._tracker.peers if not each.leaving]
        connecting = now < link.deadline < math.inf
        successor = self._successor(ours)
        restarted = self._registration.kubelet() not in (None, self._kubelet)
        return Seen(
            listening=link.listening,
            dropped=restarted or link.ended,
            in_doubt=bool(self._doubt(ours)),
            superseded=any(each.follows(ours) for each in staying),
            outclassed=self._tracker.outclassed,
            due=now >= self._backoff.due_at,
            # `ours` may predate a `stop` that has closed our sockets, and those are no loss.
            stopping=self._is_stopping,
            successor_coming=link.exclusive
            and now < self._stop_by
            and any(each.connected or link.listening for each in staying if each.offers)
            and (link.listening or connecting),
            successor_ready=successor is not None
            and now >= successor.status.connected + _SETTLE
            and self._owes_no_answer(),
        )

    def _owes_no_answer(self) -> bool:
        return self._sockets.running_calls <= self.link.stream_count

    def _on_peer_lost(self) -> None:
        if self.link.exclusive:
            self._peer_lost = True
            self._release()  # A later kubelet may now pick any connection for its calls.

    def _doubt(self, ours: Status) -> str | None:
        """Why to register again, if there is a reason."""
        if trouble := self.link.trouble() or self._ousted:
            return trouble
        if not self._sockets.in_place():
            return "our socket was removed"
        if self._peer_lost:
            return "another instance went"
        if self.link.repeated and ours.held:
            return "the kubelet started"
        if ours.connected and self.link.exclusive:
            for _, each in self._tracker.peers:
                if each.leaving and each.connected and not ours.follows(each):
                    return "another instance is going"
        return None

    def _successor(self, ours: Status) -> Peer | None:
        if not (ours.connected and self.link.exclusive):
            return None
        later = (p for p in self._tracker.peers if p.status.follows(ours) and not p.status.leaving)
        return max(later, key=lambda peer: peer.status.connected, default=None)

    def _can_take_over(self) -> bool:
        return self.link.listening and self.link.exclusive and not self._is_stopping

    def _enter(self, state: State) -> None:
        earlier, self._state = self._state, state
        if state is State.DEFERRING and not self.has_devices():
            self._deferral.warn(f"{self._name}: not taking over: {_NO_DEVICES}")
        if state is earlier:
            return
        log.debug("%s: %s", self._name, state.name)
        if state in _CONNECTED and earlier not in _CONNECTED:
            self._problem.clear()
            self._deferral.clear()
            self._sockets.remove_spare()
            self._node.on_registered()
            for resource in self._node.snapshot().placement.plugins.get(self._name, ()):
                self._node.counters.count(resource.name, "registration")
            for newest in self._sockets.open[-1:]:
                log.info("%s: registered; the kubelet is listening on %s", self._name, newest.path)
        if state is State.STANDING_BY:
            log.info("%s: standing by for an instance that registered later", self._name)
        if state is not State.HANDING_OVER:
            self.link.mute(state is State.STANDING_BY)

    def _act(self, action: Action) -> None:
        match action:
            case Action.BACK_OFF:
                self._back_off()
            case Action.RESET:
                self._reset()
            case Action.REGISTER:
                self._register()
            case Action.HAND_OVER:
                self._hand_over()

    def _back_off(self) -> None:
        if (why := self._doubt(self.status())) and why != self._ousted:  # That has a notice.
            self._problem.warn(f"{self._name}: {why}")
        if self.link.repeated:  # A new kubelet never took the held sockets, so they can go.
            self._peer_lost = True
            self._release()
        self._backoff.failed(connected=self.link.times[1])

    def _reset(self) -> None:
        if self.link.ended:
            self._back_off()
        self._note_kubelet()
        # Removing our sockets can cost a peer its registration, and its answer can cost us ours.
        # So that the two do not take turns for ever, one of them lets the other finish first.
        watched = self._registration.is_watched
        newer = any(each.started > self._started for _, each in self._tracker.peers)
        if self._sockets.open and watched and newer:
            self._backoff.pause(1.5)  # The watcher acts once a second.
        self._in_use, self._ousted = (), None
        if watched and not self._tracker.peers:  # A new kubelet finds the newest socket by itself.
            self.link.acknowledge_end()
            self._sockets.close(self._sockets.open[:-1])
        else:
            self.link.reset()
            # No kubelet knows a socket that was never announced, so it will do for the next.
            self._sockets.close(self._sockets.open[: None if self._announced else -1])
        self._release()

    def _note_kubelet(self) -> None:
        if (kubelet := self._registration.kubelet()) not in (None, self._kubelet):
            self._kubelet = kubelet
            self._backoff.kubelet_started()

    def _register(self) -> None:
        log.debug("%s: registering: %s", self._name, self._problem.message or "starting")
        sockets = self._sockets
        if len(sockets.open) >= MAX_SOCKETS:
            self._release()
            sockets.close(sockets.open[:-1])
        if self.link.listening:  # Ending that stream would take the resource away.
            self._in_use = sockets.open
        spare = not self._announced and (sockets.in_place() or sockets.restore_newest())
        if not spare:
            sockets.close([each for each in sockets.open if each not in self._in_use])
        self._watcher.drain()
        self._tracker.forget_deleted()
        self._peer_lost = False
        self.link.acknowledge_end()
        self.link.expect()
        self._ousted, self.strangers = None, set()
        try:
            check_descriptors()
            if not spare:
                self._bind()
                self._announced = False
            self._note_kubelet()  # One that has only just bound its socket may still refuse us.
            self._registration.check()
            self._note_kubelet()  # One that came just now must not look like a restart later.
            if spare and not sockets.in_place():  # It may have deleted our socket meanwhile.
                sockets.restore_newest()
            self._announced = True
            for newest in sockets.open[-1:]:
                self._registration.announce(newest.name)
        except Error as error:
            self.link.fail(str(error))
            if not self._announced:
                sockets.keep_spare()

    def _bind(self) -> None:
        directory = self._sockets.directory
        try:
            self._sockets.add()
        except FileNotFoundError:
            raise Error(f"waiting for the kubelet to make {directory}") from None
        except OSError as error:
            hint = f": {DENIED}" if isinstance(error, PermissionError) else ""
            raise Error(f"cannot make a socket in {directory} ({error.strerror}){hint}") from None

    def _hand_over(self) -> None:
        sockets = self._sockets
        close = partial(sockets.close, sockets.open, keep_files=self._registration.is_watched)
        if successor := self._successor(self.status()):
            self._peer_socket.give(successor.path, sockets.open, self.link.early_calls, close)

    def _release(self) -> None:
        self._neighbours.remove(self._peer_socket.release())

    def _close(self) -> None:
        self._release()
        self._sockets.shut_down()
        self._peer_socket.close()

    def _wait(self) -> None:
        until = self._tracker.next_look
        if self._state is State.UNREGISTERED:
            until = min(until, self._backoff.due_at)
        elif self._state not in (State.DEFERRING, State.HANDING_OVER):
            until = min(until, self.link.deadline)
        while event := self._watcher.wait(until - monotonic()):
            kind, name = event
            if kind == DELETED:
                self._tracker.note_deleted(name)
            if is_stranger(name):
                self._note_stranger(name)
            if not name or self._neighbours.is_relevant(name):  # Checkpoints are written here too.
                return

    def _note_stranger(self, name: str) -> None:
        paths = [os.path.join(folder, name) for folder in self._watched]
        self.strangers.add(next(filter(os.path.exists, paths), paths[0]))
        self._on_stranger()
