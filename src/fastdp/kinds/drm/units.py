"""A card as a Unit, and as the Device that a container gets.

Its IDs are `card<N>-<i>`, although N can change. The kubelet replays stored replies after a reboot,
paths and all, so an ID must always stand for the same /dev/dri/card<N>.
"""

import re

from fastdp.host import Host, gpunodes
from fastdp.host.devscan import Card, CardNode
from fastdp.inventory.unit import Hardware, Part, Unit
from fastdp.kinds.drm.selection import unusual
from fastdp.model import Device, Mount, Node, share_ids
from fastdp.parsing.names import dns_label, unique_label
from fastdp.settings import Config, Resource

RENDER_NODES = "FASTDP_RENDER_NODES"


def to_unit(card: Card, host: Host, defect: str | None = None) -> Unit:
    """Its key and DRA name come from its address, which stays when the cards are renumbered."""
    address, is_pci = card.address, card.device_id is not None
    hardware = Hardware(
        address=address,
        vendor=card.vendor,
        driver=card.driver,
        is_gpu=not card.is_npu,
        dra_name=(
            f"{dns_label(address)}-0x{card.device_id:04x}"
            if is_pci
            else unique_label(address, address)
        ),
        pci_path=card.ancestry,
        # Binding the driver again creates the nodes again.
        binding=next((node.birth for node in card.nodes if node.present), ()),
        defect=defect,
        group=card.nodes[-1].group,
        unwanted=unusual(card) or f"no resource selects it (driver {card.driver})",
    )
    return Unit(
        key=address,
        name=card.name,
        detail=card,
        nodes=tuple(f"/dev/{card.folder}/{node.name}" for node in card.nodes),
        on=gpunodes.parents(card, host),
        occupies=(Part(address),),
        hardware=hardware,
    )


def to_device(card: Card, resource: Resource, config: Config) -> Device:
    folder = config.host.reported_path(f"/dev/{card.folder}")
    paths = [f"{folder}/{node.name}" for node in card.nodes]
    links = [f"{folder}/by-path/{name}" for name, node in by_path_links(card) if node.linked]
    mounts = {"single": links, "all": [f"{folder}/by-path"] if links else []}.get(config.bypath, [])
    # When two resources set one variable the kubelet keeps only one, so each also has its own.
    own = f"{RENDER_NODES}_{re.sub(r'[^A-Z0-9]', '_', resource.name.upper())}"
    return Device(
        card.name,
        ids=share_ids(card.name, resource.shares),
        nodes=[Node(path) for path in paths],
        mounts=[Mount(path) for path in mounts],
        env={RENDER_NODES: paths[1], own: paths[1]} if paths[1:] else {},
        numa_node=card.gpu.numa_node,
    )


def by_path_links(card: Card) -> list[tuple[str, CardNode]]:
    """The names that udev gives the links to a card's nodes."""
    bus = "platform" if card.vendor is None else "pci"
    roles = () if card.is_npu else ("card", "render")
    return [(f"{bus}-{card.address}-{r}", node) for node, r in zip(card.nodes, roles, strict=False)]
