"""Reads each GPU's sensors in turn, and joins the readings to the pods that hold it.

A sensor that the driver lacks has no series:
- NVIDIA reports no utilization in MIG mode, and memory errors only with ECC.
- amdgpu reports no energy, memory errors only with RAS, and no throttling on the MI300.
- i915 and xe report no engines, memory clock or memory errors, and power only for discrete cards.
  Their utilization is the time outside the idle state, which on i915 needs RC6.
- i915 reports a temperature only after Linux 6.12, and xe from 6.15.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fastdp.allocations import shares
from fastdp.inventory.capabilities import HasTelemetry
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.unit import Facts, Unit
from fastdp.model import PRESENCE, Error, Use
from fastdp.observe import idle
from fastdp.parsing.values import AMD, INTEL, NVIDIA
from fastdp.runtime.calls import Calls
from fastdp.runtime.text import iso_time
from fastdp.telemetry import Telemetry

Record = dict[str, Any]
_TIMEOUT = 2.0  # Seconds for one GPU's reading.
_VENDORS: Mapping[int | None, str] = {INTEL: "intel", AMD: "amd", NVIDIA: "nvidia"}


class _Gpu(NamedTuple):
    unit: Unit
    read: Callable[[], Telemetry]
    describe: Callable[[Unit], Facts]
    reading: Telemetry | None = None  # None if the last one failed.
    is_measured: bool = False  # The reading tells whether its holders use it.
    rests: Sequence[idle.Rest] = ()


class Meters:
    """One thread calls `sample`. Others only get what it last found, and so never touch a GPU."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        uses: Callable[[], Sequence[Use]] | None,
        idle_after: float,
        on_idle_change: Callable[[], object],
    ) -> None:
        self._snapshot, self._uses, self._on_idle_change = snapshot, uses, on_idle_change
        self._idle_after, self._calls = idle_after, Calls(_TIMEOUT)
        self._gpus: dict[object, _Gpu] = {}  # By key and binding. Replaced, never changed in place.

    def sample(self) -> None:
        snapshot, before = self._snapshot(), self._idle_pods()
        gpus = dict(self._served(snapshot))
        # Each GPU has a thread for the moment, so one that hangs costs only its own reading.
        calls = {key: self._calls.start(key, gpu.read) for key, gpu in gpus.items()}
        for key, gpu in gpus.items():
            gpus[key] = _Gpu(*gpu[:3])
            with contextlib.suppress(OSError, Error):
                gpus[key] = self._judge(gpu, calls[key].answer(), snapshot)
        self._gpus = gpus
        if self._idle_pods() != before:
            self._on_idle_change()

    def idlers(self) -> dict[str, list[idle.Rest]]:
        """By the key of each GPU whose use is measured, the pods that have left it idle."""
        return {g.unit.key: self._long_rests(g) for g in self._gpus.values() if g.is_measured}

    def report(self, snapshot: Snapshot) -> list[Record]:
        return [self._record(gpu, snapshot) for gpu in self._gpus.values()]

    def _served(self, snapshot: Snapshot) -> Iterator[tuple[object, _Gpu]]:
        """Each GPU that is on offer, whole or in parts, and that can be reached."""
        placement = snapshot.placement
        offered = {item.unit.key for item in placement.offers}
        for meter, units in placement.found:
            for unit in units if isinstance(meter, HasTelemetry) else ():
                checks = {fault.check for fault in snapshot.faults.get(unit.key, ())}
                is_served = any(each.key in offered for each in _on(unit, snapshot))
                if unit.address and is_served and checks.isdisjoint((PRESENCE, "bus")):
                    key = unit.key, unit.hardware.binding
                    if known := self._gpus.get(key):
                        yield key, known._replace(unit=unit)
                    elif isinstance(meter, HasTelemetry) and (read := meter.telemetry(unit)):
                        yield key, _Gpu(unit, read, meter.describe)

    def _judge(self, gpu: _Gpu, reading: Telemetry, snapshot: Snapshot) -> _Gpu:
        unit = gpu.unit
        # The whole GPU's sensors would hide light work on one of its parts.
        parts = (each for each in _on(unit, snapshot) if each.key != unit.key)
        is_divided = any(each.address not in (None, unit.address) for each in parts)
        is_broken = any(fault.loses_work for fault in snapshot.faults.get(unit.key, ()))
        uses = [use for use in self._uses() if use.address == unit.address] if self._uses else []
        has_blind_spot = reading.unread_engines and not self._uses
        sees_all = reading.utilization is not None and not has_blind_spot
        is_measured = not is_divided and (reading.suspended or sees_all)
        is_unused = is_measured and not is_broken and not idle.is_used(reading, gpu.reading, uses)
        rests = idle.go_on(gpu.rests, snapshot.allocations.get(unit.key, ()) if is_unused else ())
        return gpu._replace(reading=reading, is_measured=is_measured, rests=rests)

    def _long_rests(self, gpu: _Gpu) -> list[idle.Rest]:
        return [each for each in gpu.rests if each.seconds >= self._idle_after]

    def _idle_pods(self) -> set[object]:
        return {(key, rest.holder) for key, rests in self.idlers().items() for rest in rests}

    def _record(self, gpu: _Gpu, snapshot: Snapshot) -> Record:
        unit, facts = gpu.unit, gpu.describe(gpu.unit)
        readings = (gpu.reading or Telemetry())._asdict()
        readings["memory_total_bytes"] = readings["memory_total_bytes"] or facts.memory
        held = [a for each in _on(unit, snapshot) for a in snapshot.allocations.get(each.key, ())]
        holders = {
            pod for each in snapshot.allocations.get(unit.key, ()) for pod in each.holder.pods
        }
        return {
            "name": unit.name,
            "address": unit.address,
            "vendor": _VENDORS.get(unit.hardware.vendor),
            "model": facts.product,
            "uuid": facts.attributes.get("uuid"),
            "index": unit.hardware.handle or re.sub(r"\D", "", unit.name),
            **readings,
            "suspended": gpu.reading and gpu.reading.suspended,
            "measured": gpu.is_measured,
            "pods": [
                {**container._asdict(), "device": own[0].terms.device, "share": shares.part_of(own)}
                for container, own in shares.by_container(held).items()
            ],
            "idle": [
                {
                    "namespace": rest.pod.namespace,
                    "pod": rest.pod.name,
                    "since": iso_time(rest.since),
                    "seconds": round(rest.seconds, 3),
                    "wasted_seconds": round(rest.seconds * rest.share, 3),
                }
                for rest in self._long_rests(gpu)
                if rest.pod in holders
            ],
        }


def _on(unit: Unit, snapshot: Snapshot) -> list[Unit]:
    """The GPU itself, and its slices, partitions, VFs and paths."""
    reach = snapshot.placement.reach
    found = (each for name in (unit.key, unit.address) for each in reach.get(name or "", ()))
    return list({each.key: each for each in found}.values())
