"""Finds out, for one GPU, what the state machine needs to know."""

import time
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from fastdp.heal import diagnosis
from fastdp.heal.case import Case, Identity
from fastdp.heal.diagnosis import SETTLE, Patient
from fastdp.heal.drainer import Drainer
from fastdp.heal.machine import Seen
from fastdp.heal.repairs import Workshop
from fastdp.heal.store import Store
from fastdp.heal.turns import Turns
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Faults
from fastdp.settings import Config

_FIRST_PAUSE, _LAST_PAUSE = 0.25, 5.0  # Seconds between inspections that lead to no repair.


class Node(NamedTuple):
    """What the rest of the daemon gives to healing."""

    snapshot: Callable[[], Snapshot]
    refreshed: Callable[[], Snapshot]
    missing: Callable[[Snapshot], Set[str]]
    defers: Callable[[str], bool]
    set_faults: Callable[[Faults], None]


class Parts(NamedTuple):
    node: Node
    store: Store
    turns: Turns
    workshop: Workshop
    drainer: Drainer | None  # None without `evict`.


class _Standing(NamedTuple):
    obstacle: str
    pause: float
    until: float  # By the monotonic clock.


class Senses:
    """For one thread at a time."""

    def __init__(self, config: Config, parts: Parts) -> None:
        self._node, self._store, self._turns, self._workshop, self._drainer = parts
        self._rules = config.heal
        self._last_pause = min(_LAST_PAUSE, config.check_period)
        self._obstacles: dict[str, _Standing] = {}

    def examine(self, snapshot: Snapshot, *also: str) -> Mapping[str, Patient]:
        cases = {**{key: Case(Identity(key, key)) for key in also}, **self._store.cases}
        return diagnosis.examine(snapshot, cases, self._node.missing(snapshot) if cases else set())

    def disturbed(self) -> set[str]:
        """What another GPU's repair reaches may vanish for a moment. That is no fault."""
        busy = (case for case in self._store.cases.values() if case.is_under_repair)
        return {name for case in busy for name in case.reach if name != case.gpu.key}

    def look(self, case: Case) -> Seen:
        snapshot, now, gpu = self._node.snapshot(), time.time(), case.gpu
        patient = self.examine(snapshot, gpu.key)[gpu.key]
        lasting, refusal = patient.lasting(now), self._turns.standing(gpu.key)
        is_braked = bool(refusal) and not lasting.is_drained
        pods = self._drainer.look(lasting, snapshot, is_braked) if self._drainer else ([], [])
        is_missing = gpu.key in self._node.missing(snapshot)
        is_altered = case.is_owed and self._workshop.is_unrestored(gpu)
        return Seen(
            now,
            lasting.faults,
            bool(patient.faults) or is_missing or is_altered,
            patient.unit is not None and not (is_missing or is_altered),
            lasting.is_drained,
            *pods,
            self._workshop.cures(gpu, snapshot) if "repair" in self._rules.means else (),
            self._workshop.outcome(gpu.key),
            refusal=refusal,
            doomed=tuple(sorted(lasting.doomed(drained=False))),
        )

    def inspect(self, case: Case, seen: Seen) -> Seen:
        key, now = case.gpu.key, time.monotonic()
        for other in self._store.cases.values():
            if other.is_under_repair and other.gpu.key != key:
                return seen._replace(obstacle=f"{other.gpu} is being repaired")
        last = self._obstacles.get(key, _Standing("", 0, 0))
        if now < last.until and not case.is_by_hand:
            return seen._replace(obstacle=last.obstacle)
        obstacle, reach, is_on_offer = self._workshop.inspect(case, self._node.refreshed())
        self._obstacles.pop(key, None)
        if obstacle or self._rules.dry_run:  # Either may last for weeks.
            pause = min(max(2 * last.pause, _FIRST_PAUSE), self._last_pause)
            self._obstacles[key] = _Standing(obstacle, pause, now + pause)
        return seen._replace(obstacle=obstacle, reach=reach, is_on_offer=is_on_offer)

    def ask(self, case: Case) -> str:
        snapshot, cases, gpu = self._node.snapshot(), self._store.cases, case.gpu
        placement, failed = snapshot.placement, {}
        for key, each in self.examine(snapshot).items():
            faults = each.lasting(time.time() + SETTLE).faults
            if faults and each.gpu.resource and key not in self.disturbed():
                began = (key in cases and cases[key].began) or min(f.since for f in faults)
                failed[diagnosis.card_of(key, placement)] = began
        items = (item for item in placement.items if item.kind.name == gpu.kind)
        total = len({diagnosis.card_of(item.unit.key, placement) for item in items})
        began = failed.get(diagnosis.card_of(gpu.key, placement), case.began)
        acted = {key: each.acted for key, each in cases.items()}
        return self._turns.ask(gpu.key, acted, began, list(failed.values()), total)
