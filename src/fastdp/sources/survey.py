"""Where a set of resources would put each device, and whether that is safe."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastdp import limits
from fastdp.config import DummyFile, Groups, Host, Resource, Selector
from fastdp.devscan import Card
from fastdp.model import Device, Error, PathDevice
from fastdp.sources import dummy
from fastdp.sources.selection import place


class Placement(NamedTuple):
    device: Card | Device
    resource: Resource | str  # or why it is skipped


def survey(resources: Sequence[Resource], cards: Sequence[Card], host: Host) -> list[Placement]:
    """Raises Error if a dummy file is bad or a list could be too long."""
    placements = [Placement(card, place(card, resources)) for card in cards]
    _check_shares(resources, placements)
    if any(isinstance(resource.source, Groups) for resource in resources):
        from fastdp.sources import nodes  # with hashlib, a megabyte and more

        placements += [Placement(*each) for each in nodes.deal(resources, host, {})]
    for resource in resources:
        if isinstance(resource.source, DummyFile):
            devices = dummy.read(resource.source.path, resource.shares)
            placements += [Placement(device, resource) for device in devices]
    return placements


def _check_shares(resources: Sequence[Resource], placements: Sequence[Placement]) -> None:
    def devices(resource: Resource) -> list[Device]:
        taken = [card for card, owner in placements if owner is resource]
        return [Device(card.name, numa_node=card.numa_node) for card in taken] or [Device("card0")]

    # The fullest resource first, since it decides the count that fits.
    for resource in sorted(resources, key=lambda resource: -len(devices(resource))):
        try:
            if isinstance(resource.source, Selector):
                limits.check_shares(devices(resource), resource.shares)
        except Error as error:
            raise Error(f"{resource.shares_origin} {resource.shares}: {error}") from None


class _Terms(NamedTuple):
    resource: str
    shares: int
    first_id: str = ""  # of a path device, whose IDs depend on its whole set
    is_card_node: bool = False  # its name may pass to another card, which is no move


class Promises:
    """The terms on which each device was offered at the start or at any edit. A pod may hold it.

    It remembers withdrawn devices too, or two edits could do what one may not.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._terms: dict[str, _Terms] = {}

    def record(self, placements: Sequence[Placement]) -> None:
        self._terms.update({key: terms for _, key, terms in self._each(placements)})

    def check(self, placements: Sequence[Placement]) -> None:
        for key, (name, new) in {k: (n, t) for n, k, t in self._each(placements)}.items():
            old = self._terms.get(key, new)
            if old.is_card_node and new.is_card_node:
                continue
            if new.resource != old.resource:
                change = f"move {name} from {old.resource} to {new.resource}"
            elif new.shares < old.shares:
                change = f"lower the shares of {name} from {old.shares} to {new.shares}"
            elif new.first_id != old.first_id:
                change = f"give {name} other IDs"
            else:
                continue
            raise Error(f"this edit would {change}, and a pod may hold it: drain and restart")

    def _each(self, placements: Sequence[Placement]) -> Iterator[tuple[str, str, _Terms]]:
        """A device's name, each key by which another resource could reach it, and its terms."""
        for device, resource in placements:
            if isinstance(resource, str):
                continue
            terms = _Terms(resource.name, resource.shares)
            if isinstance(device, Card):
                folder = os.path.realpath(f"{self._host.dev}/{device.folder}")
                yield device.name, device.address, terms
                keys = [f"{folder}/{node.name}" for node in device.nodes]
                terms = terms._replace(is_card_node=True)
            elif isinstance(device, PathDevice):
                keys, terms = (
                    [*device.claims],
                    _Terms(resource.name, len(device.ids), device.ids[0]),
                )
            else:
                keys = [f"{resource.source} {device.name}"]
            yield from ((device.name, key, terms) for key in keys)
