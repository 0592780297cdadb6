"""A claim's opaque config. What fastdp cannot honour fails the claim, and is named."""

from collections.abc import Iterable, Iterator

from fastdp.cluster.api import Json
from fastdp.model import Error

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


def check(allocated: Json, driver: str) -> None:
    """Takes an allocation's `devices`. Only a request's last config counts. Raises Error."""
    configs = [
        c for c in allocated.get("config") or () if c.get("opaque", {}).get("driver") == driver
    ]
    for request in (r["request"] for r in allocated.get("results", ()) if r["driver"] == driver):
        names = {request, request.partition("/")[0]}
        its = [c for c in configs if not c.get("requests") or names.intersection(c["requests"])]
        if its:
            _check(its[-1]["opaque"].get("parameters"), request)


def _check(parameters: object, request: str) -> None:
    settings = dict(_flatten(parameters))
    version, kind = settings.pop("apiVersion", None), str(settings.pop("kind", "config"))[:80]
    if version != _NVIDIA or kind not in _HONOURED:
        raise Error(f"request {request}: fastdp does not know the opaque {kind} of {version!s:.80}")
    for key, value in settings.items():
        if value not in _HONOURED[kind].get(key, ()):
            raise Error(f"request {request}: fastdp cannot apply {kind}'s {key:.80}: {value!s:.80}")


def _flatten(value: object, path: Iterable[str] = ()) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in sorted(value.items(), key=lambda pair: pair[0] != "strategy"):
            yield from _flatten(inner, [*path, key])
    elif value is not None:
        yield ".".join(path), value
