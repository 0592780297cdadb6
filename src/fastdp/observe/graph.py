"""The NUMA and PCIe tree, drawn from /devices."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastdp.runtime.text import one_line

_Tree = dict[str, "_Tree"]


def draw(devices: Sequence[dict[str, Any]]) -> str:
    tree: _Tree = {}
    for device in sorted(devices, key=lambda each: (each["numa_node"] or 0, each["address"] or "")):
        if device["address"]:
            numa = "unknown" if device["numa_node"] is None else device["numa_node"]
            branch = tree
            for label in (f"NUMA {numa}", *device["pci_path"], _leaf(device)):
                branch = branch.setdefault(one_line(label), {})
    lines = [line for root, below in tree.items() for line in (root, *_lines(below, ""))]
    return "".join(f"{line}\n" for line in lines or ["no GPUs"])


def _leaf(device: dict[str, Any]) -> str:
    shares, in_use = device["shares"], device["shares_in_use"]
    free = "?" if in_use is None else f"{shares - in_use:g}"
    why = "unhealthy" if not device["healthy"] else device.get("withheld") and "withheld"
    state = f"0 of {shares} free, {why}" if why else f"{free} of {shares} free"
    return f"{device['address']} {device['name']} ({device['resource']}): {state}"


def _lines(tree: _Tree, indent: str) -> Iterator[str]:
    for number, (label, below) in enumerate(tree.items(), 1):
        fork, stem = ("└─ ", "   ") if number == len(tree) else ("├─ ", "│  ")
        yield indent + fork + label
        yield from _lines(below, indent + stem)
