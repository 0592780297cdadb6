"""The verdicts on all hardware, whichever thread they come from."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from fastdp.health.wedges import Wedges
from fastdp.inventory import verdicts as rules
from fastdp.inventory.capabilities import ReviewsFaults
from fastdp.inventory.kind import Kind
from fastdp.inventory.scan import Scan
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Moment, Readings, Rule, Verdicts
from fastdp.model import Fault, Faults
from fastdp.settings import HealthConfig

Step = Callable[[], object]


class FaultTable:
    """Thread-safe. Only `recall_late` and a kind's first `track` touch a file."""

    def __init__(
        self,
        config: HealthConfig,
        wedges: Wedges,
        *,
        on_faults: Callable[[Faults], None],
        on_work: Callable[[], None],
        on_condemned: Callable[[str, Step, Step], None],
    ) -> None:
        """`on_work` is called when there is a new unit to poll, or an earlier expiry.

        `on_condemned` gets the key of a unit that is about to fail, the step that fails it,
        and the `listen` of `Reporter.condemn`.
        """
        self._config, self._wedges = config, wedges
        self._on_faults, self._on_work = on_faults, on_work
        self._on_condemned, self._lock = on_condemned, threading.RLock()
        self._scans: dict[Kind, Scan] = {}
        self._units: dict[str, Unit] = {}  # By key, like `_verdicts`.
        self._verdicts: dict[str, Verdicts] = {}  # Has only the units that have any.
        self.present: Sequence[tuple[Kind, Unit]] = ()  # Replaced, never changed in place.

    def track(self, scan: Scan) -> None:
        """Takes a scan of hardware. A unit whose driver was bound again starts afresh."""
        if scan.kind not in self._scans:
            # The kind is listening by now, so no event falls between the records and its own.
            self._wedges.reload()
        fresh = {u.key: self._recall(scan.kind, u) for u in scan.units if not self._knows(u)}
        with self._lock:
            self._scans = {**self._scans, scan.kind: scan}
            scans = self._scans.values()
            self.present = [(s.kind, u) for s in scans for u in s.units if u.key not in s.lost]
            # Another kind's new units are left for its own call, which recalls their faults.
            listed = {unit.key for each in self._scans.values() for unit in each.units}
            self._units = {key: unit for key, unit in self._units.items() if key in listed}
            self._units |= {unit.key: unit for unit in scan.units}
            verdicts = {k: v for k, v in (self._verdicts | fresh).items() if v and k in listed}
            if verdicts != self._verdicts:
                self._verdicts = verdicts
                self._publish()
        if fresh:
            self._on_work()

    def amend(self, key: str, rule: Rule, read_from: Unit | None = None) -> None:
        with self._lock:
            unit = self._units.get(key)
            # A slow read may end after the driver has been bound again.
            if not unit or (read_from and not self._knows(read_from)):
                return
            old = self._verdicts.pop(key, {})
            if new := self._enabled(rule(old, Moment(time.time(), time.monotonic()))):
                self._verdicts[key] = new
            if new == old:
                return
            self._publish()
            if rules.announced(new) != rules.announced(old):
                self._wedges.save(unit, rules.announced(new))
        if _expiry(new) < _expiry(old):
            self._on_work()

    def condemn(self, key: str, rule: Rule, listen: Step) -> None:
        with self._lock:
            self._on_condemned(key, partial(self.amend, key, rule), listen)

    def record(self, unit: Unit, readings: Readings) -> None:
        def apply(verdicts: Verdicts, now: Moment) -> Verdicts:
            for check, reason in readings.items():
                verdicts = rules.on_reading(verdicts, check, reason, now, self._config.hold_down)
            return verdicts

        if any(readings.values()) or unit.key in self._verdicts:
            self.amend(unit.key, apply, unit)

    def expire(self) -> float:
        """Ends the verdicts whose time is up, and returns when the next one ends."""
        with self._lock:
            keys = list(self._verdicts)
        for key in keys:
            self.amend(key, rules.on_time)
        with self._lock:
            return min(map(_expiry, self._verdicts.values()), default=math.inf)

    def recall_late(self) -> None:
        """Takes up lasting faults that another instance saved after this one had started."""
        self._wedges.reload()
        for kind, unit in [(s.kind, unit) for s in self._scans.values() for unit in s.units]:
            late = {c: v for c, v in self._recall(kind, unit).items() if v.until == math.inf}
            if late.keys() - self._verdicts.get(unit.key, {}).keys():
                self.amend(unit.key, partial(self._merge_saved, kind, unit), unit)

    def _merge_saved(self, kind: Kind, unit: Unit, verdicts: Verdicts, _now: Moment) -> Verdicts:
        return {**self._recall(kind, unit), **verdicts}

    def _knows(self, unit: Unit) -> bool:
        known = self._units.get(unit.key)
        return known is not None and known.hardware.binding == unit.hardware.binding

    def _recall(self, kind: Kind, unit: Unit) -> Verdicts:
        stored = self._wedges.load(unit)
        if isinstance(kind, ReviewsFaults):
            stored = [v._replace(fault=fault) for v in stored if (fault := kind.review(v.fault))]
        return self._enabled({verdict.fault.check: verdict for verdict in stored})

    def _enabled(self, verdicts: Verdicts) -> Verdicts:
        return {check: v for check, v in verdicts.items() if check not in self._config.disabled}

    def _publish(self) -> None:
        verdicts = self._verdicts.items()
        self._on_faults({key: tuple(map(_fault, each.values())) for key, each in verdicts})


def _fault(verdict: rules.Verdict) -> Fault:
    return verdict.fault if verdict.until == math.inf else verdict.fault._replace(is_passing=True)


def _expiry(verdicts: Verdicts) -> float:
    return min([verdict.until for verdict in verdicts.values()], default=math.inf)
