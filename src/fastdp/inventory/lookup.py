"""Finds the devices that an operator means by a name."""

import os
import re
from collections.abc import Iterator, Sequence

from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Skipped, reached_by
from fastdp.inventory.unit import Unit

Matches = dict[str, list[str]]
"""The name to cordon each match under, and every name under which a cordon reaches the match."""


def look_up(entries: Sequence[Item | Skipped], text: str) -> Matches:
    """`text` is a device's name, address, ID or DRA name, or the name or path of its node."""
    return {name: sorted(reached_by(unit)) for name, unit in matching(entries, text)}


def matching(entries: Sequence[Item | Skipped], text: str) -> Iterator[tuple[str, Unit]]:
    """Each unit that `text` means, with the name to cordon it under."""
    gpu_node = re.sub(r"-\d+$", "", os.path.basename(text)).lower()  # An ID like card0-3 will do.
    # A device that sits on a card, such as a path to its node, knows only the card's address.
    parents = {name for entry in entries for name in entry.unit.on}
    for entry in entries:
        unit = entry.unit
        # `fastdp list` shows a set of paths by its first one.
        names = {unit.key, unit.name, unit.name.partition("+")[0], unit.address}
        names |= {unit.hardware.dra_name, unit.hardware.cordon_name}
        if isinstance(entry, Item):
            names.update(entry.device.ids, entry.dra_names())
        nodes = {name: path for path in unit.paths() for name in (path, os.path.basename(path))}
        nodes.pop(unit.name, None)  # A device's own name wins over that of its node.
        if unit.address and (text in names or gpu_node in map(str.lower, [unit.name, *nodes])):
            lasting_name = None if unit.address in parents else unit.hardware.cordon_name
            yield lasting_name or unit.address, unit
        elif text in nodes or text in names:
            yield nodes.get(text, unit.name), unit
