"""A device as a ResourceSlice shows it. Names follow Intel's driver, so its selectors work."""

import re
from decimal import Decimal
from typing import Any, NamedTuple

from fastdp.devscan import Card
from fastdp.dra.pool import Entry
from fastdp.model import Error, PathDevice
from fastdp.sources.facts import Facts
from fastdp.sources.gpus import Gpu

Json = dict[str, Any]
MILLICORES = 1000


class Style(NamedTuple):
    driver: str
    shareable: bool
    evict: bool


def describe(name: str, entry: Entry, facts: Facts, style: Style) -> Json:
    device, resource = entry.device, entry.member.resource
    attributes: Json = {
        "resource": resource.name,
        "health": "Unhealthy" if entry.faults else "Healthy",
        "numaNode": device.numa_node,
    }
    described: Json = {"name": name}
    if isinstance(device, Gpu):
        attributes |= _card_attributes(device.card, facts)
        described |= _capacity(facts.vram(device.card) or resource.memory, style.shareable)
    else:
        attributes |= {
            "name": device.name,
            "type": "path" if isinstance(device, PathDevice) else "dummy",
        }
    described["attributes"] = {k: _typed(v) for k, v in attributes.items() if v is not None}
    if checks := [fault.check for fault in entry.faults]:
        effect = "NoExecute" if style.evict and checks != ["cordon"] else "NoSchedule"
        described["taints"] = [
            {"key": f"{style.driver}/unhealthy", "value": checks[0], "effect": effect}
        ]
    return described


def _card_attributes(card: Card, facts: Facts) -> Json:
    model, family = facts.short_model(card), "Unknown"
    if found := re.fullmatch(r"Arc (.+)", model):
        model, family = found[1], "Arc"
    elif found := re.fullmatch(r"Data Center GPU ((Flex|Max) .+)", model):
        model, family = found[1], f"Data Center {found[2]}"
    is_pci = card.device_id is not None
    return {
        "model": model,
        "family": family,
        "driver": card.driver,
        "sriov": card.vfs is not None,
        "type": "npu" if card.is_npu else "vf" if card.is_vf else "gpu",
        "pciId": f"0x{card.device_id:04x}" if is_pci else None,
        "resource.kubernetes.io/pciBusID": card.address if is_pci else None,
        "resource.kubernetes.io/pcieRoot": next(iter(card.ancestry), None),
    }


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
    found = re.fullmatch(r"([0-9.]+(?:[eE][-+]?[0-9]{1,2})?)(?:(m)|([kKMGTPE])(i?))?", text)
    if not found:
        raise Error(f"{text!r} is no quantity")
    power = -1 if found[2] else " KMGTPE".index((found[3] or " ").upper())
    return int(Decimal(found[1]) * Decimal(1024 if found[4] else 1000) ** power)
