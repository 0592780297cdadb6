"""What has happened to one resource, counted without prometheus_client, which is heavy."""

import bisect
import threading
from collections import Counter
from collections.abc import Callable

from fastdp.health.history import History

LATENCY_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)

Key = tuple[str, ...]
"""An event's name, then its labels."""


class Counters:
    def __init__(self, on_allocation: Callable[[], object]) -> None:
        self._on_allocation = on_allocation
        self.history = History()
        self._lock = threading.Lock()
        self._counts: Counter[Key] = Counter()
        self._latencies = [0] * (len(LATENCY_BOUNDS) + 1)
        self._latency_sum = 0.0

    def count(self, *key: str) -> None:
        with self._lock:
            self._counts[key] += 1

    def allocated(self) -> None:
        self.count("allocation")
        self._on_allocation()

    def forget(self, device: str) -> None:
        self.history.forget(device)
        with self._lock:
            for state in ("healthy", "unhealthy"):
                del self._counts["transition", device, state]

    def sent(self, latency: float) -> None:
        with self._lock:
            self._latencies[bisect.bisect_left(LATENCY_BOUNDS, latency)] += 1
            self._latency_sum += latency

    def read(self) -> tuple[Counter[Key], list[int], float]:
        """The counts, the latencies by bucket, and their sum."""
        with self._lock:
            return self._counts.copy(), self._latencies.copy(), self._latency_sum
