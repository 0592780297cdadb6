"""A claim's opaque config. What fastdp cannot honour fails the claim, and is named."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from fastdp.allocations.claims import Mps
from fastdp.cluster.api import Json
from fastdp.model import Error
from fastdp.parsing.quantity import quantity

_NVIDIA = "resource.nvidia.com/v1beta1"
# These values ask for what a claim gets anyway.
_HONOURED: dict[str, dict[str, list[object]]] = {
    "GpuConfig": {
        "sharing.strategy": ["TimeSlicing"],
        "sharing.timeSlicingConfig.interval": ["Default"],
    },
    "MigDeviceConfig": {"sharing.strategy": ["TimeSlicing"]},
    "VfioDeviceConfig": {
        # The second falls back to the group's node wherever `iommuFDEnabled` is false.
        "iommu.backendPolicy": ["LegacyOnly", "PreferIommuFD"],
        "iommu.enableAPIDevice": [True, False],
    },
}
_PERCENT = "sharing.mpsConfig.defaultActiveThreadPercentage"
_MEMORY = "sharing.mpsConfig.defaultPinnedDeviceMemoryLimit"
_PER_DEVICE = "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit"
_MULTI_USER = "sharing.mpsConfig.multiUser"


def read(allocated: Json, driver: str) -> dict[int, Mps]:
    """Takes an allocation's `devices`. Returns what it asks of MPS, by the result's position.

    Only a request's last config counts. Raises Error.
    """
    configs = [
        c for c in allocated.get("config") or () if c.get("opaque", {}).get("driver") == driver
    ]
    rest = {at: r for at, r in enumerate(allocated.get("results", ())) if r["driver"] == driver}
    found: dict[int, Mps] = {}
    for config in reversed(configs):
        its = {at: rest.pop(at) for at in list(rest) if _applies(config, rest[at]["request"])}
        if results := list(its.values()):
            try:
                asked = _read(config["opaque"].get("parameters"), [r["device"] for r in results])
            except Error as error:
                raise Error(f"request {results[0]['request']}: {error}") from None
            found.update(zip(its, asked, strict=False))
    return found


def _applies(config: Json, request: str) -> bool:
    named = config.get("requests")
    return not named or not {request, request.partition("/")[0]}.isdisjoint(named)


def _read(parameters: object, devices: Sequence[str]) -> list[Mps]:
    settings = dict(_flatten(parameters))
    version, kind = settings.pop("apiVersion", None), str(settings.pop("kind", "config"))[:80]
    if version != _NVIDIA or kind not in _HONOURED:
        raise Error(f"fastdp does not know the opaque {kind} of {version!s:.80}")
    is_mps = kind == "GpuConfig" and settings.get("sharing.strategy") == "MPS"
    asked = _take_mps(settings, devices) if is_mps else []
    for key, value in settings.items():
        if is_mps or value not in _HONOURED[kind].get(key, ()):
            raise Error(f"fastdp cannot apply {kind}'s {key:.120}: {value!s:.80}")
    return asked


def _take_mps(settings: Json, devices: Sequence[str]) -> list[Mps]:
    """Leaves in `settings` what it does not know."""

    def size(key: str) -> int | None:
        if (value := settings.pop(key, None)) is None:
            return None
        with contextlib.suppress(Error):
            if 1 << 20 <= (count := quantity(str(value))) <= 1 << 50:
                return count
        raise Error(f"GpuConfig's {key}: {value!r:.80} is not a quantity from 1Mi to 1Pi")

    del settings["sharing.strategy"]
    percent, multi_user = settings.pop(_PERCENT, None), settings.pop(_MULTI_USER, False)
    if percent is not None and (type(percent) is not int or not 0 < percent <= 100):
        raise Error(f"GpuConfig's {_PERCENT}: {percent!r:.80} is not from 1 to 100")
    if not isinstance(multi_user, bool):
        raise Error(f"GpuConfig's {_MULTI_USER}: {multi_user!r:.80} is not true or false")
    usual, asked = size(_MEMORY), []
    for index, device in enumerate(devices):  # A GPU's DRA name is its UUID in lower case.
        own = size(f"{_PER_DEVICE}.{index}"), size(f"{_PER_DEVICE}.GPU{device[3:]}")
        asked.append(Mps(percent, own[1] or own[0] or usual, multi_user))
    return asked


def _flatten(value: object, path: Iterable[str] = ()) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in sorted(value.items(), key=lambda pair: pair[0] != "strategy"):
            yield from _flatten(inner, [*path, key])
    elif value is not None:
        yield ".".join(path), value
