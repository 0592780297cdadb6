"""Which devices go into which ResourceSlice, so that a change rewrites few of them.

Every slice states the pool's number of slices, so a new slice means writing all of them. A large
pool therefore has room to spare, and a device stays in the slice that it is in.

The scheduler of 1.34 checks a request's Nth device against whatever is Nth in that device's slice,
and panics if the slice is shorter. So no slice may be shorter than the devices that one request can
get. Shares of one GPU can fill a whole claim, and then only padding makes a slice that long.
"""

import math
from collections.abc import Collection, Sequence

from fastdp.cluster.api import Json

PER_SLICE = 64  # This is the limit once any device has a taint.
PER_CLAIM = 32
PADDING = "fastdp-padding-"
_MAX_KEYS = 32  # Attributes and capacities together.


def slice_count(devices: int, present: int, room: int) -> int:
    """Keeps the present count, unless that is too low or far too high."""

    def with_spare(one_in: int) -> int:
        return math.ceil((devices + devices // one_in) / room)

    return present if devices <= present * room and present <= with_spare(8) else with_spare(16)


def arrange(names: Collection[str], held: Sequence[Collection[str]], room: int) -> list[list[str]]:
    """The names for each slice, given those that it holds now."""
    unplaced, slices = set(names), list[list[str]]()
    for each in held:
        slices.append([name for name in each if name in unplaced][:room])
        unplaced.difference_update(slices[-1])
    for name in sorted(unplaced):
        max((each for each in slices if len(each) < room), key=len).append(name)
    # A slice with less room has padding, which makes up for any devices that it lacks.
    shortest = min(len(names), max(1, PER_CLAIM - (PER_SLICE - room)))
    if names and (not any(held) or any(0 < len(each) < shortest for each in slices)):
        ordered, used = sorted(names), min(len(held), len(names) // shortest)
        slices = [ordered[index::used] if index < used else [] for index in range(len(held))]
    return [sorted(each) for each in slices]


def padded(devices: Sequence[Json], slice_number: int, driver: str) -> list[Json]:
    """Puts devices in front that pass every such check, and that no claim is meant to get."""
    # A selector that reads an attribute which a device lacks would fail the whole allocation.
    blank = {
        key: {
            kind: "0.0.0" if kind == "version" else type(value)() for kind, value in typed.items()
        }
        for device in devices
        for key, typed in device["attributes"].items()
        if key != "type"
    }
    attributes = [("type", {"string": "padding"}), *sorted(blank.items())]
    capacity = {key: {"value": "1k"} for device in devices for key in device.get("capacity", ())}
    capacity |= {"millicores": {"value": "1k"}, "memory": {"value": "1Pi"}}
    filler = {
        "attributes": dict(attributes[: _MAX_KEYS - len(capacity)]),
        "capacity": capacity,
        "taints": [{"key": f"{driver}/padding", "effect": "NoSchedule"}],
    }
    names = (f"{PADDING}{slice_number}-{index}" for index in range(PER_CLAIM if devices else 0))
    return [*({"name": name, **filler} for name in names), *devices]
