"""What is remembered of one GPU, from its fault until a day after it is well again."""

from enum import StrEnum
from typing import NamedTuple

_KEPT_ENTRIES = 30


class Phase(StrEnum):
    SERVING = "in service"
    FAULTED = "faulted"
    DRAINING = "draining"
    FENCED = "fenced"  # All that its repair would reach has just been taken out of service.
    REPAIRING = "repairing"
    VERIFYING = "verifying"


class Entry(NamedTuple):
    time: float
    reason: str  # That of its Event. Empty if it has none.
    text: str


class Identity(NamedTuple):
    """It is stored, since a GPU that has no driver is in no scan."""

    key: str
    name: str = ""
    address: str = ""
    resource: str = ""
    kind: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.address else self.name


class Case(NamedTuple):
    """Times are Unix times, and 0.0 means never."""

    gpu: Identity
    boot_id: str = ""
    phase: Phase = Phase.SERVING
    since: float = 0.0
    due: float = 0.0  # The end of a fence's wait, of a check, or of an operator's patience.
    note: str = ""  # What it is waiting for.
    began: float = 0.0  # The time of the present fault, which the next three describe.
    fault: str = ""
    doomed: tuple[str, ...] = ()  # The keys of the units whose work it has ended.
    cure: str = ""
    is_owed: bool = False  # A repair has begun, and none has passed its check since.
    is_by_hand: bool = False
    reach: tuple[str, ...] = ()
    repaired: float = 0.0  # When its last repair began.
    acted: float = 0.0  # When it last took a turn under the brakes.
    strikes: tuple[float, ...] = ()  # Each fault that was acted on, and each failed repair.
    is_counted: bool = False  # The present fault is among them.
    is_quarantined: bool = False
    history: tuple[Entry, ...] = ()

    @property
    def is_under_repair(self) -> bool:
        return self.phase in (Phase.FENCED, Phase.REPAIRING, Phase.VERIFYING)

    @property
    def state(self) -> str:
        return "quarantined" if self.is_quarantined and not self.is_by_hand else self.phase.value

    def told(self, now: float, reason: str, text: str) -> "Case":
        return self._replace(history=(*self.history, Entry(now, reason, text))[-_KEPT_ENTRIES:])

    def entering(self, phase: Phase, now: float, note: str = "") -> "Case":
        since = self.since if phase == self.phase else now
        return self._replace(phase=phase, since=since, note=note)

    def closed(self, now: float) -> "Case":
        """Only its record is left. A quarantine is part of that."""
        kept = ("boot_id", "repaired", "acted", "strikes", "is_quarantined", "history")
        since = self.since if self.phase == Phase.SERVING else now
        return Case(self.gpu, since=since, **{name: getattr(self, name) for name in kept})
