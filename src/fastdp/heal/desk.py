"""What the commands, the status and the metrics ask of the healer. Any thread may call it."""

import time
from typing import Any

from fastdp.heal import machine
from fastdp.heal.case import Case, Phase
from fastdp.heal.diagnosis import holders
from fastdp.heal.drainer import UNNAMED
from fastdp.heal.healer import Healer
from fastdp.heal.senses import Parts
from fastdp.heal.story import Story
from fastdp.health.clearing import Cleared
from fastdp.inventory.lookup import matching
from fastdp.model import Error, explain, is_lost
from fastdp.runtime.text import iso_time
from fastdp.settings import HealConfig

Record = dict[str, Any]
_CURABLE = "rebind", "reset", "bus-reset"


class Desk:
    def __init__(self, rules: HealConfig, healer: Healer, parts: Parts, story: Story) -> None:
        self._node, self._store, self._turns, self._workshop, self._drainer = parts
        self._rules, self._healer, self._story = rules, healer, story

    def report(self) -> Record:
        return {
            "means": sorted(self._rules.means),
            "dry_run": self._rules.dry_run,
            "brakes": dict(self._turns.pulled),
            "devices": [self._record(case) for _, case in sorted(self._store.cases.items())],
        }

    def counts(self) -> dict[tuple[str | int, ...], int]:
        return self._story.counts

    def look_again(self) -> None:
        """An operator may have just removed what kept a pod from being evicted."""
        if self._drainer:
            self._drainer.look_again()
            self._healer.wake()

    def drain(self, name: str) -> Record:
        """How the drain that is stored under this name is going."""
        snapshot = self._node.refreshed()
        keys = {unit.key for unit in snapshot.placement.reach.get(name, ())}
        held = [each.holder for each in holders(snapshot, keys | {name})]
        verdicts = self._drainer.remaining(held) if self._drainer else ()
        waits = {str(each): each.is_final for each in verdicts}
        if held and not waits:
            waits[UNNAMED] = False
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
            if not (cures := self._workshop.cures(case.gpu, self._node.snapshot())):
                raise Error(f"fastdp has no way to repair {case.gpu}")
            if case.is_under_repair and case.cure == "reboot":
                raise Error(f"the last repair of {case.gpu} is stuck: {case.note}")
            if case.phase not in (Phase.REPAIRING, Phase.VERIFYING):
                self._healer.save(machine.ask_for_repair(case, cures, time.time()))
            return self._record(self._store.cases[keys[0]])

    def clear(self, text: str) -> list[Cleared]:
        """Ends each quarantine or wait for another repair, and forgets what led to it."""
        cleared, entries = [], self._node.snapshot().placement.entries
        parents = {key for _, unit in matching(entries, text) for key in unit.on}
        for key in sorted(self._store.cases.keys() & {*self._keys(text), *parents}):
            with self._healer.holding(key) as case:
                if case and (case.is_quarantined or case.is_owed) and not case.is_under_repair:
                    cleared.append(self._pardon(case))
        return cleared

    def _pardon(self, case: Case) -> Cleared:
        if self._workshop.is_unrestored(case.gpu) and not self._is_there(case):
            raise Error("its last repair has left it with no driver: run `fastdp repair`")
        self._workshop.forget(case.gpu)
        self._healer.save(machine.pardon(case, time.time()))
        why = "it was quarantined" if case.is_quarantined else "its last repair failed"
        # A fault that we can cure stays, or a GPU that nobody has repaired would be offered.
        faults = self._node.snapshot().faults.get(case.gpu.key, ())
        curable = [each for each in faults if each.cure in _CURABLE and not each.is_passing]
        is_ours = curable and "repair" in self._rules.means and not self._rules.dry_run
        return Cleared(
            str(case.gpu), why, f"{explain(curable)}; a repair follows" if is_ours else ""
        )

    def _keys(self, text: str) -> list[str]:
        placement = self._node.snapshot().placement
        units = (unit for _, unit in matching(placement.entries, text))
        if not (keys := {unit.hardware.cut_from or unit.key for unit in units}):
            # A GPU that has no driver is in no scan.
            gpus = (case.gpu for case in self._store.cases.values())
            return [gpu.key for gpu in gpus if text in (gpu.key, gpu.name, gpu.address)]
        offered = keys & {item.unit.key for item in placement.items}  # Two kinds may list one GPU.
        return sorted(offered or keys)

    def _is_there(self, case: Case) -> bool:
        snapshot, key = self._node.snapshot(), case.gpu.key
        return key in snapshot.placement.by_key and not is_lost(snapshot.faults.get(key, ()))

    def _state(self, case: Case) -> str:
        if case.state != Phase.SERVING:
            return case.state
        faults = self._node.snapshot().faults.get(case.gpu.key, ())
        if any(fault.drains for fault in faults):
            return "drained"
        return case.state if self._is_there(case) and not faults else "out of service"

    def _record(self, case: Case) -> Record:
        return {
            **case.gpu._asdict(),
            "state": self._state(case),
            "since": iso_time(case.since),
            "note": case.note,
            "cure": case.cure or None,
            "history": [
                {"time": iso_time(at), "unix_time": at, "reason": reason, "text": text}
                for at, reason, text in case.history
            ],
        }
