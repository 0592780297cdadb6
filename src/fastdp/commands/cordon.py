"""`fastdp cordon` and `fastdp uncordon`."""

import os
import re

from fastdp.config import Config, values
from fastdp.devscan import Tree
from fastdp.files import peek
from fastdp.health.cordons import MAX_REASON_BYTES, Cordons
from fastdp.model import Error
from fastdp.text import one_line

_GPU_CLASSES = (b"0x03", b"0x0b40", b"0x12")  # display controller, co-processor, accelerator


def cordon(config: Config, device: str, reason: str) -> None:
    cordons, reason = Cordons(config.state_dir), one_line(" ".join(reason.split()))
    if len(reason.encode()) >= MAX_REASON_BYTES:
        raise Error(f"--reason: longer than the limit of {MAX_REASON_BYTES - 1} bytes")
    address = _address(device, config, cordons)
    try:
        cordons.add(address, reason)
    except OSError as error:
        raise Error(f"--state-dir {config.state_dir}: {error.strerror}") from None
    print(f"cordoned {address}")


def uncordon(config: Config, device: str) -> None:
    cordons = Cordons(config.state_dir)
    address = _address(device, config, cordons)
    print(f"uncordoned {address}" if cordons.remove(address) else f"{address} was not cordoned")


def _address(device: str, config: Config, cordons: Cordons) -> str:
    """From an address, a node's name or path, or an ID like card0-3."""
    host = config.host
    cards = Tree(host.sys, host.dev).scan()
    node = re.sub(r"-\d+$", "", os.path.basename(device.strip())).lower()
    for card in cards:
        if node in (each.name.lower() for each in card.nodes):
            return card.address
    try:
        address = values.address(device.strip())
    except Error:
        address = None
    # A GPU whose driver is unbound has no card, and one that was pulled has only its cordon.
    if address and (
        any(card.address == address for card in cards)
        or peek(f"{host.sys}/bus/pci/devices/{address}/class", 16).startswith(_GPU_CLASSES)
        or address in cordons.read()
    ):
        return address
    known = ", ".join(f"{card.name} ({card.address})" for card in cards[:16]) or "none"
    absent = sorted(cordons.read().keys() - {card.address for card in cards})
    also = f", and cordons on {', '.join(absent[:16])}" if absent else ""
    raise Error(f"no GPU {device!r}; this node has {known}{also}")
