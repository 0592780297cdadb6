"""Writes Events. Repeats are merged, the rate is limited, and no caller waits for the server."""

import logging
import os
import threading
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from fastdp.cluster.api import Api, ApiError, Json
from fastdp.model import Pod
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.text import one_line

log = logging.getLogger(__name__)

BURST, PER_SECOND = 25, 1.0
REPEAT_GAP = 10.0  # Seconds between two writes of one Event.
MAX_KEPT = 500
MAX_MESSAGE = 1024
_CLOCK_SKEW = 10.0
_FINAL = HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY


class Event(NamedTuple):
    type: str  # Normal or Warning.
    reason: str
    message: str
    pod: Pod | None = None  # Without one, it is about the node.


class _Series(NamedTuple):
    """The occurrences of one Event."""

    suffix: str  # Of its name.
    first: float
    last: float
    total: int
    written: int = 0
    due: float = 0  # By the monotonic clock.
    refusals: int = 0  # Since it was last written.


class Recorder:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._node = api, node
        self._series: dict[Event, _Series] = {}  # The least recent comes first.
        self._lock, self._overflow = threading.Lock(), WarnOnce(log)
        self._tokens, self._filled_at = float(BURST), time.monotonic()
        self.worker = Periodic("write Events", self._flush, 3600)

    def record(self, event: Event) -> None:
        now = time.time()
        with self._lock:
            old = self._series.pop(event, None) or _Series(os.urandom(8).hex(), now, now, 0)
            self._series[event] = old._replace(last=now, total=old.total + 1)
            if len(self._series) > MAX_KEPT:
                dropped = self._series.pop(next(iter(self._series)))
                if dropped.written < dropped.total:
                    self._overflow.warn(f"over {MAX_KEPT} Events are waiting: dropping the oldest")
        self.worker.wake()

    def _flush(self) -> float | None:
        """Returns the seconds until another write is allowed, if one is waiting."""
        while True:
            with self._lock:
                waiting = [
                    (e, each) for e, each in self._series.items() if each.written < each.total
                ]
            if not waiting:
                self._overflow.clear()
                return None
            now = time.monotonic()
            event, series = min(waiting, key=lambda pair: _turn(pair[0], pair[1], now))
            self._tokens = min(BURST, self._tokens + (now - self._filled_at) * PER_SECOND)
            self._filled_at = now
            if (wait := max(series.due - now, (1 - self._tokens) / PER_SECOND)) > 0:
                return wait
            self._tokens -= 1
            self._write(event, series)

    def _write(self, event: Event, series: _Series) -> None:
        written, refusals = series.written, 0
        try:
            if subject := self._subject(event.pod, series):
                self._apply(subject, event, series)
            written = series.total
        except ApiError as error:
            # A pod or a whole namespace may be going.
            if error.status not in _FINAL and "being terminated" not in str(error):
                refusals = series.refusals + error.is_refusal
                raise
            log.debug("dropping an Event: %s", error)
            written = series.total
        finally:
            # An Event that failed waits too, so that it cannot hold up the others.
            due = time.monotonic() + REPEAT_GAP
            with self._lock:
                if latest := self._series.get(event):
                    self._series[event] = latest._replace(
                        written=written, due=due, refusals=refusals
                    )

    def _subject(self, pod: Pod | None, series: _Series) -> Json | None:
        if not pod:  # The kubelet too gives the node's name as its UID.
            return {"kind": "Node", "name": self._node, "uid": self._node}
        found = self._api.get(pod_path(pod))
        metadata = found["metadata"]
        # A StatefulSet may have made another pod of that name since.
        is_newer = metadata.get("creationTimestamp", "") > timestamp(series.last + _CLOCK_SKEW)
        if is_newer or found["spec"].get("nodeName") != self._node:
            return None
        return {"kind": "Pod", **pod._asdict(), "uid": metadata["uid"]}

    def _apply(self, subject: Json, event: Event, series: _Series) -> None:
        """Server-side apply also makes the Event again if it has expired."""
        name = f"{subject['name'][:200].rstrip('.-')}.{series.suffix}"
        body = manifest(subject, event, self._node) | {
            "metadata": {"name": name},
            "firstTimestamp": timestamp(series.first),
            "lastTimestamp": timestamp(series.last),
            "count": series.total,
        }
        path = f"{namespace_path(subject.get('namespace', 'default'))}/events/{name}"
        self._api.send("PATCH", path, body, fieldManager="fastdp", force="true")


def _turn(event: Event, series: _Series, now: float) -> tuple[float, int, bool]:
    """Of the Events that are due, warnings go first, and those that the server refuses go last."""
    return max(series.due, now), series.refusals, event.type != "Warning"


def manifest(subject: Json, event: Event, node: str) -> Json:
    """An Event that has happened once, just now."""
    now = timestamp(time.time())
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "fastdp-"},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": event.type,
        "reason": event.reason,
        "message": one_line(event.message)[:MAX_MESSAGE],
        "source": {"component": "fastdp", "host": node},
        "reportingComponent": "fastdp",
        "reportingInstance": node,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def timestamp(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def namespace_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}"


def pod_path(pod: Pod) -> str:
    return f"{namespace_path(pod.namespace)}/pods/{quote(pod.name, safe='')}"
