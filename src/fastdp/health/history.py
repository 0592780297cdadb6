"""What outlasts a resource's faults, so that a scrape cannot miss one."""

from collections.abc import Mapping, Sequence

from fastdp.inventory.unit import Unit
from fastdp.model import Fault, is_lost


class History:
    """One thread changes it. Others may read its tables, which are replaced and never changed."""

    def __init__(self) -> None:
        self.last_faults: Mapping[tuple[str, str | None], Mapping[str, float]] = {}
        """When each check last began to fail, by device name and address."""
        self.missing: Mapping[str, Unit] = {}
        """The hardware that vanished and has not returned, by key, listed or not."""

    def note(self, unit: Unit, faults: Sequence[Fault]) -> None:
        if faults:
            began = {fault.check: fault.since for fault in sorted(faults, key=lambda f: f.since)}
            known = self.last_faults.get((unit.name, unit.address), {})
            self.last_faults = {**self.last_faults, (unit.name, unit.address): {**known, **began}}
        if is_lost(faults):
            # A VF that goes while its PF stays was removed on purpose.
            if not unit.on or any(fault.check == "parent" for fault in faults):
                self.missing = {**self.missing, unit.key: unit}
        elif unit.key in self.missing:
            self.missing = {key: each for key, each in self.missing.items() if key != unit.key}

    def forget(self, device: str) -> None:
        self.last_faults = {key: each for key, each in self.last_faults.items() if key[0] != device}
