"""Gives each unit a resource, or a reason for having none. Pure functions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdp.inventory.kind import Item, Kind
from fastdp.inventory.unit import Part, Skip, Unit
from fastdp.model import PRESENCE, Fault
from fastdp.settings import Resource

Found = Sequence[tuple[Kind, Sequence[Unit]]]


class Skipped(NamedTuple):
    unit: Unit
    kind: Kind
    reason: str
    warn: bool = False
    asked_by: Sequence[str] = ()  # The resources that wanted it.


class Placement(NamedTuple):
    entries: Sequence[Item | Skipped] = ()
    owners: Mapping[Part, str] = {}  # The resource of each part.

    @property
    def items(self) -> list[Item]:
        return [entry for entry in self.entries if isinstance(entry, Item)]


NOTHING = Placement()
_ANY_PIECE = "*"


def place(found: Found, resources: Sequence[Resource], earlier: Placement = NOTHING) -> Placement:
    """Each unit goes to the first resource that selects it.

    Hardware is placed first, and of two hardware kinds the one with the earlier resource. Units
    whose parts overlap never go to two resources. A node that was offered by its path stays with
    the resource that it had in `earlier`, since a pod may hold it.
    """
    kinds = {kind.name for kind, _ in found if kind.is_hardware}
    hardware = {each.name: each.kind for each in resources if each.kind in kinds}
    ranks = [*hardware.values(), *sorted(kinds)]
    ordered = sorted(
        found, key=lambda f: ranks.index(f[0].name) if f[0].is_hardware else len(ranks)
    )
    units = [(kind, unit) for kind, each in ordered for unit in each]
    scanned = {unit.address for _, unit in units}
    owners = {
        part: earlier.owners[part]
        for _, unit in units
        for part in unit.occupies
        if part.file and part in earlier.owners and earlier.owners[part] not in hardware
    }
    known = {item.unit.key: item for item in earlier.items}

    def place_one(kind: Kind, unit: Unit) -> Item | Skipped:
        refusals: list[tuple[Skip, Resource]] = []
        for resource in resources:
            if resource.kind != kind.name or unit.resource not in (None, resource.name):
                continue
            item = _select(kind, unit, resource, known.get(unit.key))
            if isinstance(item, Item):
                item = _conflict(unit, resource, owners, scanned) or item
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

    return Placement([place_one(kind, unit) for kind, unit in units], owners)


def _select(kind: Kind, unit: Unit, resource: Resource, known: Item | None) -> Item | Skip | None:
    """Reuses the earlier item if nothing changed, since a Device can have many thousand IDs."""
    if known and known.resource is resource and known.unit == unit:
        return known
    device = kind.select(unit, resource)
    if device is None or isinstance(device, Skip):
        return device
    return Item(unit, kind, resource, device)


def _occupy(unit: Unit, resource: str, owners: dict[Part, str]) -> None:
    for part in unit.occupies:
        owners.setdefault(part, resource)
        if part.piece:
            owners.setdefault(part._replace(piece=_ANY_PIECE), resource)


def _conflict(
    unit: Unit, resource: Resource, owners: Mapping[Part, str], scanned: set[str | None]
) -> Skip | None:
    for part in unit.occupies:
        owner = owners.get(part, resource.name)
        if owner != resource.name and (part, owner) not in unit.shared:
            return Skip(f"{part.name} is {owner}, so not {resource.name}", warn=True)
        if rival := owners.get(Part(part.name, part.file, "" if part.piece else _ANY_PIECE)):
            how = "as a whole" if part.piece else "in pieces"
            return Skip(f"{part.name} is {rival} {how}, so not {resource.name}", warn=True)
        # A GPU's own kind has the first pick, and its thread may hear of a new GPU second.
        if part.name in unit.on and part.name not in scanned:
            return Skip(f"{part.name} has not been scanned yet")
    return None


def reached_by(unit: Unit, resource: Resource | None = None) -> set[str]:
    """Every name under which a fault or a cordon applies to the unit."""
    extra = [node.host_path for node in resource.extra.nodes] if resource else []
    return {
        unit.key,
        unit.address or unit.name,
        *unit.hardware.aliases,
        *unit.paths(),
        *unit.on,
        *extra,
    }


def as_seen_by(unit: Unit, name: str, fault: Fault) -> Fault:
    """A fault of the hardware that a unit sits on says which hardware that is."""
    if name not in unit.on:
        return fault
    check = "parent" if fault.check == PRESENCE else fault.check  # The unit itself is still there.
    return Fault(check, f"{fault.reason} (on {name})", fault.since)
