"""Path devices as a Kind."""

import logging
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from time import monotonic

from fastdp.host import Host
from fastdp.host.follow import Follower
from fastdp.host.gpunodes import GpuNodes
from fastdp.inventory.kind import Kind, Reporter
from fastdp.inventory.unit import Facts, Unit
from fastdp.kinds.paths import groups, match
from fastdp.kinds.paths.units import MAX_IDS, to_unit
from fastdp.model import Error
from fastdp.parsing.document import Value
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

log = logging.getLogger(__name__)

_UDEV_DELAY = 0.5  # Seconds after a node appears within which udev makes its links.


class Paths(Kind):
    sits_on = ("drm",)

    @staticmethod
    def parse(value: Value, config: Config) -> tuple[groups.Group, ...]:
        return groups.parse(value)

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        """One scan serves all of them, so that the first resource to match a node gets it."""
        return [tuple(resources)]

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        return [unit for unit, _ in _find(resources, self.config.host, _refuse)]

    def paths(self, resources: Sequence[Resource]) -> list[str]:
        every = (group for resource in resources for group in resource.source)
        return sorted({d for group in every for d in match.directories(group, self.config.host)})

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        tracker = _Tracker(resources, self.config.host, to)
        return Follower(lambda: self.paths(resources), tracker.refresh, on_delete=tracker.lose)

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterable[str]:
        is_empty = all(unit.resource != resource.name for unit in units)
        for group in resource.source:
            yield from match.absent(group, self.config.host, is_empty=is_empty)

    def describe(self, unit: Unit) -> Facts:
        return Facts("path", {"name": unit.name})


def _find(
    resources: Sequence[Resource], host: Host, on_overflow: Callable[[str], object]
) -> list[tuple[Unit, match.Members]]:
    """Counts the IDs before it makes any, and leaves out the sets that do not fit in a list."""
    fitting = []
    for resource in resources:
        # Two groups may match the same set of paths. The last one counts.
        sets = {
            tuple(path for _, path in members): (resource.name, group.replicas, members)
            for group in resource.source
            for members in match.find(group, host)
        }
        totals = list(accumulate(count for _, count, _ in sets.values()))
        if totals and totals[-1] > MAX_IDS:
            on_overflow(
                f"{resource.name}: a list of {totals[-1]} IDs could pass the kubelet's limit of "
                "4 MiB: lower its count"
            )
        fitting += list(sets.values())[: bisect_right(totals, MAX_IDS)]
    gpus, named_by = GpuNodes(host), defaultdict(set)
    for resource in resources:
        for spec in (spec for group in resource.source for spec in group.paths):
            named_by[spec.glob].add(resource.name)  # A glob never equals a path that it matched.
    return [
        (unit, members)
        for name, count, members in fitting
        if (unit := to_unit(members, count, name, host, gpus, named_by))
    ]


def _refuse(problem: str) -> None:
    raise Error(problem)


class _Tracker:
    def __init__(self, resources: Sequence[Resource], host: Host, to: Reporter) -> None:
        self._resources, self._host, self._to = resources, host, to
        self._by_name: dict[str, list[tuple[str, str]]] = {}  # Local paths, and their units' keys.
        # A later resource waits for udev's links, and a USB device for its drivers' nodes.
        self._waiting = {each.name for each in resources[1:]} | {
            each.name for each in resources if any(u.children for g in each.source for u in g.usb)
        }
        self._started, self._problem = False, WarnOnce(log)
        self._offer_at: dict[str, float] = {}  # When to offer each unit, by its key.

    def refresh(self) -> float | None:
        # A list that outgrows the limit later, by hot-plug, keeps the devices that fit.
        on_overflow = self._problem.warn if self._started else _refuse
        found, now = _find(self._resources, self._host, on_overflow), monotonic()
        offer_at, self._by_name = {}, {}
        for unit, members in found:
            waits = self._started and unit.resource in self._waiting
            offer_at[unit.key] = self._offer_at.get(unit.key, now + _UDEV_DELAY if waits else 0)
            for _, path in members:
                for local in {self._host.local_path(path), self._host.resolve(path)}:
                    self._by_name.setdefault(os.path.basename(local), []).append((local, unit.key))
        self._started, self._offer_at = True, offer_at
        self._to.report([unit for unit, _ in found if offer_at[unit.key] <= now])
        return min((at - now for at in offer_at.values() if at > now), default=None)

    def lose(self, name: str) -> None:
        """Withdraws a deleted node's devices without waiting for a scan."""
        for path, key in self._by_name.get(name, ()):
            if not os.access(path, os.F_OK):  # The event does not say which directory it is from.
                self._to.lose(key, f"{name} was removed")
