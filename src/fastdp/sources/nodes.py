"""Deals device nodes out to the resources whose groups match them, each node to one."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence

from fastdp.config import Groups, Host, Resource, Selector
from fastdp.devscan import Tree
from fastdp.inventory import Inventory, Snapshot
from fastdp.sources import paths
from fastdp.sources.paths import PathDevice
from fastdp.sources.selection import place

log = logging.getLogger(__name__)


def deal(resources: Sequence[Resource], host: Host) -> Iterator[tuple[PathDevice, Resource | str]]:
    """Each match, with its resource or the reason to skip it. The first to match a node gets it."""
    owners: dict[str, str] = {}
    for resource in resources:
        if not isinstance(resource.source, Groups):
            continue
        found = [each for group in resource.source.groups for each in paths.find(group, host)]
        for device in {each.name: each for each in found}.values():
            for node in sorted(device.claims):
                owner = owners.get(node) or _gpu_owner(node, resources, host)
                if owner and owner != resource.name:
                    yield device, f"{os.path.basename(node)} is {owner}, so not {resource.name}"
                    break
            else:
                owners.update(dict.fromkeys(device.claims, resource.name))
                yield device, resource


def _gpu_owner(node: str, resources: Sequence[Resource], host: Host) -> str | None:
    """Resources that select cards come first, whatever their place in the config."""
    folders = [os.path.realpath(f"{host.dev}/{folder}") for folder in ("dri", "accel")]
    selecting = [each for each in resources if isinstance(each.source, Selector)]
    if not selecting or (node not in folders and os.path.dirname(node) not in folders):
        return None
    for card in Tree(host.sys, host.dev).scan():
        if os.path.basename(node) in (each.name for each in card.nodes):
            placed = place(card, selecting)
            if not card.missing_nodes:
                return None if isinstance(placed, str) else placed.name
    return selecting[0].name  # the whole folder, or a card that is only half there yet


class Nodes:
    """What a Follower needs to keep these resources' inventories true."""

    def __init__(self, inventories: Mapping[Resource, Inventory], host: Host) -> None:
        self._resources, self._host = list(inventories), host
        self._inventories = {r: i for r, i in inventories.items() if isinstance(r.source, Groups)}
        self._by_node: dict[str, list[tuple[Inventory, str]]] = {}
        self._skipped: set[tuple[str, str]] = set()

    def directories(self) -> list[str]:
        sources = (r.source for r in self._inventories if isinstance(r.source, Groups))
        groups = (group for source in sources for group in source.groups)
        return sorted({each for group in groups for each in paths.directories(group, self._host)})

    def refresh(self) -> None:
        dealt = list(deal(self._resources, self._host))
        self._by_node = {}
        for resource, inventory in self._inventories.items():
            devices = [device for device, owner in dealt if owner is resource]
            inventory.report(devices)
            for path in {path for device in devices for path in device.paths}:
                self._by_node.setdefault(os.path.basename(path), []).append((inventory, path))
        skipped = {(device.name, why) for device, why in dealt if isinstance(why, str)}
        for name, why in sorted(skipped - self._skipped):
            log.warning("skipping %s: %s", name, why)
        self._skipped = skipped

    def lose(self, name: str) -> None:
        """Withdraws a deleted node's devices without waiting for the globs."""
        for inventory, path in self._by_node.get(name, ()):
            if not os.access(path, os.F_OK):  # the event does not say which directory it is from
                devices = inventory.snapshot.devices
                left = [d for d in devices if isinstance(d, PathDevice) and path not in d.paths]
                inventory.publish(Snapshot(tuple(left), {}))
