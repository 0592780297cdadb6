"""A set of matched paths as a Unit, with generic-device-plugin's IDs."""

import hashlib
import os
import re
from collections.abc import Mapping
from weakref import WeakValueDictionary

from fastdp.host import Host
from fastdp.host.gpunodes import GpuNodes
from fastdp.inventory import limits
from fastdp.inventory.unit import Part, Unit
from fastdp.kinds.paths.groups import PathSpec
from fastdp.kinds.paths.match import Members
from fastdp.model import Device, Mount, Node

MAX_IDS = limits.MAX_LIST_BYTES // limits.listed_size(Device("0" * 40))
_CONTROL_NODE = re.compile(r"control.*|.*ctl|kfd|vfio|nvidia-(uvm.*|modeset)")
# The Devices in use. Each scan would otherwise make a copy of every ID, which can take 7 MiB.
_made = WeakValueDictionary[object, Device]()


def to_unit(
    members: Members,
    count: int,
    resource: str,
    host: Host,
    gpus: GpuNodes,
    named_by: Mapping[str, set[str]],
) -> Unit | None:
    """None while one of its nodes belongs to a GPU that has only half appeared.

    `named_by` has the resources that name each path outright. They mean to share it.
    """
    nodes = {path: host.resolve(path) for spec, path in members if not spec.is_mount}
    if any(map(gpus.awaits_its_card, nodes.values())):
        return None
    # Control nodes and paths with a limit are there to be shared, unless the set has nothing else.
    own = [
        path
        for spec, path in members
        if not spec.is_mount
        and spec.limit == 1
        and not _CONTROL_NODE.fullmatch(os.path.basename(path))
    ] or list(nodes)
    parts = {
        path: [*(Part(card.address) for card in gpus.cards(nodes[path])), Part.of_node(path, host)]
        for path in own
    }
    recipe = tuple(members), count, host
    device = _made[recipe] = _made.get(recipe) or _device(members, count, host)
    return Unit(
        key=f"{resource} {device.name}",
        name=device.name,
        detail=device,
        resource=resource,
        nodes=tuple(nodes),
        on=tuple(dict.fromkeys(each for path in nodes.values() for each in gpus.addresses(path))),
        occupies=tuple(part for each in parts.values() for part in each),
        shared=tuple(
            (part, other)
            for path, each in parts.items()
            if resource in named_by.get(path, ())
            for other in sorted(named_by[path] - {resource})
            for part in each
        ),
    )


def _device(members: Members, count: int, host: Host) -> Device:
    def inside(spec: PathSpec, path: str) -> str:
        return spec.mount_path + os.path.basename(path) * spec.mount_path.endswith("/")

    paths = [path for _, path in members]
    return Device(
        "+".join(paths),
        ids=[
            hashlib.sha1(f"{replica}{''.join(paths)}".encode(), usedforsecurity=False).hexdigest()
            for replica in range(count)
        ],
        nodes=[
            Node(host.reported_path(path), inside(spec, path), permissions=spec.permissions)
            for spec, path in members
            if not spec.is_mount
        ],
        mounts=[
            Mount(host.reported_path(path), inside(spec, path), read_only=spec.read_only)
            for spec, path in members
            if spec.is_mount
        ],
    )
