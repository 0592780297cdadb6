"""When to register next."""

from time import monotonic

FIRST_DELAY, LAST_DELAY = 0.001, 1.0
_GRACE = 0.01  # The kubelet is still tidying up when its stream closes, and would drop a new one.


_TRUCE = 600.0  # Seconds with no rival, after which the next one is answered at once again.


class Backoff:
    def __init__(self) -> None:
        self._rounds, self._ousted_at, self._longest_wait = 0, -_TRUCE, 0.0
        self._delay, self._retry_at, self._paused_until = FIRST_DELAY, 0.0, 0.0

    @property
    def due_at(self) -> float:
        wait = min(2.0 ** min(self._rounds - 1, 10) - 1, self._longest_wait)
        return max(self._retry_at, self._paused_until, self._ousted_at + wait)

    def failed(self, connected: float) -> None:
        """`connected` is when the kubelet connected, or 0. If that lasted, delays start afresh."""
        if connected and monotonic() - connected > LAST_DELAY:
            self._delay = FIRST_DELAY
        self._retry_at = monotonic() + max(self._delay, _GRACE if connected else 0)
        self._delay = min(2 * self._delay, LAST_DELAY)

    def kubelet_started(self) -> None:
        self._delay, self._retry_at, self._longest_wait = FIRST_DELAY, 0.0, 0.0

    def ousted(self, longest_wait: float, *, is_news: bool) -> None:
        """Another plugin took our name. Each time that it does, we wait about twice as long."""
        if is_news:
            self._rounds = self._rounds + 1 if monotonic() < self._ousted_at + _TRUCE else 1
            self._ousted_at = monotonic()
        self._longest_wait = longest_wait

    def pause(self, seconds: float) -> None:
        """Not even a new kubelet cuts this short."""
        self._paused_until = monotonic() + seconds
