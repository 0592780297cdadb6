"""Says which of a GPU's pods can go now, and why the others stay."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from fastdp.heal.diagnosis import Patient, holders
from fastdp.heal.mover import Mover, Target, Verdict, targets
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Holder
from fastdp.model import explain

_Id = tuple[str, str]  # With its resource.
_SHOWN = 8  # Pods in one note.
_UNJUDGED = "still holds it"
UNNAMED = "a pod has only just got it"


class Drainer:
    def __init__(
        self,
        mover: Mover,
        avoids: Callable[[Sequence[Item], Snapshot, float], bool],
        turned_away: Callable[[Item], Iterable[Holder]],
        let_go: Callable[[Set[_Id]], Snapshot],
    ) -> None:
        """`turned_away` gives the claims that have a device, but were refused it.

        `let_go` takes the IDs of all pods that are leaving, and returns the snapshot in which
        the scheduler is no longer offered them.
        """
        self._mover, self._avoids, self._turned_away = mover, avoids, turned_away
        self._targets: dict[str, Set[Target]] = {}  # By GPU, as of its last look.
        self._let_go, self._leaving = let_go, dict[str, set[_Id]]()  # Likewise.
        self.look_again = mover.look_again
        self._causes: dict[str, str] = {}
        self._movable_since: dict[str, float] = {}

    def look(
        self, patient: Patient, snapshot: Snapshot, is_braked: bool
    ) -> tuple[list[str], list[str]]:
        """The pods that may be evicted now, and why each other one stays."""
        key, doomed = patient.gpu.key, patient.doomed()
        items = [item for item in patient.items if item.unit.key in doomed]
        held = [each.holder for each in holders(snapshot, doomed)]
        holding = set(targets(held))
        self._targets[key] = holding.union(*(targets(self._turned_away(item)) for item in items))
        if is_braked:  # In a large outage, the API server has enough to do.
            return sorted(str(each.pod) for each in holding), []
        faults = [fault for fault, _ in patient.causes if fault.loses_work or fault.drains]
        since = max((fault.since for fault in faults), default=0)
        cause = self._causes[key] = f"{patient.gpu} is out of service ({explain(faults)})"
        judged = {each: self._mover.judge(each, since, cause) for each in self._targets[key]}
        verdicts = {v for each, v in judged.items() if each in holding or not v.is_gone}
        movable = sorted({str(each.pod) for each in verdicts if not each.why})
        staying = sorted({str(each) for each in verdicts if each.why})[:_SHOWN]
        staying += [UNNAMED] * (bool(held) and not holding)
        if (leaving := _leaving_ids(held, judged)) != self._leaving.get(key, set()):
            self._leaving[key] = leaving
            snapshot = self._let_go(set[_Id]().union(*self._leaving.values()))
        if not movable:
            self._movable_since.pop(key, None)
            return [], staying
        now = time.monotonic()
        if not self._avoids(items, snapshot, now - self._movable_since.setdefault(key, now)):
            return [], ["the scheduler has yet to hear that it is out of service", *staying]
        return movable, staying

    def evict(self, key: str) -> list[str]:
        """Evicts the pods that the GPU's last look allowed, and returns them."""
        return [
            str(verdict.pod)
            for each in sorted(self._targets[key])
            if not (verdict := self._mover.verdicts[each]).why
            and self._mover.evict(each, self._causes[key])
        ]

    def keep(self, keys: Set[str]) -> None:
        """Forgets all other GPUs."""
        self._targets = {key: self._targets[key] for key in keys & self._targets.keys()}
        self._leaving = {key: self._leaving[key] for key in keys & self._leaving.keys()}
        self._movable_since = {k: at for k, at in self._movable_since.items() if k in keys}
        self._mover.keep(set[Target]().union(*self._targets.values()))

    def remaining(self, held: Sequence[Holder]) -> list[Verdict]:
        """For any thread."""
        return [
            self._mover.current(each) or Verdict(each.pod, why=_UNJUDGED) for each in targets(held)
        ]


def _leaving_ids(held: Iterable[Holder], judged: Mapping[Target, Verdict]) -> set[_Id]:
    """A holder whose pod has no name yet has not been judged, and so keeps its IDs."""
    return {
        (holder.plugin, each)
        for holder in held
        if holder.pods and all(judged[target].frees_its_gpu for target in targets([holder]))
        for each in holder.ids
    }
