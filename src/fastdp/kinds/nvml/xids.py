"""What an XID means, and which units it takes out of service."""

import os

from fastdp.inventory.kind import Reporter
from fastdp.inventory.verdicts import Moment, Verdict, Verdicts
from fastdp.kinds.nvml.events import Xid
from fastdp.kinds.nvml.records import Gpu
from fastdp.model import Error, Fault
from fastdp.parsing import values

_APPLICATION_ERRORS = frozenset({13, 31, 43, 45, 68, 109})
_ALL_INSTANCES = 0xFFFFFFFF
_MEANINGS = {
    13: "an application caused a graphics engine exception",
    31: "an application caused a memory page fault",
    32: "a command stream was corrupted on its way to the GPU",
    43: "the GPU stopped processing an application's work",
    45: "work was cancelled after an earlier error",
    48: "a double-bit ECC error",
    61: "an internal microcontroller hit a breakpoint",
    62: "an internal microcontroller halted",
    63: "memory is waiting to be retired or remapped",
    64: "memory could not be retired or remapped",
    68: "a video decoder exception",
    69: "a graphics engine class error",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    92: "a high rate of single-bit ECC errors",
    94: "a memory error that was contained to one application",
    95: "a memory error that could not be contained",
    109: "a context switch timed out",
    119: "the GPU's system processor did not answer",
    120: "the GPU's system processor failed",
    140: "an ECC error that could not be recovered",
    143: "the GPU failed to initialise",
    154: "the driver changed the recovery action that it asks for",
}


class Filter:
    """Which XIDs count, by the two variables of NVIDIA's plugin."""

    def __init__(self) -> None:
        self._disabled = _listed("DP_DISABLE_HEALTHCHECKS")
        self._enabled = _listed("DP_ENABLE_HEALTHCHECKS")

    @property
    def ignores_all(self) -> bool:
        return self._disabled is None and self._enabled == frozenset()

    def counts(self, number: int) -> bool:
        if self._enabled is None or number in self._enabled:
            return True
        return self._disabled is not None and number not in self._disabled | _APPLICATION_ERRORS


def _listed(variable: str) -> frozenset[int] | None:
    """None stands for every XID."""
    words = values.words(os.environ.get(variable, "").lower())
    try:
        return None if {"all", "xids"} & set(words) else frozenset(map(values.number, words))
    except Error as error:
        raise Error(f"{variable} {error}") from None


def affected(xid: Xid, gpu: Gpu | None) -> list[str]:
    """The UUIDs of the slices that the error is confined to, or else of the GPU."""
    return [
        each.uuid
        for each in (gpu.slices if gpu else ())
        if each.gpu_instance == xid.gpu_instance
        and xid.compute_instance in (each.compute_instance, _ALL_INSTANCES)
    ] or [xid.uuid]


def on_xid(number: int, old: Verdicts, now: Moment) -> Verdicts:
    """The first XID stays the reason, since later ones usually follow from it."""
    reason = f"XID {number}: {_MEANINGS.get(number, 'an error; see the kernel log')}"
    return _with_fault(old, Fault("xid", reason, now.unix))


def pass_to_gpu(to: Reporter, piece: str, gpu: str) -> None:
    """Moves the XID of a slice that has gone to its GPU, since a new layout repairs nothing."""
    held: dict[str, Verdict] = {}

    def read(old: Verdicts, _now: Moment) -> Verdicts:
        held.update(old)
        return old

    to.amend(piece, read)
    if "xid" in held:  # The GPU gets it first, so that no list shows both as healthy.
        to.amend(gpu, lambda old, _: _with_fault(old, held["xid"].fault))
        to.amend(piece, lambda old, _: {check: v for check, v in old.items() if check != "xid"})


def _with_fault(old: Verdicts, fault: Fault) -> Verdicts:
    return {**old, "xid": Verdict(old["xid"].fault if "xid" in old else fault, announced=True)}
