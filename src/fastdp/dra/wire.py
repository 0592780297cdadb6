"""A ResourceSlice as the API server stores it, in any version. Pure functions."""

import copy
from collections.abc import Sequence

from fastdp.cluster.api import Json
from fastdp.dra.resourceapi import GROUP

Devices = list[Json]


def path(version: str, existing: Json | None = None) -> str:
    base = f"/apis/{GROUP}/{version}/resourceslices"
    return f"{base}/{existing['metadata']['name']}" if existing else base


def pool(stored: Json) -> str:
    return str(stored["spec"]["pool"]["name"])


def names(stored: Json | None) -> list[str]:
    return [each["name"] for each in stored["spec"].get("devices", ())] if stored else []


def devices(stored: Json) -> Devices:
    """In v1's shape, and without what the server fills in."""
    found = [without(d, "basic") | d.get("basic", {}) for d in stored["spec"].get("devices") or ()]
    for device in found:
        if "taints" in device:
            device["taints"] = [without(taint, "timeAdded") for taint in device["taints"]]
    return found


def content(stored: Json) -> Json:
    """Its devices and counters, where it has any."""
    parts = {"sharedCounters": stored["spec"].get("sharedCounters"), "devices": devices(stored)}
    return {key: value for key, value in parts.items() if value}


def _taint_times(found: Sequence[Json]) -> dict[tuple[str, str], str]:
    """When each device got its taint, by the device's name and the taint's effect."""
    return {
        (device["name"], taint["effect"]): taint["timeAdded"]
        for each in found
        for device in each["spec"].get("devices", ())
        for taint in device.get("basic", device).get("taints", ())
        if "timeAdded" in taint
    }


def with_times(new: Devices, found: Sequence[Json]) -> Devices:
    """The server dates a taint that has no time, which would restart `tolerationSeconds`."""
    dated, times = copy.deepcopy(new), _taint_times(found)
    for device in dated:
        for taint in device.get("taints", ()):
            if time := times.get((device["name"], taint["effect"])):
                taint["timeAdded"] = time
    return dated


def without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}
