"""The rule of one owner. Pure functions.

Hardware that a pod holds, or may hold, under another name, ID, share size or API is withheld from
the present offer. The pod's own IDs stay listed, or a restarting kubelet could kill it.

In an update that changes a device's terms, the old instance goes on offering it. The new one
withholds it, yet reports that it is ready. Once the old one has exited, the new one waits 2 s for
the kubelet's records to show the last pods that it served, and then offers what is free.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from fastdp.allocations import replay
from fastdp.allocations.reading import Reading
from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement, Skipped
from fastdp.inventory.snapshot import Listed, Reservation, Snapshot, Wait
from fastdp.inventory.terms import Allocation, Terms, is_driver
from fastdp.inventory.unit import Part
from fastdp.model import is_lost

_SHOWN = 8  # Holders in one reason.


def conflicts(terms: Terms, placement: Placement) -> list[Item]:
    """The items that a pod with these terms can reach, besides one that has the same terms."""
    same = placement.by_naming.get(terms.naming)
    parts = set(map(Part, terms.nodes - same.terms.nodes if same else terms.nodes))
    if not same:
        parts |= terms.parts
    for part in [each for each in parts if each.name in placement.by_node and not each.piece]:
        parts.update(placement.by_node[part.name].occupies)
    found = {}
    for part in parts:
        # Nobody can say where a piece lay once it has gone, so it then stands for the whole.
        piece = part.piece if part in placement.parts else ""
        for item, its_piece in placement.by_part.get(part.name, ()):
            is_apart = piece and its_piece and piece != its_piece
            was_shared = (part.name, item.resource.name) in terms.shared
            is_shared = was_shared or (part.name, terms.resource) in item.terms.shared
            if not (is_apart or is_shared or item is same):
                found[item.unit.key] = item
    return list(found.values())


def withhold(
    placement: Placement,
    allocations: Iterable[Allocation],
    reservations: Mapping[Terms, Reservation],
    reading: Reading,
) -> dict[str, Wait]:
    """By unit key."""
    held, reserved = defaultdict(list), defaultdict[str, dict[Terms, Reservation]](dict)
    blocked: dict[object, set[str]] = {}  # The many claims that share a device block the same.
    for each in allocations:
        if (how := (each.terms, each.ids, bool(each.part))) not in blocked:
            blocked[how] = _blocked_by(each, placement)
        for key in blocked[how]:
            held[key].append(each)
    for terms, reservation in reservations.items():
        for item in conflicts(terms, placement):
            # One driver's instances share their claims, so they see each other's at once.
            if not (terms.is_dra and terms.plugin == item.terms.plugin):
                reserved[item.unit.key][terms] = reservation
    return {key: _wait(held[key], reserved[key], reading) for key in {*held, *reserved}}


def _blocked_by(allocation: Allocation, placement: Placement) -> set[str]:
    terms = allocation.terms
    if has_lost_its_gpu(allocation, placement):
        terms = terms._replace(parts=frozenset())
    items = conflicts(terms, placement)
    if terms.naming not in placement.by_naming:  # Its IDs may have passed to other hardware.
        items += filter(None, map(placement.by_id(terms.plugin).get, allocation.ids))
    # A PF is skipped once it has VFs, and whoever holds it holds them too.
    if terms.parts and isinstance(placement.by_key.get(terms.key), Skipped):
        items += (i for i in placement.items if i.kind.is_hardware and terms.key in i.unit.on)
    return {item.unit.key for item in items if allocation.part}


def has_lost_its_gpu(allocation: Allocation, placement: Placement) -> bool:
    """Whether its IDs name a card, and that GPU has returned with none of the same nodes."""
    terms, entry = allocation.terms, placement.by_key.get(allocation.terms.key)
    is_by_card = terms.nodes and not terms.is_dra and allocation.ids[0].startswith(terms.device)
    return bool(is_by_card and entry and terms.nodes.isdisjoint(entry.unit.nodes))


def _wait(
    allocations: Sequence[Allocation], reserved: Mapping[Terms, Reservation], reading: Reading
) -> Wait:
    holders = sorted({_describe(each) for each in allocations if each.is_recorded})
    elsewhere = sorted({terms.plugin for terms, each in reserved.items() if each.is_elsewhere})
    reasons = []
    if holders:
        more = f" and {len(holders) - _SHOWN} more" if holders[_SHOWN:] else ""
        reasons.append(f"it waits for {', '.join(holders[:_SHOWN])}{more} to end")
    if elsewhere:
        reasons.append(f"another instance of fastdp offers it as {', '.join(elsewhere)}")
    if reading.checkpoint_problem and not all(each.is_dra for each in reserved):
        reasons.append(f"a pod may have it on its earlier terms: {reading.checkpoint_problem}")
    elif reading.pods_problem and any(
        each.is_recorded and not each.terms.is_dra for each in allocations
    ):
        reasons.append(f"the kubelet does not say which pods have ended: {reading.pods_problem}")
    reason = "; ".join(reasons) or "a pod may have got it just now, on its earlier terms"
    return Wait(reason, allocations, reserved, is_brief=not reasons or not reading.has_asked)


def _describe(allocation: Allocation) -> str:
    holder, terms = allocation.holder, allocation.terms
    who = ", ".join(map(str, sorted(holder.pods)))
    if share := holder.share:
        return f"{who or 'a pod'} (the claim {share.namespace}/{share.claim} of {terms.plugin})"
    return f"{who} ({len(allocation.ids)} of {terms.shares} as {terms.plugin})"


def lists(
    snapshot: Snapshot,
    served: Set[str],
    existing: Set[str],
    leaving: Set[tuple[str, str]],
    boot_id: str,
) -> dict[str, tuple[Listed, ...]]:
    """Each resource of the device plugin API, and each earlier one whose IDs a pod still holds.

    `existing` has the held nodes that exist. On a drained GPU, the IDs that are `leaving` turn
    Unhealthy, or the scheduler would count them, and send the next pod to be rejected.
    """
    held, stranded = defaultdict[str, dict[str, Listed]](dict), _stranded(snapshot, boot_id)
    for allocation in snapshot.every_allocation():
        terms = allocation.terms
        is_listable = terms.plugin in served and not terms.is_dra
        if is_listable and (key := _kept_under(allocation, snapshot, existing)):
            is_drained = any(fault.drains for fault in snapshot.faults.get(key, ()))
            for each in set(allocation.ids) - stranded[terms.plugin]:
                stays = not (is_drained and (terms.plugin, each) in leaving)
                held[terms.plugin][each] = Listed(key, (each,), terms.numa_node, is_held=stays)
    return {
        name: (
            *_offered(name, snapshot, held[name].keys() | stranded[name]),
            *sorted(held[name].values()),
        )
        for name in dict.fromkeys([*snapshot.placement.plugins, *held])
        if not is_driver(name)
    }


def _stranded(snapshot: Snapshot, boot_id: str) -> defaultdict[str, set[str]]:
    """By resource, the IDs of containers that a reboot has left unable to start.

    Without those IDs the kubelet fails the pod, and its controller makes one that gets a new reply.
    This is not done after a driver reload, since the pod's other containers may still be working.
    """
    by_holder, found = defaultdict(list), defaultdict[str, set[str]](set)
    for each in snapshot.every_allocation():
        if each.origin and each.origin.boot_id != boot_id:
            by_holder[each.holder.key].append(each)
    for held in by_holder.values():
        is_faulty = any(is_lost(snapshot.faults.get(each.terms.key, ())) for each in held)
        if (
            not is_faulty
            and held[0].terms.kind not in snapshot.failed
            and replay.objection(held, snapshot)
        ):
            found[held[0].terms.plugin].update(held[0].holder.ids)
    return found


def _offered(resource: str, snapshot: Snapshot, held: Set[str]) -> Iterator[Listed]:
    for unit, kind, _, device, *_ in snapshot.placement.of_plugin(resource):
        if unit.key not in snapshot.withheld:
            ids = tuple(each for each in device.ids if each not in held) if held else device.ids
            yield Listed(unit.key, ids, device.numa_node, lingers=kind.is_hardware)


def _kept_under(allocation: Allocation, snapshot: Snapshot, existing: Set[str]) -> str | None:
    """The unit whose health its IDs show. None if they are on offer anyway, or it has gone."""
    terms, placement = allocation.terms, snapshot.placement
    if terms.naming in placement.by_naming:
        is_spared = any(not each.loses_work for each in snapshot.faults.get(terms.key, ()))
        return terms.key if is_spared or terms.key in snapshot.withheld else None
    if terms.key in placement.by_key and not has_lost_its_gpu(allocation, placement):
        return terms.key
    reached = {placement.by_node[node].key for node in terms.nodes & placement.by_node.keys()}
    if keys := reached or _blocked_by(allocation, placement):
        return min(keys)
    if terms.kind in snapshot.failed:
        return terms.key
    if any(kind.is_hardware and kind.name == terms.kind for kind, _ in placement.found):
        return None
    # No scan covers it now. Either the config has dropped it, or it is gone.
    paths = paths_of(terms)
    is_there = paths <= existing if paths else terms.plugin not in placement.plugins
    return terms.key if is_there else None


def paths_of(terms: Terms) -> set[str]:
    names = [*terms.nodes, *(part.name for part in terms.parts)]
    return {name for name in names if name.startswith("/dev/")}
