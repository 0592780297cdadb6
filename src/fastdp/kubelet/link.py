"""The streams open on an endpoint, and whether the kubelet's is among them."""

import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

import grpc

CONNECT_TIMEOUT = 10.0  # Seconds from a registration to the kubelet's stream.
_EARLY = 0.25  # Seconds by which a call that was made before a stream may reach us after it.
MAX_STREAMS = 6  # Each stream holds a worker, and the other calls need workers too.


class Stream:
    """What one streaming call waits on. Wake-ups during a send are merged."""

    def __init__(self, context: grpc.ServicerContext) -> None:
        self.cancel = context.cancel
        self.muted = False  # Another stream speaks for the resource.
        self.resends = 0  # When this grows, the last message is due again.
        self._open = True
        self._wakeup = threading.Lock()  # This is the cheapest way to wake a thread.

    def wake(self, _: object = None) -> None:
        try:  # noqa: SIM105 (suppress would add to every device's latency)
            self._wakeup.release()
        except RuntimeError:
            pass

    def mute(self, muted: bool) -> None:
        if resumes := self.muted and not muted:
            self.resends += 1  # This comes first, so that no sender trusts the last list.
        self.muted = muted
        if resumes:
            self.wake()

    def resend(self) -> None:
        self.resends += 1
        self.wake()

    def wait(self, timeout: float = -1) -> bool:
        """Returns at once the first time, then at each wake-up. False once the call has ended."""
        self._wakeup.acquire(True, timeout)
        return self._open

    def close(self) -> None:
        self._open = False
        self.wake()


class Link:
    """The kubelet asks for our options and opens one stream, for each time that it is told of us.

    If it was told twice, it forgets us when either ends. Others come from people with a debugging
    client: their end means nothing, and the oldest is cancelled when there are too many.
    """

    ENDED = "the kubelet's stream ended"

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._lock = threading.Lock()
        self._streams: list[Stream] = []
        self._kubelets: set[Stream] = set()
        self._earlier: set[Stream] = set()  # The kubelet's, from earlier registrations.
        self._failure: str | None = None
        self._expected = False
        self._got_options_call = True  # Reset by each registration.
        # Clients that asked for options but have no stream yet.
        self._pending: deque[str] = deque(maxlen=MAX_STREAMS // 2)
        self.deadline = math.inf
        self._greeted = 0.0
        self.early_calls = 0  # Those that came about as soon as a stream of the kubelet's did.
        self.times = 0.0, 0.0  # The kubelet made us its client between these two moments.
        self.ended = False  # It stays set until acknowledged, even if a new kubelet comes first.
        self.repeated = False  # A new kubelet has registered the same socket.

    @property
    def stream_count(self) -> int:
        return len(self._streams)

    @property
    def exclusive(self) -> bool:
        """Whether the kubelet forgets us when another instance goes."""
        return True

    @property
    def listening(self) -> bool:
        return bool(self._kubelets)

    def is_kubelets(self, stream: Stream) -> bool:
        return stream in self._kubelets

    def trouble(self) -> str | None:
        """Why to register again, if there is a reason."""
        return "the kubelet did not connect" if monotonic() >= self.deadline else self._failure

    def expect(self) -> None:
        """The kubelet is being told of us."""
        with self._lock:
            self._earlier |= self._kubelets
            self._kubelets, self._failure, self._expected = set(), None, True
            self.early_calls = self.early_calls if self._earlier else 0
            self._greeted, self.times, self.repeated = monotonic(), (0.0, 0.0), False
            self.deadline, self._got_options_call = monotonic() + CONNECT_TIMEOUT, False

    def reset(self) -> None:
        """Our sockets are being closed."""
        self.fail(None)
        self.acknowledge_end()

    def acknowledge_end(self) -> None:
        with self._lock:
            self.ended = False
            if self._failure == self.ENDED:
                self._failure = None

    def info_requested(self) -> None:
        if not self.listening:
            self.expect()

    def options_requested(self, context: grpc.ServicerContext) -> None:
        """The kubelet asks for our options first, so a stream from before that was not its own."""
        if not self._got_options_call:
            self.expect()
        if self._expected:
            with self._lock:
                self._got_options_call = True
                self._pending.append(_agent(context))

    def note_call(self) -> None:
        if self._expected or monotonic() < self.times[1] + _EARLY:
            self.early_calls += 1

    def confirm(self) -> None:
        """The plugin watcher has accepted us. It is the stream that counts, though."""

    def wake(self) -> None:
        for stream in self._streams[:]:
            stream.wake()

    def resend(self) -> None:
        """What another instance sent, or its going, may have replaced what we told the kubelet."""
        for stream in self._streams[:]:
            stream.resend()

    def mute(self, muted: bool) -> None:
        """The kubelet believes the last list from any stream, so only the one in charge sends."""
        with self._lock:
            for stream in self._kubelets:
                stream.mute(muted)

    def fail(self, reason: str | None) -> None:
        with self._lock:
            self._kubelets, self._failure, self._expected = set(), reason, False
            self.deadline, self._got_options_call = math.inf, True
        self._on_change()

    def open(self, context: grpc.ServicerContext) -> Stream:
        stream, agent = Stream(context), _agent(context)
        with self._lock:
            if was_pending := agent in self._pending:
                self._pending.remove(agent)
            if (was_pending and not self._failure) or (
                self._expected and not self._got_options_call
            ):
                self._kubelets.add(stream)
                self._expected, self.deadline = False, math.inf
                self.times = self._greeted, monotonic()
                for each in self._earlier:
                    each.mute(True)
                self._on_change()
            self._streams.append(stream)
            if len(self._streams) > MAX_STREAMS + len(self._earlier):
                spared = self._kubelets | self._earlier
                oldest = next(each for each in self._streams if each not in spared)
                self._streams.remove(oldest)
                oldest.cancel()
        if not context.add_callback(lambda: self._close(stream)):
            self._close(stream)
        return stream

    def _close(self, stream: Stream) -> None:
        with self._lock:
            if stream in self._streams:
                self._streams.remove(stream)
            self._earlier.discard(stream)
            if stream in self._kubelets:
                self._kubelets, self._failure, self.ended = set(), self.ENDED, True
                self._on_change()
        stream.close()


def _agent(context: grpc.ServicerContext) -> str:
    """All that tells one client of a Unix socket from another."""
    return str(dict(context.invocation_metadata()).get("user-agent"))
