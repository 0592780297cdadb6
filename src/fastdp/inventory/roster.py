"""Which units are listed: those that exist, and hardware that vanished a short while ago."""

import math
import time
from collections.abc import Iterable

from fastdp.inventory.kind import Kind
from fastdp.inventory.unit import Unit
from fastdp.model import PRESENCE, Fault, Faults

LINGER = 300.0  # Seconds. The kubelet remembers a plugin that went for the same time.


class Roster:
    """One thread changes it, and it does no I/O. Others may read `units` and `lost`.

    Both are replaced, never changed in place, and `units` only when it differs.
    """

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.units: tuple[Unit, ...] = ()
        self.lost: Faults = {}  # By key.
        self.listed: dict[str, Unit] = {}  # The same as `units`, by key.
        self._expiry: dict[str, float] = {}

    @property
    def next_expiry(self) -> float:
        return min(self._expiry.values(), default=math.inf)

    def lose(self, key: str, reason: str, now: float) -> bool:
        """Returns whether that is news."""
        if key in self.lost or key not in self.listed:
            return False
        self.lost = {**self.lost, key: (Fault(PRESENCE, reason, time.time()),)}
        self._expiry[key] = now + LINGER
        return True

    def update(self, units: Iterable[Unit], now: float) -> None:
        """Takes every unit that exists."""
        listed = {unit.key: unit for unit in units}
        lingering = {}
        if self.kind.is_hardware:
            lingering = self._lingering(listed, now)
            # Known units keep their order, so that a loss changes only health in the list.
            known = [key for key in self.listed if key in listed or key in lingering]
            listed = {key: self.listed[key] for key in known} | listed | lingering
        self.listed = listed
        self._expiry = {key: self._expiry[key] for key in lingering}
        self.lost = {key: self.lost[key] for key in lingering}
        if (changed := tuple(listed.values())) != self.units:
            self.units = changed

    def _lingering(self, found: dict[str, Unit], now: float) -> dict[str, Unit]:
        """The units that are lost, but whose time is not up and whose name no other has taken."""
        taken = {unit.name for unit in found.values() if not unit.hardware.defect}
        lingering = {}
        for key, old in self.listed.items():
            new = found.get(key)
            if old.hardware.defect or (new and not new.hardware.defect):
                continue
            if (
                not new
                and (whole := found.get(old.hardware.cut_from or ""))
                and not whole.hardware.defect
            ):
                continue  # The operator has divided the hardware another way.
            self.lose(key, (new and new.hardware.defect) or f"{old.name} was removed", now)
            if now < self._expiry[key] and old.name not in taken:
                lingering[key] = old
        return lingering
