"""A driver's devices under their DRA names, from all of its resources."""

import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastdp.config import Resource
from fastdp.inventory import Inventory
from fastdp.model import Device, Fault, Granter
from fastdp.sources.gpus import Gpu
from fastdp.tally import Tally


class Member(NamedTuple):
    resource: Resource
    inventory: Inventory
    grant: Granter
    tally: Tally


class Entry(NamedTuple):
    member: Member
    device: Device
    faults: tuple[Fault, ...]


class Pool:
    def __init__(self) -> None:
        self.members: Mapping[str, Member] = {}  # replaced, never changed
        self._named: dict[str, tuple[tuple[Device, ...], list[tuple[str, Device]]]] = {}

    def entries(self) -> dict[str, Entry]:
        """As of now."""
        entries = {}
        for resource, member in self.members.items():
            devices, faults = member.inventory.snapshot
            known = self._named.get(resource)
            if not known or known[0] is not devices:
                named = [(name, each) for each in devices for name in _names(resource, each)]
                known = self._named[resource] = devices, named
            for name, device in known[1]:
                entries[name] = Entry(member, device, faults.get(device.name, ()))
        return entries


def _names(resource: str, device: Device) -> Iterator[str]:
    """A GPU's comes from its address, so a claim keeps its GPU when the cards are renumbered."""
    if isinstance(device, Gpu) and device.card.device_id is not None:
        yield f"{_label(device.card.address)}-0x{device.card.device_id:04x}"
        return
    stem = device.card.address if isinstance(device, Gpu) else device.name.partition("+")[0]
    for each in [stem] if isinstance(device, Gpu) else device.ids:
        key = each if isinstance(device, Gpu) else f"{resource} {each}"
        yield f"{_label(stem.rpartition('/')[2])}-{zlib.crc32(key.encode()):08x}"


def _label(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:50].strip("-") or "device"
