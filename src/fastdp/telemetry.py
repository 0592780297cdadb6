"""What a GPU's sensors say at one moment, in the same terms for every vendor."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Telemetry(NamedTuple):
    """What the driver does not report is None, or has no entry."""

    suspended: bool = False  # Nothing else was read, since that would wake it.
    utilization: float | None = None  # From 0 to 1, like the next.
    engines: Mapping[str, float] = {}  # Those that `utilization` leaves out, such as `decoder`.
    unread_engines: tuple[str, ...] = ()  # Only each process's fdinfo shows their work.
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_celsius: Mapping[str, float] = {}  # Of `gpu` and `memory`.
    power_watts: float | None = None
    energy_joules: float | None = None
    clock_hertz: Mapping[str, float] = {}  # Of `graphics` and `memory`.
    throttled: Mapping[str, bool] = {}  # For `power` and `thermal` reasons.
    memory_errors: Mapping[str, int] = {}  # `corrected` and `uncorrected`.


def known(**values: T | None) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else round(value * factor, 6)
