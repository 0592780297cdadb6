"""Which XIDs take a GPU out of service, and until when.

A fault's reason names all of its XIDs. So it can be judged again, by whichever release reads it.
"""

import os
import re
from collections.abc import Sequence

from fastdp.inventory.kind import Reporter
from fastdp.inventory.verdicts import Moment, Verdict, Verdicts
from fastdp.kinds.nvidia.catalogue import ACTIONS, IGNORE, MEANINGS, RESTART_APPLICATION
from fastdp.model import CURES, Error, Fault
from fastdp.nvml.records import Slice, Xid
from fastdp.parsing import values

_ALL_INSTANCES = 0xFFFFFFFF
_ASKED = " (the driver wanted a reset)"
_CONFINED = " (in a slice that has gone)"  # The work of the GPU's other slices can go on.


class Filter:
    """Which XIDs count, by the catalogue and the two variables of NVIDIA's plugin."""

    def __init__(self) -> None:
        self._disabled = _listed("DP_DISABLE_HEALTHCHECKS")
        self._enabled = _listed("DP_ENABLE_HEALTHCHECKS")

    @property
    def ignores_all(self) -> bool:
        return self._disabled is None and self._enabled == frozenset()

    def counts(self, number: int) -> bool:
        if self._enabled is None or number in self._enabled:
            return True
        is_harmless = ACTIONS.get(number) in (IGNORE, RESTART_APPLICATION)
        return not (is_harmless or self._disabled is None or number in self._disabled)

    def review(self, fault: Fault) -> Fault | None:
        """A stored fault, without the XIDs that no longer count."""
        if not (numbers := _numbers(fault)):
            return fault
        kept = [number for number in numbers if self.counts(number)]
        notes = "".join(each for each in (_CONFINED, _ASKED) if each in fault.reason)
        return _fault(kept, fault.since, notes) if kept else None


def _listed(variable: str) -> frozenset[int] | None:
    """None stands for every XID."""
    words = values.words(os.environ.get(variable, "").lower())
    try:
        return None if {"all", "xids"} & set(words) else frozenset(map(values.number, words))
    except Error as error:
        raise Error(f"{variable} {error}") from None


def loses_work(number: int) -> bool:
    """No pod is given up for an XID that the catalogue lacks, or finds harmless."""
    return ACTIONS.get(number) in ("reset", "reboot")


def affected(xid: Xid, slices: Sequence[Slice]) -> list[str]:
    """The UUIDs of the slices that the error is confined to, or else of the GPU."""
    return [
        each.uuid
        for each in slices
        if each.gpu_instance == xid.gpu_instance
        and xid.compute_instance in (each.compute_instance, _ALL_INSTANCES)
    ] or [xid.uuid]


def on_xids(
    numbers: Sequence[int], old: Verdicts, now: Moment, *, confined: bool = False
) -> Verdicts:
    held = old["xid"].fault if "xid" in old else None
    notes = _CONFINED * (confined and (not held or _CONFINED in held.reason))
    every = [*(_numbers(held) if held else ()), *numbers]
    fault = _fault(every, held.since if held else now.unix, notes)
    return {**old, "xid": Verdict(fault, announced=True)}


def on_recovery(needs_reset: bool, old: Verdicts, _now: Moment) -> Verdicts:
    """XIDs end only once the driver has asked for a reset, and has then stopped asking."""
    if not (held := old.get("xid")) or needs_reset == (_ASKED in held.fault.reason):
        return old
    if needs_reset:
        return {
            **old,
            "xid": held._replace(fault=held.fault._replace(reason=held.fault.reason + _ASKED)),
        }
    return _without_xid(old)


def pass_to_gpu(to: Reporter, piece: str, gpu: str) -> None:
    """Moves the XIDs of a slice that has gone to its GPU, since a new layout repairs nothing."""
    numbers: list[int] = []

    def read(old: Verdicts, _now: Moment) -> Verdicts:
        numbers.extend(_numbers(old["xid"].fault) if "xid" in old else ())
        return old

    to.amend(piece, read)
    if numbers:  # The GPU gets them first, so that no list shows both as healthy.
        to.amend(gpu, lambda old, now: on_xids(numbers, old, now, confined=True))
        to.amend(piece, lambda old, _: _without_xid(old))


def _without_xid(old: Verdicts) -> Verdicts:
    return {check: verdict for check, verdict in old.items() if check != "xid"}


def _numbers(fault: Fault) -> list[int]:
    return [int(number) for number in re.findall(r"\bXID (\d{1,20}):", fault.reason)]


def _fault(numbers: Sequence[int], since: float, notes: str) -> Fault:
    meanings = {n: MEANINGS.get(n, "an error that the kernel log explains") for n in numbers}
    reason = "; ".join(f"XID {number}: {meaning}" for number, meaning in meanings.items())
    cures = (action for n in numbers if (action := ACTIONS.get(n, "")) in CURES)
    return Fault(
        "xid",
        reason + notes,
        since,
        cure=max(cures, key=CURES.index, default="reset"),
        loses_work=_CONFINED not in notes and any(map(loses_work, numbers)),
    )
