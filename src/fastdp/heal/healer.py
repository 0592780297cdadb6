"""The one thread that heals. Each round, it takes every GPU of ours one step further."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial

from fastdp.heal import diagnosis, story
from fastdp.heal.case import Case, Identity, Phase
from fastdp.heal.diagnosis import SETTLE, Patient
from fastdp.heal.machine import DAY, PATIENCE, Action, Seen, decide
from fastdp.heal.senses import Parts, Senses
from fastdp.health.notices import Notice, Notices
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error
from fastdp.runtime.periodic import Periodic
from fastdp.settings import Config

_PERIOD = 1.0  # Seconds. That is also how soon another instance's cases show here.
_QUICK, _FRESH = 0.2, 20.0  # The period while any change is younger than the second.
_EXIT_WAIT = 20.0  # Seconds. The kubelet allows a pod 30.
_COMMAND_WAIT = 5.0


class Healer(Periodic):
    def __init__(self, config: Config, parts: Parts, teller: story.Story, notices: Notices) -> None:
        super().__init__("heal", self._round, _PERIOD, SETTLE)
        self._node, self._store, self._turns, self._workshop, self._drainer = parts
        self._rules = config.heal
        self._senses, self._story, self._notices = Senses(config, parts), teller, notices
        self._ours, self._is_stopping = set[str](), False
        self._lock = threading.Condition()  # A command takes it too, between two rounds.
        # A case that could not be stored waits here, which is as if a kill had cut its step short.
        self._unsaved = {
            case.gpu.key: case
            for case in self._workshop.unrestored()
            if case.gpu.key not in self._store.cases
        }
        self._publish()

    def stop(self) -> None:
        """Lets a repair end first, since the next instance may not have --heal."""
        self._is_stopping = True
        is_busy = any(case.is_under_repair for case in self._store.cases.values())
        if is_busy and self._lock.acquire(timeout=_COMMAND_WAIT):
            self._lock.wait_for(lambda: not self._workshop.calls, _EXIT_WAIT)
            self._lock.release()
        super().stop()

    @contextlib.contextmanager
    def holding(self, key: str) -> Iterator[Case | None]:
        """The GPU's case, for a command to change and `save`. None if it is not ours."""
        if not self._lock.acquire(timeout=_COMMAND_WAIT):
            raise Error("the daemon is waiting for the API server or the disk: try again")
        try:
            snapshot = self._node.snapshot()
            gpu = self._senses.examine(snapshot, key)[key].gpu
            if not self._is_deferred(gpu, snapshot):
                self._ours = self._store.take(self._ours | {key})
            yield self._case(gpu) if key in self._ours else None
        finally:
            self._lock.release()
            self.hurry()

    def save(self, case: Case) -> None:
        """Raises Error."""
        old, now = self._store.cases.get(case.gpu.key), time.time()
        is_recent = any(each.reason and now - each.time < DAY for each in case.history)
        is_kept = case.phase != Phase.SERVING or case.is_quarantined or is_recent
        if old != (case if is_kept else None):
            self._store.save(case, forget=not is_kept)
            self._publish()
            self._story.tell(old or Case(case.gpu), case)
        self._unsaved.pop(case.gpu.key, None)

    def _round(self) -> float:
        with self._lock:
            snapshot, now = self._node.snapshot(), time.time()
            patients = self._senses.examine(snapshot, *self._unsaved)
            lasting = {key: each.lasting(now) for key, each in patients.items()}
            self._ours = self._store.take(
                {k for k, p in lasting.items() if self._wants(p, snapshot)}
            )
            self._unsaved = {key: self._unsaved[key] for key in self._ours & self._unsaved.keys()}
            self._publish()
            ours, problems = [lasting[key] for key in sorted(self._ours)], [self._store.problem]
            is_new = not self._ours <= self._store.cases.keys()  # Its pod may be as new.
            is_held = any(diagnosis.holders(snapshot, each.doomed()) for each in ours)
            if self._drainer and (is_held or (is_new and any(each.faults for each in ours))):
                self._node.refreshed()
            for patient in ours:
                try:
                    self._advance(patient.gpu)
                except Error as error:
                    problems.append(str(error))
            self._notices.post(self, [Notice("HealingUnavailable", why) for why in problems if why])
            self._turns.review({key for key, case in self._store.cases.items() if case.note})
            if self._drainer:
                self._drainer.keep(self._ours)
            self._lock.notify_all()
        return _pause(patients, self._store.cases, now)

    def _wants(self, patient: Patient, snapshot: Snapshot) -> bool:
        gpu, placement = patient.gpu, snapshot.placement
        case = self._unsaved.get(gpu.key) or self._store.cases.get(gpu.key)
        if gpu.key in self._workshop.calls:
            return True
        if self._is_deferred(gpu, snapshot):
            return False
        if case and case.is_under_repair:  # It must be finished, whoever has the GPU by now.
            is_able = any(kind.name == case.gpu.kind for kind, _ in placement.found)
            return is_able or time.time() > case.since + PATIENCE
        is_served = gpu.resource in placement.by_resource or gpu.resource in snapshot.lists
        return is_served and bool(case or patient.causes)

    def _is_deferred(self, gpu: Identity, snapshot: Snapshot) -> bool:
        """During an update, only the instance that the kubelet calls knows of the newest pods."""
        plugins = snapshot.placement.plugins.items()
        own = (plugin for plugin, rs in plugins if any(each.name == gpu.resource for each in rs))
        return any(map(self._node.defers, own))

    def _advance(self, gpu: Identity) -> None:
        if unsaved := self._unsaved.get(gpu.key):
            self.save(unsaved)
            return
        snapshot, case = self._node.snapshot(), self._case(gpu)
        is_unlisted = gpu.key not in snapshot.placement.by_key
        is_unknown = is_unlisted and gpu.kind in snapshot.placement.pending | snapshot.failed
        if (is_unknown and not case.is_under_repair) or gpu.key in self._senses.disturbed():
            return
        look, ask = partial(self._senses.look, case), partial(self._senses.ask, case)
        case, action = decide(case, self._rules, look, partial(self._inspect, case), ask)
        if action == Action.RESTORE:  # This is safe to repeat, and so need not wait for the disk.
            self._workshop.restore(gpu, snapshot).add_done_callback(self._hurry)
        self._unsaved[gpu.key] = case
        self.save(case)
        self._act(case, action)

    def _act(self, case: Case, action: Action | None) -> None:
        gpu = case.gpu
        if case.phase != Phase.REPAIRING:
            self._workshop.calls.pop(gpu.key, None)
        if action == Action.REPAIR:
            self._workshop.repair(case, self._node.snapshot()).add_done_callback(self._hurry)
        elif action == Action.EVICT and self._drainer and (pods := self._drainer.evict(gpu.key)):
            self._story.count("evictions", by=len(pods))
            self.save(case.told(time.time(), "PodsEvicted", f"evicted {', '.join(pods)}"))
        elif case.phase == Phase.FENCED and case.due <= time.time():
            self._hurry()

    def _inspect(self, case: Case, seen: Seen) -> Seen:
        seen = self._senses.inspect(case, seen)
        return seen._replace(obstacle="fastdp is stopping") if self._is_stopping else seen

    def _hurry(self, _: object = None) -> None:
        self.hurry()

    def _case(self, gpu: Identity) -> Case:
        return self._store.cases.get(gpu.key, Case(gpu))._replace(gpu=gpu)

    def _publish(self) -> None:
        self._node.set_faults(story.faults(self._store.cases, dry_run=self._rules.dry_run))


def _pause(patients: Mapping[str, Patient], cases: Mapping[str, Case], began: float) -> float:
    """The seconds until the next round."""
    faults = [fault.since for each in patients.values() for fault, _ in each.causes]
    changes = *faults, *(case.since for case in cases.values())
    period = _QUICK if any(began - each < _FRESH for each in changes) else _PERIOD
    settling = (each + SETTLE - time.time() for each in faults if each + SETTLE > began)
    return max(0.001, min([period, *settling]))
