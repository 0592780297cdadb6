"""Keeps the node's report in an annotation, and answers the requests that stand beside it.

It goes in the same call as the condition, so that an idle node writes no more often for having it.
An object of its own would need a new right and a second heartbeat. But every write reaches all who
watch Nodes, so a report holds no reading or duration.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from fastdp.cluster.api import Json
from fastdp.cluster.condition import HEARTBEAT, STANDBY_PERIOD, Condition
from fastdp.cluster.node import NodeWatch
from fastdp.model import Error
from fastdp.report import ANNOTATION, MAX_BYTES, REQUEST, Answer, Device, Report, Request

# 0.2.0 writes as `fastdp`. It would take the annotation away, which its admission policy forbids.
_MANAGER = "fastdp-report"
_VERBS = ("clear", "uncordon", "look_again")
_MAX_REQUESTS = 16
_HOLDER_GAP = 5.0  # Seconds between writes that only tell of pods. Many programs watch Nodes.
_DRAIN_POLL = 1.0


class Reporter:
    def __init__(
        self,
        condition: Condition,
        watch: NodeWatch,
        describe: Callable[[], Report],
        verbs: Mapping[str, Callable[[str], object]],
    ) -> None:
        self._condition, self._watch, self._describe = condition, watch, describe
        self._verbs, self._instance = verbs, os.urandom(6).hex()
        self._answers: dict[str, Answer] = {}
        self._written: tuple[Json, Report] | None = None
        self._written_at = 0.0

    def is_asked(self) -> bool:
        return self._requests().keys() != self._answers.keys()

    def sync(self) -> float:
        """Returns the seconds until it must run again."""
        if not self._condition.wanted():
            self._written = None
            return STANDBY_PERIOD
        asked = self._requests().items()
        self._answers = {key: self._answers.get(key) or self._obey(each) for key, each in asked}
        report = replace(self._describe(), instance=self._instance, answers=self._answers)
        if not (summary := self._condition.wanted()):
            return STANDBY_PERIOD
        wait = self._written_at + self._gap(summary, report) - time.monotonic()
        if wait <= 0:
            annotations = {ANNOTATION: encode(replace(report, time=int(time.time())))}
            stored = self._condition.stored()
            self._condition.write(stored, summary, _MANAGER, annotations=annotations)
            self._written, self._written_at, wait = (summary, report), time.monotonic(), HEARTBEAT
        return min(wait, _DRAIN_POLL) if any(each.waits for each in _all(report)) else wait

    def _gap(self, summary: Json, report: Report) -> float:
        """How long after the last write this one is due."""
        if not self._written or self._written[0] != summary:
            return 0
        # Someone may have replaced the Node, or another instance may have come and gone.
        is_there = self._instance in self._annotations().get(ANNOTATION, "")
        if report == self._written[1]:
            return HEARTBEAT if is_there else _HOLDER_GAP
        return _HOLDER_GAP if _without_pods(report) == _without_pods(self._written[1]) else 0

    def _annotations(self) -> Mapping[str, str]:
        return self._watch.metadata["annotations"] if self._watch.metadata else {}

    def _requests(self) -> dict[str, Request]:
        found: dict[str, Request] = {}
        for key, text in self._annotations().items():
            with contextlib.suppress(msgspec.MsgspecError, RecursionError):
                if key.startswith(REQUEST) and len(found) < _MAX_REQUESTS:
                    request = msgspec.json.decode(text, type=Request)
                    found |= {key: request} if request.to == self._instance else {}
        return found

    def _obey(self, request: Request) -> Answer:
        if request.verb not in _VERBS:
            return Answer(error=f"this release of fastdp cannot {request.verb[:40]!r}")
        try:
            return Answer(self._verbs[request.verb](request.device[:256]))
        except (Error, OSError) as error:
            return Answer(error=str(error))


def encode(report: Report) -> str:
    """If it is too long, it loses devices: first the free ones, and last those with faults."""
    devices = sorted(report.devices, key=lambda d: (not (d.faults or d.missing), not d.holders))
    total = len(devices)
    while len(text := _to_ascii(report)) > MAX_BYTES and devices:
        devices = devices[: len(devices) * 9 // 10]
        report = replace(report, devices=tuple(devices), omitted=total - len(devices))
        report = report if devices else replace(report, divided=())
    return text


def _to_ascii(report: Report) -> str:
    """The server reads an apply as YAML, which refuses some other characters."""
    return json.dumps(msgspec.to_builtins(report), separators=(",", ":"))


def _without_pods(report: Report) -> Report:
    """It still shows whether they are known."""
    devices = (replace(each, holders=(), used=each.used and 0) for each in _all(report))
    return replace(report, devices=tuple(devices), divided=())


def _all(report: Report) -> tuple[Device, ...]:
    return *report.devices, *report.divided
