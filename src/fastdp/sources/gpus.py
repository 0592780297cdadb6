"""Deals the node's cards out to the resources that select them."""

import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from fastdp.config import INTEL, Host, Monitor, Resource, Selector
from fastdp.devscan import Card, CardNode
from fastdp.inventory import Inventory, Snapshot
from fastdp.model import Device, Faults, Mount, Node, share_ids
from fastdp.sources.roster import is_lost
from fastdp.sources.selection import place

log = logging.getLogger(__name__)

RENDER_NODES = "FASTDP_RENDER_NODES"


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    card: Card

    @property
    def _place(self) -> tuple[object, ...]:
        return self.numa_node, *self.card.ancestry

    def __str__(self) -> str:
        return f"{self.name} ({self.card.address})"


def by_path_links(card: Card) -> list[tuple[str, CardNode]]:
    """The names that udev gives the links to a card's nodes."""
    bus = "platform" if card.vendor is None else "pci"
    roles = () if card.is_npu else ("card", "render")
    return [(f"{bus}-{card.address}-{r}", node) for node, r in zip(card.nodes, roles, strict=False)]


def to_gpu(card: Card, resource: Resource, host: Host, bypath: str) -> Gpu:
    folder = host.said(f"/dev/{card.folder}")
    paths = [f"{folder}/{node.name}" for node in card.nodes]
    links = [f"{folder}/by-path/{name}" for name, node in by_path_links(card) if node.linked]
    mounts = {"single": links, "all": [f"{folder}/by-path"] if links else []}.get(bypath, [])
    # When two resources set one variable the kubelet keeps either, so each also has its own.
    own = f"{RENDER_NODES}_{re.sub(r'[^A-Z0-9]', '_', resource.name.upper())}"
    return Gpu(
        card.name,
        ids=share_ids(card.name, resource.shares),
        nodes=[Node(path) for path in paths],
        mounts=[Mount(path) for path in mounts],
        env={RENDER_NODES: paths[1], own: paths[1]} if paths[1:] else {},
        numa_node=card.numa_node,
        card=card,
    )


class Gpus:
    def __init__(self, host: Host, bypath: str) -> None:
        self._host, self._bypath = host, bypath
        self._lock = threading.Lock()
        self._inventories: Mapping[Resource, Inventory] = {}
        self.cards: tuple[Card, ...] = ()
        self._faults: Faults = {}
        self._placed: dict[Card, tuple[Inventory, Gpu] | str] = {}
        # For each inventory: its devices, and their names by address.
        self._dealt: list[tuple[Inventory, tuple[Gpu, ...], dict[str, str]]] = []
        self._monitors: list[tuple[Inventory, Monitor]] = []
        self._skipped: dict[str, str] = {}

    def offer(self, inventories: Mapping[Resource, Inventory]) -> None:
        """Sets the resources, in the order in which they get to pick."""
        with self._lock:
            self._placed = {}
            self._inventories = {
                r: i for r, i in inventories.items() if isinstance(r.source, Selector)
            }
            self._monitors = [
                (i, r.source) for r, i in inventories.items() if isinstance(r.source, Monitor)
            ]
            self._deal()
            self._publish()
        self._log_skipped()

    def update(self, cards: tuple[Card, ...], faults: Faults) -> None:
        with self._lock:
            changed = cards is not self.cards
            self.cards, self._faults = cards, faults
            if changed:
                self._deal()
            self._publish()
        if changed and self._inventories:
            self._log_skipped()

    def monitored(self, monitor: Monitor) -> list[Gpu]:
        """The GPUs that are there to be monitored, healthy or not."""
        with self._lock:
            return self._present(self._listed(monitor))

    def _deal(self) -> None:
        self._placed = {card: self._placed.get(card) or self._place(card) for card in self.cards}
        offered = [each for each in self._placed.values() if not isinstance(each, str)]
        self._dealt = []
        for inventory in self._inventories.values():
            gpus = tuple(gpu for owner, gpu in offered if owner is inventory)
            self._dealt.append((inventory, gpus, {gpu.card.address: gpu.name for gpu in gpus}))

    def _place(self, card: Card) -> tuple[Inventory, Gpu] | str:
        resource = place(card, self._inventories)
        if isinstance(resource, str):
            return resource
        return self._inventories[resource], to_gpu(card, resource, self._host, self._bypath)

    def _publish(self) -> None:
        for inventory, gpus, names in self._dealt:
            faults = {names[key]: value for key, value in self._faults.items() if key in names}
            inventory.publish(Snapshot(gpus, faults))
        for inventory, monitor in self._monitors:
            listed = self._listed(monitor)
            fault = None if self._present(listed) else "no GPU is left"
            inventory.report([Device("all", fault=fault)] if listed else [])

    def _present(self, gpus: list[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if not is_lost(self._faults.get(gpu.card.address, ()))]

    def _listed(self, monitor: Monitor) -> list[Gpu]:
        return [
            gpu
            for _, gpus, _ in self._dealt
            for gpu in gpus
            if gpu.card.vendor == INTEL
            and monitor.driver in (None, gpu.card.driver)
            and not gpu.card.is_npu
        ]

    def _log_skipped(self) -> None:
        logged = self._skipped
        self._skipped = {
            f"{card.name} ({card.address})": why
            for card, why in self._placed.items()
            if isinstance(why, str)
        }
        for card, why in self._skipped.items():
            if logged.get(card) != why:
                log.info("skipping %s: %s", card, why)
