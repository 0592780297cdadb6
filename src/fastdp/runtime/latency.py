"""Keeps other work out of the way of a health report, and times that report."""

import threading
import time

HEAD_START = 0.005
"""Seconds that other work waits after a change, so that the stream's thread gets the GIL first."""

_event = threading.local()


def note_event() -> None:
    """Records when this thread received an event, for the latency metric."""
    _event.time = time.monotonic()


def event_time() -> float:
    """When this thread received its last event. Now, if it does not wait for events."""
    return getattr(_event, "time", None) or time.monotonic()
