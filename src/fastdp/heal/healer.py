"""The one thread that heals. Each round, it takes every GPU of ours one step further."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import NamedTuple

from fastdp.heal import diagnosis, story
from fastdp.heal.case import Case, Identity, Phase
from fastdp.heal.diagnosis import SETTLE, Patient
from fastdp.heal.drainer import Drainer
from fastdp.heal.machine import DAY, Action, Seen, decide
from fastdp.heal.repairs import Workshop
from fastdp.heal.store import Store
from fastdp.heal.turns import Turns
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error, Faults
from fastdp.runtime.periodic import Periodic
from fastdp.settings import Config

_PERIOD = 1.0  # Seconds. That is also how soon another instance's cases show here.
_QUICK, _FRESH = 0.2, 20.0  # The period while any change is younger than the second.
_EXIT_WAIT = 20.0  # Seconds. The kubelet allows a pod 30.
_COMMAND_WAIT = 5.0


class Node(NamedTuple):
    """What the rest of the daemon gives the healer."""

    snapshot: Callable[[], Snapshot]
    refreshed: Callable[[], Snapshot]
    missing: Callable[[Snapshot], Set[str]]
    defers: Callable[[str], bool]
    set_faults: Callable[[Faults], None]


class Healer:
    def __init__(
        self,
        config: Config,
        node: Node,
        store: Store,
        turns: Turns,
        teller: story.Story,
        drainer: Drainer | None,
    ) -> None:
        self._rules, self._poll_period, self._node = config.heal, config.health.period, node
        self._store, self._turns, self._story, self._drainer = store, turns, teller, drainer
        self._worker = Periodic("heal", self._round, _PERIOD, SETTLE)
        self.wake = self._worker.wake
        self.workshop = Workshop(config.state_dir, config.host, lambda _: self._worker.hurry())
        self._ours: set[str] = set()
        self._turn = threading.Condition()  # A command takes it too, between two rounds.
        self._is_stopping = False
        self._publish()

    def run(self) -> None:
        self._worker.run()

    def stop(self) -> None:
        """Lets a repair end first, since the next instance may not have --heal."""
        self._is_stopping = True
        is_busy = any(case.is_under_repair for case in self._store.cases.values())
        if is_busy and self._turn.acquire(timeout=_COMMAND_WAIT):
            self._turn.wait_for(lambda: not self.workshop.calls, _EXIT_WAIT)
            self._turn.release()
        self._worker.stop()

    @contextlib.contextmanager
    def holding(self, key: str) -> Iterator[Case | None]:
        """The GPU's case, for a command to change and `save`. None if it is not ours."""
        if not self._turn.acquire(timeout=_COMMAND_WAIT):
            raise Error("the daemon is waiting for the API server or the disk: try again")
        try:
            snapshot = self._node.snapshot()
            gpu = self._examine(snapshot, key)[key].gpu
            is_wanted = not self._is_deferred(gpu, snapshot)
            self._ours = self._store.take(self._ours | ({key} if is_wanted else set()))
            yield self._case(gpu) if key in self._ours else None
        finally:
            self._turn.release()
            self._worker.hurry()

    def save(self, case: Case) -> None:
        old, now = self._store.cases.get(case.gpu.key), time.time()
        is_recent = any(each.reason and now - each.time < DAY for each in case.history)
        is_over = not (case.phase != Phase.SERVING or case.is_quarantined or is_recent)
        if old if is_over else case != old:
            self._store.save(case, forget=is_over)
            self._publish()
            self._story.tell(old or Case(case.gpu), case)

    def _round(self) -> float:
        with self._turn:
            snapshot, now = self._node.snapshot(), time.time()
            patients = self._examine(snapshot)
            self._ours = self._store.take(
                {k for k, p in patients.items() if self._wants(p, snapshot)}
            )
            self._publish()
            ours = [patients[key].lasting(now, self._poll_period) for key in sorted(self._ours)]
            is_new = not self._ours <= self._store.cases.keys()  # Its pod may be as new.
            is_held = any(diagnosis.holders(snapshot, each.doomed()) for each in ours)
            if self._drainer and (is_held or (is_new and any(each.faults for each in ours))):
                self._node.refreshed()
            for patient in ours:
                self._advance(patient.gpu)
            cases = self._store.cases
            self._turns.review({key for key, case in cases.items() if case.note})
            if self._drainer:
                self._drainer.keep(self._ours)
            self._turn.notify_all()
        times = [fault.since for each in patients.values() for fault, _ in each.causes]
        is_fresh = any(now - each < _FRESH for each in (*times, *(c.since for c in cases.values())))
        settling = (
            max(each + SETTLE - time.time(), 0.001) for each in times if each + SETTLE > now
        )
        return min([_QUICK if is_fresh else _PERIOD, *settling])

    def _wants(self, patient: Patient, snapshot: Snapshot) -> bool:
        gpu, placement = patient.gpu, snapshot.placement
        case = self._store.cases.get(gpu.key)
        if gpu.key in self.workshop.calls:
            return True
        if self._is_deferred(gpu, snapshot):
            return False
        if case and case.is_under_repair:  # It must be finished, whoever has the GPU by now.
            return any(kind.name == gpu.kind for kind, _ in placement.found)
        is_served = gpu.resource in placement.by_resource or gpu.resource in snapshot.lists
        return is_served and bool(case or patient.lasting(time.time(), self._poll_period).causes)

    def _is_deferred(self, gpu: Identity, snapshot: Snapshot) -> bool:
        """During an update, only the instance that the kubelet calls knows of the newest pods."""
        plugins = snapshot.placement.plugins.items()
        own = (plugin for plugin, rs in plugins if any(each.name == gpu.resource for each in rs))
        return any(map(self._node.defers, own))

    def _advance(self, gpu: Identity) -> None:
        snapshot, case = self._node.snapshot(), self._case(gpu)
        is_unlisted = gpu.key not in snapshot.placement.by_key
        is_unknown = is_unlisted and gpu.kind in snapshot.placement.pending | snapshot.failed
        if (is_unknown and not case.is_under_repair) or gpu.key in self._disturbed():
            return
        look, inspect = partial(self._look, gpu), partial(self._inspect, gpu)
        case, action = decide(case, self._rules, look, inspect, partial(self._ask, gpu))
        self.save(case)
        if case.phase != Phase.REPAIRING:
            self.workshop.calls.pop(gpu.key, None)
        if action == Action.REPAIR:
            self.workshop.repair(gpu, case.cure, self._node.snapshot())
        elif action == Action.RESTORE:
            self.workshop.restore(gpu, snapshot)
        elif action == Action.EVICT and self._drainer and (pods := self._drainer.evict(gpu.key)):
            self._story.count("evictions", by=len(pods))
            self.save(case.told(time.time(), "PodsEvicted", f"evicted {', '.join(pods)}"))
        if case.phase == Phase.FENCED and case.due <= time.time():
            self._worker.hurry()

    def _look(self, gpu: Identity) -> Seen:
        snapshot, now = self._node.snapshot(), time.time()
        patient = self._examine(snapshot, gpu.key)[gpu.key]
        lasting, refusal = patient.lasting(now, self._poll_period), self._turns.standing(gpu.key)
        is_drained = any(fault.drains for fault, _ in patient.causes)
        is_braked = bool(refusal) and not is_drained
        pods = self._drainer.look(lasting, snapshot, is_braked) if self._drainer else ([], [])
        is_missing = gpu.key in self._node.missing(snapshot)
        return Seen(
            now,
            lasting.faults,
            bool(patient.faults) or is_missing,
            patient.unit is not None and not is_missing,
            is_drained,
            *pods,
            self.workshop.cures(gpu, snapshot) if "repair" in self._rules.means else (),
            self.workshop.outcome(gpu.key),
            refusal=refusal,
        )

    def _inspect(self, gpu: Identity, seen: Seen) -> Seen:
        for other in self._store.cases.values():
            if other.is_under_repair and other.gpu.key != gpu.key:
                return seen._replace(obstacle=f"{other.gpu} is being repaired")
        found = self.workshop.inspect(gpu, self._case(gpu).reach, self._node.refreshed())
        obstacle = "fastdp is stopping" if self._is_stopping else found.obstacle
        return seen._replace(obstacle=obstacle, reach=found.reach, is_on_offer=found.is_on_offer)

    def _ask(self, gpu: Identity) -> str:
        snapshot, cases, now = self._node.snapshot(), self._store.cases, time.time()
        failed = {
            key: (key in cases and cases[key].began) or min(fault.since for fault in faults)
            for key, each in self._examine(snapshot).items()
            if each.gpu.resource and key not in self._disturbed()
            if (faults := each.lasting(now + SETTLE, self._poll_period).faults)
        }
        acted = {key: case.acted for key, case in cases.items()}
        return self._turns.ask(gpu.key, acted, failed, diagnosis.count_gpus(snapshot.placement))

    def _examine(self, snapshot: Snapshot, *also: str) -> Mapping[str, Patient]:
        cases = {**{key: Case(Identity(key, key)) for key in also}, **self._store.cases}
        return diagnosis.examine(snapshot, cases, self._node.missing(snapshot) if cases else set())

    def _case(self, gpu: Identity) -> Case:
        return self._store.cases.get(gpu.key, Case(gpu))._replace(gpu=gpu)

    def _disturbed(self) -> set[str]:
        """What another GPU's repair reaches may vanish for a moment. That is no fault."""
        busy = (case for case in self._store.cases.values() if case.is_under_repair)
        return {name for case in busy for name in case.reach if name != case.gpu.key}

    def _publish(self) -> None:
        self._node.set_faults(story.faults(self._store.cases, dry_run=self._rules.dry_run))
