"""A device as a ResourceSlice shows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightkube.utils.quantity import parse_quantity

from fastdp.inventory.kind import Item
from fastdp.model import Error, Fault

Json = dict[str, Any]


class Style(NamedTuple):
    driver: str
    shareable: bool
    evict: bool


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
    described: Json = {"name": name}
    if item.unit.hardware.dra_name:  # The DRA device is the whole unit, not one of its IDs.
        described |= _capacity(facts.memory, style.shareable)
    described["attributes"] = {k: _typed(v) for k, v in attributes.items() if v is not None}
    if checks := [fault.check for fault in faults]:
        # Neither a cordon nor a missing extra node harms a pod that is running already.
        evicts = style.evict and not {"cordon", "extra"}.issuperset(checks)
        effect = "NoExecute" if evicts else "NoSchedule"
        described["taints"] = [
            {"key": f"{style.driver}/unhealthy", "value": checks[0], "effect": effect}
        ]
    return described


def _capacity(memory: int | None, shareable: bool) -> Json:
    capacity: Json = {"millicores": {"value": "1k"}}
    if memory:
        capacity["memory"] = {"value": _mebibytes(memory)}
    if not shareable:
        return {"capacity": capacity}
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
    if isinstance(value, str):
        return {"string": value.encode()[:64].decode(errors="ignore")}
    return {"bool" if isinstance(value, bool) else "int": value}


def _mebibytes(size: int) -> str:
    """Spelled as the server would, so that what it stores compares equal."""
    count, units = size >> 20, ["Mi", "Gi", "Ti", "Pi"]
    while count and count % 1024 == 0 and units[1:]:
        count, units = count >> 10, units[1:]
    return f"{count}{units[0]}"


def quantity(text: str) -> int:
    try:
        return int(parse_quantity(text) or 0)
    except ValueError:
        raise Error(f"{text!r} is not a quantity") from None
