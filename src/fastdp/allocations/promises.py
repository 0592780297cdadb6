"""Keeps a config edit from moving a device while a pod holds it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement
from fastdp.inventory.unit import Part
from fastdp.model import Error, Pod
from fastdp.settings import Config


class _Terms(NamedTuple):
    """How a part of a device was offered."""

    device: str
    resource: str
    driver: str | None  # None under the device plugin API.
    shares: int
    naming: str  # Differs if the IDs do.
    ids: tuple[tuple[str, ...], ...]  # Those of each device with this part. Under DRA, its names.


class Stake(NamedTuple):
    """What an edit would take from any pod that holds it."""

    change: str
    resource: str
    driver: str | None
    ids: Sequence[str]


WhoHolds = Callable[[Stake], Sequence[Pod]]
"""Raises Error if that cannot be known."""


class Breach(Error):
    def __init__(self, message: str, stakes: Sequence[Stake], pods: Sequence[Pod]) -> None:
        super().__init__(message)
        self.stakes, self.pods = stakes, pods


def check_free(stakes: Sequence[Stake], who_holds: WhoHolds) -> None:
    """Raises Breach if a pod holds any of them, or may."""
    for stake in stakes:
        edit = f"this edit would {stake.change}"
        try:
            pods = who_holds(stake)
        except Error as error:
            message = f"{edit}, and a pod may hold it: drain and restart ({error})"
            raise Breach(message, stakes, ()) from None
        if pods:
            held = f"it is held by {', '.join(map(str, pods[:8]))}"
            raise Breach(f"{edit}, and {held}: the edit waits until it is free", stakes, pods)


class Promises:
    """The terms on which each device was offered at the start or at any edit.

    Withdrawn devices are remembered too, or two edits could do what one may not.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._terms: dict[Part, _Terms] = {}

    def record(self, placement: Placement) -> None:
        self._terms = self._with(self._terms, placement.items)

    def stakes(self, placement: Placement) -> list[Stake]:
        """What the placement would move, rename or remove."""
        stakes = []
        for part, new in self._with({}, placement.items).items():
            if (old := self._terms.get(part)) and (change := _change(old, new)):
                ids = set().union(*old.ids)
                if _same_ids(old, new):  # A pod may keep a share that stays.
                    ids.difference_update(*new.ids)
                stakes.append(Stake(change, old.resource, old.driver, sorted(ids)))
        return stakes

    def _with(self, known: Mapping[Part, _Terms], items: Iterable[Item]) -> dict[Part, _Terms]:
        terms = dict(known)
        for item in items:
            unit, kind, resource, device = item
            driver = self._config.dra_driver(resource)
            ids = tuple(item.dra_names() if driver else device.ids)
            for part in unit.occupies or [Part(unit.key)]:
                # Several sets of nodes, each with its own count and IDs, may sit on one GPU.
                shares = 1 if part.name in unit.on else len(device.ids)
                # A node's IDs depend on its whole set. Other IDs follow from the device's name.
                naming = device.ids[0] if part.file and not kind.is_hardware else kind.name
                if any(each == part for each, _ in unit.shared):  # Each resource has its own terms.
                    part = part._replace(piece=resource.name)
                new = _Terms(unit.name, resource.name, driver, shares, naming, (ids,))
                if (old := terms.get(part)) and _same_ids(old, new):
                    new = new._replace(ids=old.ids if ids in old.ids else (*old.ids, ids))
                terms[part] = new
        return terms


def _same_ids(old: _Terms, new: _Terms) -> bool:
    return (old.resource, old.driver, old.naming) == (new.resource, new.driver, new.naming)


def _change(old: _Terms, new: _Terms) -> str | None:
    if new.resource != old.resource:
        return f"move {new.device} from {old.resource} to {new.resource}"
    if new.driver != old.driver:
        return f"move {new.device} to {'DRA' if new.driver else 'the device plugin API'}"
    if new.naming != old.naming:
        return f"give {new.device} other IDs"
    if new.shares < old.shares:
        return f"lower the shares of {new.device} from {old.shares} to {new.shares}"
    return None
