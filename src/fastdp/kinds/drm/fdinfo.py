"""DRM's usage statistics, from /proc/PID/fdinfo. Pure functions."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

_LINE = re.compile(r"\ndrm-(\S+):\s*(\S+)[ \t]*(\S*)")
_KEY = re.compile(r"(engine-capacity|engine|total-cycles|cycles|total|memory|resident|shared)-(.+)")
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20}


Counter = tuple[int, int, int]
"""The time that was busy, the time that has passed, and how many engines of the kind there are."""


class Client(NamedTuple):
    """One open DRM file, however many descriptors and processes share it."""

    id: str
    address: str | None
    engines: dict[str, Counter]
    memory: dict[str, int]  # bytes, by region
    shared: dict[str, int]  # The bytes in buffers that other files have too, by region.


def parse(text: str, now_ns: int) -> Client | None:
    groups: defaultdict[str, dict[str, int]] = defaultdict(dict)
    others = {}
    for key, value, unit in _LINE.findall(f"\n{text}"):
        group, name = _split(key)
        if not group:
            others[key] = value
        elif value.isdecimal():
            groups[group][name] = int(value) * _UNITS.get(unit, 1)
    if "client-id" not in others:
        return None
    capacities, totals, engines = groups["engine-capacity"], groups["total-cycles"], {}
    # i915 and amdgpu count nanoseconds. xe counts cycles, against a clock of its own.
    for name, busy in groups["engine"].items():
        engines[name] = busy, now_ns, capacities.get(name) or 1
    for name, busy in groups["cycles"].items():
        if name in totals:
            engines[name] = busy, totals[name], capacities.get(name) or 1
    memory = groups["total"] | groups["memory"] | groups["resident"]
    return Client(others["client-id"], others.get("pdev"), engines, memory, groups["shared"])


@lru_cache(1024)  # Every file of a driver has the same keys.
def _split(key: str) -> tuple[str, str]:
    """What it measures, and of which engine or region."""
    return (found[1], found[2]) if (found := _KEY.fullmatch(key)) else ("", "")


def busy_shares(before: Client | None, after: Client) -> dict[str, float]:
    """Of each kind of engine, between two samples."""
    shares = dict.fromkeys(after.engines, 0.0)
    for name, (was_busy, had_elapsed, _) in before.engines.items() if before else ():
        busy, elapsed, capacity = after.engines.get(name, (0, 0, 1))
        if elapsed > had_elapsed and busy > was_busy:
            shares[name] = (busy - was_busy) / (elapsed - had_elapsed) / capacity
    return shares
