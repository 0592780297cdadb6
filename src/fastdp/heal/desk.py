"""What the commands, the status and the metrics ask of the healer. Any thread may call it."""

import time
from typing import Any

from fastdp.heal import machine
from fastdp.heal.case import Case, Phase
from fastdp.heal.diagnosis import holders
from fastdp.heal.drainer import UNNAMED, Drainer
from fastdp.heal.healer import Healer, Node
from fastdp.heal.store import Store
from fastdp.heal.story import Story
from fastdp.heal.turns import Turns
from fastdp.health.clearing import Cleared
from fastdp.inventory.lookup import matching
from fastdp.model import Error
from fastdp.runtime.text import iso_time
from fastdp.settings import HealConfig

Record = dict[str, Any]


class Desk:
    def __init__(
        self,
        rules: HealConfig,
        node: Node,
        healer: Healer,
        store: Store,
        turns: Turns,
        story: Story,
        drainer: Drainer | None,
    ) -> None:
        self._rules, self._node, self._healer, self._store = rules, node, healer, store
        self._turns, self._story, self._drainer = turns, story, drainer

    def report(self) -> Record:
        return {
            "means": sorted(self._rules.means),
            "dry_run": self._rules.dry_run,
            "brakes": dict(self._turns.pulled),
            "devices": [self._record(case) for _, case in sorted(self._store.cases.items())],
        }

    def counts(self) -> dict[tuple[str | int, ...], int]:
        return self._story.counts

    def drain(self, name: str) -> Record:
        """How the drain that is stored under this name is going."""
        snapshot = self._node.refreshed()
        keys = {unit.key for unit in snapshot.placement.reach.get(name, ())}
        held = [each.holder for each in holders(snapshot, keys | {name})]
        verdicts = self._drainer.remaining(held) if self._drainer else ()
        waits = {str(each): each.is_final for each in verdicts} or {UNNAMED: False} if held else {}
        if not snapshot.knows_pods:
            waits["the kubelet does not say which pods it has"] = False
        return {
            "is_on": any(f.drains for key in keys for f in snapshot.faults.get(key, ())),
            "waits": waits,  # Each with whether only a person can end it.
        }

    def repair(self, text: str) -> Record | None:
        """Asks for a repair of the GPU that `text` means. None if that is not ours to do."""
        if not (keys := self._keys(text)):
            return None
        if len(keys) > 1:
            raise Error(f"{text!r} means {len(keys)} devices: name one")
        with self._healer.holding(keys[0]) as case:
            if not (case and case.gpu.resource):
                return None
            if not (cures := self._healer.workshop.cures(case.gpu, self._node.snapshot())):
                raise Error(f"fastdp has no way to repair {case.gpu}")
            if not case.is_under_repair:
                self._healer.save(machine.ask_for_repair(case, cures, time.time()))
            return self._record(self._store.cases[keys[0]])

    def clear(self, text: str) -> list[Cleared]:
        """Ends each quarantine or wait for another repair, and forgets what led to it."""
        cleared = []
        for key in (
            each for each in self._keys(text, with_parents=True) if each in self._store.cases
        ):
            with self._healer.holding(key) as case:
                if case and (case.is_quarantined or case.is_owed) and not case.is_under_repair:
                    why = "it was quarantined" if case.is_quarantined else "its last repair failed"
                    self._healer.workshop.forget(case.gpu)
                    self._healer.save(machine.pardon(case, time.time()))
                    cleared.append(Cleared(str(case.gpu), why, ""))
        return cleared

    def _keys(self, text: str, *, with_parents: bool = False) -> list[str]:
        units = [unit for _, unit in matching(self._node.snapshot().placement.entries, text)]
        keys = {unit.hardware.cut_from or unit.key for unit in units}
        keys.update(key for unit in units for key in unit.on if with_parents)
        # Two kinds may list one GPU, and a GPU that has no driver is listed by none.
        items = {item.unit.key for item in self._node.snapshot().placement.items}
        known = {key for key, case in self._store.cases.items() if text in case.gpu[:3]}
        return sorted(keys if with_parents and keys else keys & items or keys or known)

    def _record(self, case: Case) -> Record:
        faults = self._node.snapshot().faults.get(case.gpu.key, ())
        is_drained = case.state == Phase.SERVING and any(fault.drains for fault in faults)
        return {
            **case.gpu._asdict(),
            "state": "drained" if is_drained else case.state,
            "since": iso_time(case.since),
            "note": case.note,
            "cure": case.cure or None,
            "history": [
                {"time": iso_time(at), "unix_time": at, "reason": reason, "text": text}
                for at, reason, text in case.history
            ],
        }
