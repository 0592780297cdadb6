"""A device as a ResourceSlice shows it."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from fastdp.inventory.kind import Item, is_shareable
from fastdp.inventory.unit import Version
from fastdp.model import Fault

Json = dict[str, Any]


# One selector that reads a key which some GPU lacks would fail the whole allocation.
_BLANKS: Json = {
    **dict.fromkeys(("model", "family", "series"), "Unknown"),
    **dict.fromkeys(("driver", "pciId", "partitionMode"), ""),
    **dict.fromkeys(("uuid", "parentUUID", "profile", "driverVersion"), ""),
    "sriov": False,
    "numaNode": -1,
    "computeMajor": 0,
    "computeMinor": 0,
}
_NO_VERSION = Version.of("")
_VENDORS_BLANKS: dict[str, Json] = {  # Claims for these drivers expect their vendors' own keys.
    "gpu.nvidia.com": {
        **dict.fromkeys(("productName", "brand", "architecture"), "Unknown"),
        **dict.fromkeys(
            ("cudaComputeCapability", "cudaDriverVersion", "driverVersion"), _NO_VERSION
        ),
        "addressingMode": "",
        # No GPU of NVIDIA's has these, and a MIG slice would pass DRA's limit of 32 keys.
        **dict.fromkeys(("series", "partitionMode", "sriov")),
    },
    "gpu.amd.com": {
        **dict.fromkeys(("deviceID", "productName", "partitionProfile"), ""),
        "driverVersion": _NO_VERSION,
    },
}


class Style(NamedTuple):
    driver: str
    shareable: bool
    evicted: Set[str] = frozenset()  # The devices whose pods must go.


def describe(name: str, item: Item, faults: Sequence[Fault], style: Style) -> Json:
    facts = item.facts()
    attributes: Json = {
        "resource": item.resource.name,
        "health": "Unhealthy" if faults else "Healthy",
        "numaNode": item.device.numa_node,
        "type": facts.type,
        **facts.attributes,
        **item.device.attributes,
    }
    attributes, described = _known(attributes), Json(name=name)
    if item.unit.hardware.dra_name:  # The DRA device is the whole unit, not one of its IDs.
        blanks = _VENDORS_BLANKS.get(style.driver, {})
        more = facts.vendors_capacities if blanks else {}
        described |= _capacity(facts.memory, more, style.shareable and is_shareable(item.unit))
        vendors = blanks | _known(facts.vendors_attributes) if blanks else {}
        attributes = _known(_BLANKS | attributes | vendors)
    described["attributes"] = {key: _typed(value) for key, value in attributes.items()}
    if checks := [fault.check for fault in faults]:
        effect = "NoExecute" if name in style.evicted else "NoSchedule"
        described["taints"] = [
            {"key": f"{style.driver}/unhealthy", "value": checks[0], "effect": effect}
        ]
    return described


def pool_of(item: Item, node: str) -> str:
    """The schedulers of 1.35 and 1.36 mix up the counters of two drivers' pools of one name."""
    return f"{node}/{cut.gpu}" if (cut := item.unit.hardware.cut) else node


def _known(attributes: Mapping[str, object]) -> Json:
    return {key: value for key, value in attributes.items() if value is not None}


def _capacity(memory: int | None, counts: Mapping[str, int], shareable: bool) -> Json:
    size = _mebibytes(memory) if memory else "0"
    capacity: Json = {"millicores": {"value": "1k"}, "memory": {"value": size}}
    capacity |= {key: {"value": decimal(count)} for key, count in counts.items()}
    if not shareable:
        return {"capacity": capacity}
    for key in counts:  # Otherwise the first share would use all of them up.
        capacity[key]["requestPolicy"] = {"default": "0", "validRange": {"min": "0"}}
    # A claim that names no amounts gets the whole GPU. One that names only its compute must leave
    # memory for others.
    capacity["millicores"]["requestPolicy"] = {
        "default": "1k",
        "validRange": {"min": "10", "step": "10"},
    }
    if memory:
        capacity["memory"]["requestPolicy"] = {
            "default": "0",
            "validRange": {"min": "0", "step": "1Mi"},
        }
    return {"capacity": capacity, "allowMultipleAllocations": True}


def _typed(value: object) -> Json:
    if isinstance(value, Version):
        return {"version": str(value)}
    if isinstance(value, str):
        return {"string": value.encode()[:64].decode(errors="ignore")}
    return {"bool" if isinstance(value, bool) else "int": value}


def decimal(count: int) -> str:
    """The server stores 2000 as 2k, and what it stores must compare equal."""
    return f"{count // 1000}k" if count and not count % 1000 else str(count)


def _mebibytes(size: int) -> str:
    """Spelled as the server would, so that what it stores compares equal."""
    count, units = size >> 20, ["Mi", "Gi", "Ti", "Pi"]
    while count and count % 1024 == 0 and units[1:]:
        count, units = count >> 10, units[1:]
    return f"{count}{units[0]}"
