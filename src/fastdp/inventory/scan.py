"""Which units are listed: those that exist, and hardware that vanished a short while ago."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fastdp.inventory.kind import Kind
from fastdp.inventory.unit import Unit
from fastdp.model import NO_FAULTS, PRESENCE, Fault, Faults

LINGER = 300.0  # Seconds. The kubelet remembers a plugin that went for the same time.


class Scan(NamedTuple):
    """What one of a kind's threads has reported."""

    kind: Kind
    units: tuple[Unit, ...] = ()
    lost: Faults = NO_FAULTS  # By key.
    is_pending: bool = False  # The first report is yet to come.
    has_failed: bool = False  # Its driver does not answer, so there may be more units.

    @property
    def next_expiry(self) -> float:
        """In Unix time."""
        return min((faults[0].since for faults in self.lost.values()), default=math.inf) + LINGER

    def losing(self, reasons: Mapping[str, str]) -> "Scan":
        """Only hardware stays listed when it is lost."""
        if not self.kind.is_hardware:
            return self._replace(units=tuple(u for u in self.units if u.key not in reasons))
        lost = {key: (Fault(PRESENCE, why, time.time()),) for key, why in reasons.items()}
        return self._replace(lost={**lost, **self.lost})

    def finding(self, units: Iterable[Unit], now: float) -> "Scan":
        """Takes every unit that exists. `now` is Unix time."""
        found = {unit.key: unit for unit in units}
        if not self.kind.is_hardware:
            return self._replace(units=tuple(found.values()))
        lost = self._lingering(found, now)
        # Known units keep their order, so that a loss changes only health in the list.
        listed = {unit.key: unit for unit in self.units if unit.key in found or unit.key in lost}
        listed |= {key: unit for key, unit in found.items() if key not in lost}
        return Scan(self.kind, tuple(listed.values()), lost)

    def _lingering(self, found: dict[str, Unit], now: float) -> Faults:
        """The units that are lost, but whose time is not up and whose name no other has taken."""
        whole = {key: unit for key, unit in found.items() if not unit.hardware.defect}
        taken, lost = {unit.name for unit in whole.values()}, {}
        for old in self.units:
            new = found.get(old.key)
            if old.hardware.defect or old.key in whole:
                continue
            if not new and old.hardware.cut_from in whole:
                continue  # The operator has divided the hardware another way.
            reason = (new and new.hardware.defect) or f"{old.name} was removed"
            faults = self.lost.get(old.key, (Fault(PRESENCE, reason, now),))
            if now < faults[0].since + LINGER and old.name not in taken:
                lost[old.key] = faults
        return lost
