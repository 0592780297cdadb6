"""The streams open on an endpoint, and whether the kubelet's is among them."""

import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

import grpc

PATIENCE = 10.0  # from a registration to the kubelet's stream
MAX_STREAMS = 6  # each holds a worker, and the other calls need some


class Stream:
    """What one streaming call waits on. Rings that come while it is busy count as one."""

    def __init__(self, context: grpc.ServicerContext) -> None:
        self.cancel = context.cancel
        self.open = True
        self._silence = threading.Lock()  # the cheapest way to wake a thread

    def ring(self, _: object = None) -> None:
        try:  # noqa: SIM105 (suppress would add to every device's latency)
            self._silence.release()
        except RuntimeError:
            pass

    def wait(self, timeout: float = -1) -> bool:
        """Returns at once the first time, then after each ring. False once the call has ended."""
        self._silence.acquire(True, timeout)
        return self.open


class Link:
    """The kubelet asks for our options and opens one stream, for each time that it is told of us.

    If it was told twice, it forgets us when either ends. Others come from people with a debugging
    client: their end means nothing, and the oldest is cancelled when there are too many.
    """

    STARTING, ENDED = "starting", "the kubelet's stream ended"

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._streams: list[Stream] = []
        self._kubelets: set[Stream] = set()
        self._failure: str | None = self.STARTING
        self._expected = False
        self._greeted = True  # since the registration
        self._greeters: deque[str] = deque(maxlen=MAX_STREAMS // 2)  # that have yet to stream
        self.deadline = math.inf
        self.exclusive = True
        """Whether the kubelet forgets us when another instance goes."""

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
            self._kubelets, self._failure, self._expected = set(), None, True
            self.deadline, self._greeted = monotonic() + PATIENCE, False

    def greet(self, context: grpc.ServicerContext) -> None:
        """The kubelet asks for our options first, so a stream from before that was not its own."""
        if not self._greeted:
            self.expect()
        if self._expected:
            with self._lock:
                self._greeted = True
                self._greeters.append(_agent(context))

    def confirm(self) -> None:
        """The plugin watcher has accepted us. It is the stream that counts, though."""

    def ring(self) -> None:
        for stream in self._streams[:]:
            stream.ring()

    def fail(self, reason: str) -> None:
        with self._lock:
            self._kubelets, self._failure, self._expected = set(), reason, False
            self.deadline, self._greeted = math.inf, True
        self.on_change()

    def open(self, context: grpc.ServicerContext) -> Stream:
        stream, agent = Stream(context), _agent(context)
        with self._lock:
            if has_greeted := agent in self._greeters:
                self._greeters.remove(agent)
            if (has_greeted and not self._failure) or (self._expected and not self._greeted):
                self._kubelets.add(stream)
                self._expected, self.deadline = False, math.inf
                self.on_change()
            self._streams.append(stream)
            if len(self._streams) > MAX_STREAMS:
                oldest = next(each for each in self._streams if each not in self._kubelets)
                self._streams.remove(oldest)
                oldest.cancel()
        if not context.add_callback(lambda: self._close(stream)):
            self._close(stream)
        return stream

    def _close(self, stream: Stream) -> None:
        with self._lock:
            if stream in self._streams:
                self._streams.remove(stream)
            if stream in self._kubelets:
                self._kubelets, self._failure = set(), self.ENDED
                self.on_change()
        stream.open = False
        stream.ring()


def _agent(context: grpc.ServicerContext) -> str:
    """All that tells one client of a Unix socket from another."""
    return str(dict(context.invocation_metadata()).get("user-agent"))


class Handshake(Link):
    """For DRA, where the handshake is what counts, and a new kubelet repeats it unasked.

    Only a kubelet that watches health holds a stream, and so lets us notice that it has gone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.exclusive = False
        self._confirmed = self._streamed = False
        self._asked_at = -math.inf

    @property
    def listening(self) -> bool:
        return self._confirmed and (bool(self._streams) or not self._streamed)

    def expect(self) -> None:
        super().expect()
        self._expected = self._confirmed = self._streamed = False
        self._asked_at = monotonic()

    def confirm(self) -> None:
        self._confirmed, self._failure, self.deadline = True, None, math.inf
        self.on_change()

    def fail(self, reason: str) -> None:
        self._confirmed = False
        super().fail(reason)

    def open(self, context: grpc.ServicerContext) -> Stream:
        stream = super().open(context)
        self._streamed |= monotonic() < self._asked_at + PATIENCE  # later, it is someone else's
        self.on_change()
        return stream

    def _close(self, stream: Stream) -> None:
        super()._close(stream)
        self.on_change()
