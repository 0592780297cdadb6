"""Whether a container may start with the reply that the kubelet kept for it. Pure functions.

The kubelet replays a container's first reply for as long as its pod lives. The numbers in that
reply may have passed to other GPUs since, at a reboot, a driver reload or a swap of cards.
"""

import os
from collections.abc import Sequence

from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation, Holder, parts_of
from fastdp.inventory.unit import Unit
from fastdp.model import is_lost
from fastdp.parsing.names import cdi_class


def is_checked(plugin: str, placement: Placement) -> bool:
    """No container starts while we are away, so this is only for what is or may be a GPU.

    The kubelet asks at registration, so a later change counts only from the next one.
    """
    for resource in placement.plugins.get(plugin, ()):
        kind, items = placement.resources[resource], placement.of_plugin(plugin)
        is_on_gpus = kind.sits_on and (not items or any(item.unit.on for item in items))
        return bool(kind.is_hardware or kind.monitors or is_on_gpus or resource.pre_start)
    return True  # It is served only for its holders.


def objection(held: Sequence[Allocation], snapshot: Snapshot) -> str | None:
    """Takes all that one container holds of a resource, and says why it must not start."""
    scanned = {kind.name for kind, _ in snapshot.placement.found if kind.is_hardware}
    units = {each.terms.key: _present(each.terms.key, snapshot) for each in held}
    own_nodes = {node for unit in units.values() if unit for node in unit.nodes}
    for each in held:
        terms, unit = each.terms, units[each.terms.key]
        if terms.kind not in scanned:
            reason = _path_leads_elsewhere(each, snapshot) or _monitors_a_stranger(each, snapshot)
        elif not unit:
            reason = f"{terms.device} is gone"
        else:
            reason = _renumbered(each, unit, own_nodes, snapshot) or _taken(each, snapshot)
        if reason := reason or _moved(each, snapshot):
            return reason
    return None


def uses_spec(holder: Holder) -> bool:
    """Whether its reply names our CDI spec, although --cdi may be off by now."""
    return f"fastdp/{cdi_class(holder.plugin)}" in holder.mentions


def _present(key: str, snapshot: Snapshot) -> Unit | None:
    entry = snapshot.placement.by_key.get(key)
    return entry.unit if entry and not is_lost(snapshot.faults.get(key, ())) else None


def _renumbered(
    allocation: Allocation, unit: Unit, own_nodes: set[str], snapshot: Snapshot
) -> str | None:
    terms, entry = allocation.terms, snapshot.placement.by_key[unit.key]
    if terms.handle not in ("", unit.hardware.handle):
        return f"its reply says {terms.handle} for {unit.name}, which is {unit.hardware.handle} now"
    if uses_spec(allocation.holder):  # The spec follows the nodes, and the reply has only a name.
        if unit.name not in allocation.holder.mentions:
            return f"its GPU is {unit.name} now"
    else:
        extra = entry.resource.extra.nodes if isinstance(entry, Item) else ()
        added = {entry.kind.config.host.node_path(node.host_path) for node in extra}
        if strays := terms.nodes - own_nodes - added:
            return f"{os.path.basename(min(strays))} is no longer a node of its GPU"
    if terms.parts != parts_of(unit):
        return f"{unit} has been divided anew"
    return None


def _path_leads_elsewhere(allocation: Allocation, snapshot: Snapshot) -> str | None:
    parts = allocation.terms.parts
    for part in parts:
        gpu = snapshot.placement.by_node.get(part.name)
        if gpu and parts.isdisjoint(gpu.occupies):
            return f"{part} is a node of {gpu} now"
    return None


def _monitors_a_stranger(allocation: Allocation, snapshot: Snapshot) -> str | None:
    entry, gpus = snapshot.placement.by_key.get(allocation.terms.key), snapshot.placement.by_node
    for node in sorted(allocation.holder.mentions & gpus.keys()):
        if entry and entry.kind.monitors not in (None, gpus[node].hardware.vendor):
            return f"{os.path.basename(node)} is a node of another vendor's GPU now"
    return None


def _taken(allocation: Allocation, snapshot: Snapshot) -> str | None:
    """A claim follows its GPU to any numbers, and so may come to those of an earlier reply."""
    others = snapshot.allocations.get(allocation.terms.key, ())
    if any(each.terms.is_dra and each.part for each in others):
        return f"{allocation.terms.device} is another pod's GPU now"
    return None


def _moved(allocation: Allocation, snapshot: Snapshot) -> str | None:
    """A cordon spares the pods that had the GPU, and not those that would come to it now.

    There may be no record of which GPU a pod was given, as when 0.2.0 served it or the disk hung.
    Unless its reply names the GPU by address or UUID, its container then starts only once that GPU
    has been seen uncordoned in the pod's own resource.
    """
    terms, origin = allocation.terms, allocation.origin
    if not origin or origin.parts == terms.parts:
        return None
    for cordon in (each for each in snapshot.faults.get(terms.key, ()) if each.check == "cordon"):
        return f"{terms.device} may be another GPU now, and is {cordon.reason}"
    if not origin.parts:
        return f"{terms.device} may be another GPU now, and is not one of {terms.plugin}"
    return None
