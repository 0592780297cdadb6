"""Asks the brakes for turns, and remembers their refusals, so that a long wait costs little."""

import contextlib
import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from fastdp.heal import brakes
from fastdp.heal.fleet import Fleet
from fastdp.health.notices import Notice, Notices
from fastdp.model import Error
from fastdp.settings import HealConfig

_AFTER_ERROR = 5.0  # Seconds.
_REASONS = {"error": "HealingUnavailable", "limit": "HealingLimited"}


class _Answer(NamedTuple):
    refusal: str
    until: float  # By the monotonic clock.
    brake: str  # `node` or `fleet` if that one is pulled, `error`, or else `limit`.


class Turns:
    def __init__(
        self, rules: HealConfig, period: float, fleet: Fleet | None, notices: Notices
    ) -> None:
        """A refusal stands for `period` seconds."""
        self._rules, self._period, self._fleet, self._notices = rules, period, fleet, notices
        self._answers: dict[str, _Answer] = {}  # By GPU.
        self._look_at = 0.0  # A brake that was pulled before this start must show too.
        self.pulled: Mapping[str, str] = {}
        """Why the node's brake is, and the fleet's."""

    def standing(self, gpu: str) -> str | None:
        answer = self._answers.get(gpu)
        return answer.refusal if answer and time.monotonic() < answer.until else None

    def ask(
        self,
        gpu: str,
        acted: Mapping[str, float],
        began: float,
        failed: Sequence[float],
        total: int,
    ) -> str:
        """Takes a turn, or says why there is none."""
        rules, lasting = self._rules, self._period
        refusal = brakes.outbreak(began, failed, total, rules)
        brake = "node" if refusal else "limit"
        refusal = refusal or brakes.on_node(acted, gpu, time.time(), rules)
        if self._fleet and not refusal:
            try:
                refusal = self._fleet.ask(gpu)
            except Error as error:
                refusal, brake = f"the fleet's brake does not answer: {error}", "error"
                lasting = min(lasting, _AFTER_ERROR)
            brake = "fleet" if self._fleet.pulled and brake == "limit" else brake
        self._answers.pop(gpu, None)
        if refusal or rules.dry_run:
            self._answers[gpu] = _Answer(refusal, time.monotonic() + lasting, brake)
        return refusal

    def review(self, waiting: Set[str]) -> None:
        """Forgets all but these GPUs, and tells the operator of each brake that is pulled."""
        now, fleet = time.monotonic(), self._fleet
        self._answers = {
            gpu: answer
            for gpu, answer in self._answers.items()
            if gpu in waiting and now < answer.until + self._period
        }
        if fleet and (not self._look_at or (fleet.pulled and now > self._look_at)):
            self._look_at = now + self._period
            with contextlib.suppress(Error):  # The first GPU that asks will say so.
                fleet.look()
        found = {
            answer.brake: answer.refusal for answer in self._answers.values() if answer.refusal
        }
        found.pop("fleet", None)  # The last look at it is newer.
        if fleet and fleet.pulled:
            found["fleet"] = f"the fleet's brake is pulled: {fleet.pulled}"
        self.pulled = {brake: why for brake, why in found.items() if brake not in _REASONS}
        reasons = {why: _REASONS.get(brake, "HealingStopped") for brake, why in found.items()}
        self._notices.post(self, [Notice(reason, why) for why, reason in reasons.items()])
