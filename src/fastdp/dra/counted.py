"""The slices of GPUs that are divided on demand. Each GPU is a pool of partitionable devices.

Making or destroying a cut changes none of them, since the scheduler does the counting.

In 1.35.0 to 1.35.5, 1.36.0 and 1.36.1 it crashes if `allocationMode: All` matches a device with
counters. Only the admission policy of the chart prevents that.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from fastdp.cluster.api import ApiError, Json
from fastdp.dra.describe import decimal, pool_of
from fastdp.dra.layout import PER_CLAIM, PER_SLICE, padded
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.unit import Cut

NO_GATE = (
    "the API server drops counters (no DRAPartitionableDevices): "
    "--mig-strategy dynamic offers only whole GPUs"
)


class Support(NamedTuple):
    """What the cluster does with counters."""

    counts: bool
    is_apart: bool  # From 1.35, counters need a slice of their own.
    needs_padding: bool


def find_support(try_to_create: Callable[[Json], Json], kubelet: int) -> Support:
    """A dry run tells, since overlapping devices must never be stored without their counters."""
    counters = {"trial": {"value": "1"}}
    devices = [
        {"name": "counted", "consumesCounters": [{"counterSet": "gpu", "counters": counters}]},
        {"name": "shared", "allowMultipleAllocations": True},
    ]
    try:
        stored = try_to_create({"devices": devices, "sharedCounters": [_counter_set(counters)]})
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
        return Support(counts=True, is_apart=True, needs_padding=kubelet < 35)
    can_share = "allowMultipleAllocations" in stored["devices"][1]
    return Support("sharedCounters" in stored, False, can_share and kubelet < 35)


def pools(
    snapshot: Snapshot, described: Mapping[str, Json], support: Support, driver: str, node: str
) -> dict[str, list[Json]]:
    """What each pool's slices hold. `described` has the devices that may be offered, by name."""
    by_pool = defaultdict[str, list[tuple[Cut, Item]]](list)
    for item in snapshot.placement.by_id(driver).values():
        if cut := item.unit.hardware.cut:
            by_pool[pool_of(item, node)].append((cut, item))
    found = {}
    for pool, cuts in sorted(by_pool.items()):
        cuts.sort(key=lambda pair: pair[0].rank)
        offered = [
            (cut, described[item.ids[0]])
            for cut, item in cuts
            if item.ids[0] in described and (support.counts or item.ids[0] == cut.gpu)
        ][-(PER_SLICE - PER_CLAIM * support.needs_padding) :]
        # The scheduler counts only the devices that it can see.
        left = Counter(cuts[0][0].counters)
        for cut, item in cuts:
            held = snapshot.allocations.get(item.unit.key, ())
            if any(each.part for each in held) and all(cut is not each for each, _ in offered):
                left.subtract(cut.uses)
        if devices := list(_devices(offered, left, support)):
            devices = padded(devices, 0, driver) if support.needs_padding else devices
            counters = {"sharedCounters": [_counter_set(_values(+left))]} if support.counts else {}
            parts = [counters, {"devices": devices}]
            found[pool] = parts if support.is_apart else [counters | {"devices": devices}]
    return found


def _devices(
    offered: Sequence[tuple[Cut, Json]], left: Counter[str], support: Support
) -> Iterator[Json]:
    for cut, device in offered:
        uses = {"consumesCounters": [{"counterSet": "gpu", "counters": _values(cut.uses)}]}
        if all(count <= left[name] for name, count in cut.uses.items()):
            yield device | uses if support.counts else device


def _counter_set(counters: Json) -> Json:
    return {"name": "gpu", "counters": counters}


def _values(counts: Mapping[str, int]) -> Json:
    return {name: {"value": decimal(count)} for name, count in sorted(counts.items())}
