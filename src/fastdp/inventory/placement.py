"""Gives each unit a resource, or a reason for having none. Pure functions."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from fastdp.inventory.kind import Item, Kind
from fastdp.inventory.unit import Part, Skip, Unit
from fastdp.model import PRESENCE, Fault
from fastdp.settings import Resource

Found = Sequence[tuple[Kind, Sequence[Unit]]]
_ANY_PIECE = "*"


class Skipped(NamedTuple):
    unit: Unit
    kind: Kind
    reason: str
    warn: bool = False
    asked_by: Sequence[str] = ()  # The resources that wanted it.


Entry = Item | Skipped


class Placement:
    """What became of each unit, with indexes. It never changes."""

    def __init__(
        self,
        found: Found,
        resources: Sequence[Resource],
        entries: Sequence[Entry],
        pending: frozenset[str] = frozenset(),
    ) -> None:
        kinds = {kind.name: kind for kind, _ in found}
        self.found, self.entries = found, [each for each in entries if not each.unit.is_latent]
        self.pending = pending
        """The kinds whose first report is yet to come."""
        self.resources = {resource: kinds[resource.kind] for resource in resources}
        self.items = [entry for entry in self.entries if isinstance(entry, Item)]
        self._latent = [each for each in entries if each.unit.is_latent and isinstance(each, Item)]
        self.offers = [*self.items, *{i.unit.hardware.cut_from: i for i in self._latent}.values()]
        """The items, and one latent cut of each GPU, which shows that the GPU is on offer."""
        self.by_key = {entry.unit.key: entry for entry in entries}
        self.by_naming = {item.terms.naming: item for item in (*self.items, *self._latent)}
        self.by_resource: dict[str, list[Item]] = {resource.name: [] for resource in resources}
        for item in self.items:
            self.by_resource[item.resource.name].append(item)
        self._by_plugin, in_use = defaultdict[str, list[Item]](list), defaultdict(list)
        for item in self.offers:
            self._by_plugin[item.terms.plugin].append(item)
        for item in (*self.items, *self._latent):
            in_use[item.resource.name].append(item.terms.plugin)
        self.stocked = set(in_use)
        """The resources that have anything to offer."""
        self.plugins: dict[str, list[Resource]] = {}
        """The resources behind each name that the kubelet knows."""
        for resource, kind in self.resources.items():
            for plugin in dict.fromkeys(in_use[resource.name] or [kind.config.plugin(resource)]):
                self.plugins.setdefault(plugin, []).append(resource)
        self.reach: dict[str, list[Unit]] = {}
        """The units that a fault or cordon under each name applies to."""
        for entry in entries:
            for name in reached_by(entry.unit, entry.resource if isinstance(entry, Item) else None):
                self.reach.setdefault(name, []).append(entry.unit)
        self.alone = {
            item.unit.key: item.terms.plugin
            for item in self.items
            if len(self.reach[item.unit.key]) == 1
        }
        """The plugin of each item that nothing else sits on, by key."""
        self._by_id: dict[str, dict[str, Item]] = {}

    def of_plugin(self, plugin: str) -> list[Item]:
        return self._by_plugin.get(plugin, [])

    def by_id(self, plugin: str) -> Mapping[str, Item]:
        if plugin not in self._by_id:
            items = *self.of_plugin(plugin), *(i for i in self._latent if i.terms.plugin == plugin)
            self._by_id[plugin] = {each: item for item in items for each in item.ids}
        return self._by_id[plugin]

    def parent(self, unit: Unit) -> str:
        """The key or address of the GPU that a slice, partition or VF is part of. Often empty."""
        others = (self.by_key.get(key) for key in unit.on)
        pieces = {each.unit.key for each in others if each and each.unit.hardware.cut_from}
        return next((key for key in unit.on if key not in pieces), unit.hardware.cut_from or "")

    def in_order(self, items: Collection[Item]) -> list[Item]:
        keys = {item.unit.key for item in items}
        return [item for item in self.items if item.unit.key in keys] if len(keys) > 1 else [*items]

    @cached_property
    def by_node(self) -> Mapping[str, Unit]:
        """The hardware that has each node."""
        units = (unit for kind, units in self.found if kind.is_hardware for unit in units)
        return {node: unit for unit in units for node in unit.nodes}

    @cached_property
    def by_dra_name(self) -> Mapping[str, Unit]:
        units = (entry.unit for entry in self.by_key.values())
        return {unit.hardware.dra_name: unit for unit in units if unit.hardware.dra_name}

    @cached_property
    def by_part(self) -> Mapping[str, Sequence[tuple[Item, str]]]:
        """The items that have each part or GPU node, and which piece of it."""
        found = defaultdict(list)
        for item in (*self.items, *self._latent):
            for part in item.terms.parts.union(map(Part, item.terms.nodes)):
                found[part.name].append((item, part.piece))
        return dict(found)

    @cached_property
    def names(self) -> set[str | None]:
        """Every name of a plugin, a resource, a unit or its nodes."""
        names: set[str | None] = {*self.plugins, *self.by_resource, *self.reach}
        names.update(node.rpartition("/")[0] for node in self.by_node)
        return names.union(*((e.unit.name, e.unit.hardware.dra_name) for e in self.entries))

    @cached_property
    def parts(self) -> set[Part]:
        return {part for entry in self.entries for part in entry.unit.occupies}


NOTHING = Placement((), (), ())


def place(
    found: Found,
    resources: Sequence[Resource],
    earlier: Placement = NOTHING,
    pending: frozenset[str] = frozenset(),
) -> Placement:
    """Each unit goes to the first resource that selects it. `earlier` only saves work.

    Hardware is placed first, and of two hardware kinds the one with the earlier resource. Units
    whose parts overlap never go to two resources.
    """
    if (found, resources, pending) == (earlier.found, list(earlier.resources), earlier.pending):
        return earlier
    kinds = {kind.name for kind, _ in found if kind.is_hardware}
    ranks = [*(each.kind for each in resources if each.kind in kinds), *sorted(kinds)]
    ordered = sorted(
        found, key=lambda f: ranks.index(f[0].name) if f[0].is_hardware else len(ranks)
    )
    units = [(kind, unit) for kind, each in ordered for unit in each]
    scanned = {unit.address for _, unit in units}
    late = [kind for kind, _ in found if kind.name in pending]
    owners: dict[Part, str] = {}

    def place_one(kind: Kind, unit: Unit) -> Entry:
        refusals: list[tuple[Skip, Resource]] = []
        for resource in resources:
            if resource.kind != kind.name or unit.resource not in (None, resource.name):
                continue
            item = _select(kind, unit, resource, earlier.by_key.get(unit.key))
            if isinstance(item, Item):
                item = (
                    _conflict(unit, resource, owners, scanned) or _may_conflict(unit, late) or item
                )
            if isinstance(item, Item):
                _occupy(unit, resource.name, owners)
                return item
            if item:
                refusals.append((item, resource))
        if kind.is_hardware and (taken := [owners[p] for p in unit.occupies if p in owners]):
            _occupy(unit, taken[0], owners)  # Its other parts lead to the same GPU.
        for skip, resource in refusals:
            if skip.reserved:
                _occupy(unit, resource.name, owners)
        skip = refusals[0][0] if refusals else Skip(unit.hardware.unwanted)
        return Skipped(unit, kind, skip.reason, skip.warn, [each.name for _, each in refusals])

    return Placement(found, resources, [place_one(kind, unit) for kind, unit in units], pending)


def _select(kind: Kind, unit: Unit, resource: Resource, known: Entry | None) -> Item | Skip | None:
    """Reuses the earlier item if nothing changed, since a Device can have many thousand IDs."""
    if isinstance(known, Item) and (known.resource, known.unit) == (resource, unit):
        return known
    device = kind.select(unit, resource)
    if device is None or isinstance(device, Skip):
        return device
    if isinstance(known, Item) and known.device == device:  # As when a GPU returns.
        device = known.device
    return Item.of(unit, kind, resource, device)


def _occupy(unit: Unit, resource: str, owners: dict[Part, str]) -> None:
    for part in unit.occupies:
        owners.setdefault(part, resource)
        if part.piece:
            owners.setdefault(part._replace(piece=_ANY_PIECE), resource)


def _conflict(
    unit: Unit, resource: Resource, owners: Mapping[Part, str], scanned: set[str | None]
) -> Skip | None:
    for part in unit.occupies:
        owner = resource.name if unit.hardware.cut else owners.get(part, resource.name)
        if owner != resource.name and (part, owner) not in unit.shared:
            return Skip(f"{part} is {owner}, so not {resource.name}", warn=True)
        if rival := owners.get(Part(part.name, "" if part.piece else _ANY_PIECE)):
            how = "as a whole" if part.piece else "in pieces"
            return Skip(f"{part} is {rival} {how}, so not {resource.name}", warn=True)
        # A GPU's own kind has the first pick, and its thread may hear of a new GPU second.
        if part.name in unit.on and part.name not in scanned:
            return Skip(f"{part} has not been scanned yet")
    return None


def _may_conflict(unit: Unit, late: Sequence[Kind]) -> Skip | None:
    for kind in late:
        if kind.may_own(unit):
            return Skip(f"the {kind.name} kind may have it too, and is still starting")
    return None


def reached_by(unit: Unit, resource: Resource | None = None) -> set[str]:
    """Every name under which a fault or a cordon applies to the unit."""
    extra = [node.host_path for node in resource.extra.nodes] if resource else []
    aliases = unit.hardware.aliases
    return {unit.key, unit.address or unit.name, *aliases, *unit.paths(), *unit.on, *extra}


def as_seen_by(unit: Unit, name: str, fault: Fault) -> Fault:
    """A fault of the hardware that a unit sits on says which hardware that is."""
    if name not in unit.on:
        return fault
    check = "parent" if fault.check == PRESENCE else fault.check  # The unit itself is still there.
    return fault._replace(check=check, reason=f"{fault.reason} (on {name})")
