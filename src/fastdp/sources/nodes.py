"""Deals device nodes out to the resources whose groups match them, each node to one."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from time import monotonic

from fastdp.config import Groups, Host, Resource, Selector
from fastdp.devscan import Tree
from fastdp.inventory import Inventory, Snapshot
from fastdp.model import PathDevice
from fastdp.sources import paths
from fastdp.sources.selection import place

log = logging.getLogger(__name__)

_UDEV = 0.5  # how long after a node its links may come


def deal(
    resources: Sequence[Resource], host: Host, kept: Mapping[str, str]
) -> Iterator[tuple[PathDevice, Resource | str]]:
    """Each match, with its resource or the reason to skip it.

    The first to match a node gets it, unless `kept` gives it to another resource.
    """
    owners, gpus = dict(kept), _Gpus(resources, host)
    for resource in resources:
        if not isinstance(resource.source, Groups):
            continue
        found = [each for group in resource.source.groups for each in paths.find(group, host)]
        for device in {each.name: each for each in found}.values():
            claims = {k: v for node in sorted(device.claims) for k, v in gpus.behind(node).items()}
            for claim, selected_by in claims.items():
                owner = selected_by or owners.get(claim, resource.name)
                if owner != resource.name:
                    yield device, f"{os.path.basename(claim)} is {owner}, so not {resource.name}"
                    break
            else:
                owners.update(dict.fromkeys(claims, resource.name))
                yield replace(device, cards=frozenset(claims) - device.claims), resource


class _Gpus:
    """Resources that select cards come first, whatever their place in the config."""

    def __init__(self, resources: Sequence[Resource], host: Host) -> None:
        self._selecting = [each for each in resources if isinstance(each.source, Selector)]
        self._folders = {os.path.realpath(f"{host.dev}/{name}"): name for name in ("dri", "accel")}
        self._cards = cache(Tree(host.sys, host.dev).scan)

    def behind(self, node: str) -> dict[str, str | None]:
        """The node, or the address of each card that it is part of, and who selects that."""
        folder, name = os.path.split(node)
        if node in self._folders:
            cards = [card for card in self._cards() if card.folder == self._folders[node]]
        elif folder in self._folders:
            cards = [card for card in self._cards() if name in (each.name for each in card.nodes)]
            if self._selecting and (not cards or cards[0].missing_nodes):  # only half there yet
                return {node: self._selecting[0].name}
        else:
            cards = []
        # A PF that is skipped for its VFs is still spoken for: they may go at any time.
        places = {c.address: place(c._replace(vfs=c.vfs and 0), self._selecting) for c in cards}
        return {node: None} | {k: None if isinstance(v, str) else v.name for k, v in places.items()}


def _identity(node: str) -> tuple[str, int]:
    try:
        return node, os.stat(node).st_ino
    except OSError:
        return node, 0


class Nodes:
    """What a Follower needs to keep these resources' inventories true."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._resources: list[Resource] = []
        self._inventories: dict[Resource, Inventory] = {}
        self._by_node: dict[str, list[tuple[Inventory, str]]] = {}
        self._skipped: set[tuple[str, str]] = set()
        self._kept: dict[tuple[str, int], str] = {}  # a pod may hold these, so they stay put
        self._ripe: dict[str, float] | None = None  # when a later resource may have each device

    def offer(self, inventories: Mapping[Resource, Inventory]) -> None:
        """Sets the resources, while no Follower is running."""
        self._resources, self._ripe = list(inventories), None
        self._inventories = {r: i for r, i in inventories.items() if isinstance(r.source, Groups)}

    def directories(self) -> list[str]:
        sources = (r.source for r in self._inventories if isinstance(r.source, Groups))
        groups = (group for source in sources for group in source.groups)
        return sorted({each for group in groups for each in paths.directories(group, self._host)})

    def refresh(self) -> float | None:
        """Returns how soon to call it again, if that is before the next change."""
        self._kept = {
            key: owner for key, owner in self._kept.items() if key[1] and _identity(key[0]) == key
        }
        kept = {node: owner for (node, _), owner in self._kept.items()}
        dealt, now = list(deal(self._resources, self._host, kept)), monotonic()
        first, known = next(iter(self._inventories)), self._ripe
        self._ripe = ripe = {
            device.name: 0
            if known is None or owner is first
            else known.get(device.name, now + _UDEV)
            for device, owner in dealt
            if isinstance(owner, Resource)
        }
        self._by_node = {}
        for resource, inventory in self._inventories.items():
            devices = [d for d, owner in dealt if owner is resource and ripe[d.name] <= now]
            inventory.report(devices)
            self._kept |= {_identity(node): resource.name for d in devices for node in d.claims}
            for path in {path for device in devices for path in device.paths}:
                self._by_node.setdefault(os.path.basename(path), []).append((inventory, path))
        skipped = {(device.name, why) for device, why in dealt if isinstance(why, str)}
        for name, why in sorted(skipped - self._skipped):
            log.warning("skipping %s: %s", name, why)
        self._skipped = skipped
        return min((at - now for at in ripe.values() if at > now), default=None)

    def lose(self, name: str) -> None:
        """Withdraws a deleted node's devices without waiting for the globs."""
        for inventory, path in self._by_node.get(name, ()):
            if not os.access(path, os.F_OK):  # the event does not say which directory it is from
                devices = inventory.snapshot.devices
                left = [d for d in devices if isinstance(d, PathDevice) and path not in d.paths]
                inventory.publish(Snapshot(tuple(left), {}))
