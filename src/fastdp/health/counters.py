"""What has happened to each resource."""

import bisect
import threading
from collections import Counter

LATENCY_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)
HEAL_BOUNDS = (1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)

Key = tuple[str | int, ...]
"""A resource, an event's name, and then the event's labels."""


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[Key] = Counter()

    def count(self, *key: str) -> None:
        with self._lock:
            self._counts[key] += 1

    def sent(self, resource: str, latency: float) -> None:
        with self._lock:
            self._counts[resource, "sent", bisect.bisect_left(LATENCY_BOUNDS, latency)] += 1
            self._counts[resource, "nanoseconds"] += round(latency * 1e9)

    def forget(self, resource: str, device: str) -> None:
        with self._lock:
            for state in ("healthy", "unhealthy"):
                del self._counts[resource, "transition", device, state]

    def read(self) -> Counter[Key]:
        with self._lock:
            return self._counts.copy()
