"""Where a set of resources would put each device, and whether that is safe."""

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
    """Raises Error if a dummy file is bad."""
    placements = [Placement(card, place(card, resources)) for card in cards]
    if any(isinstance(resource.source, Groups) for resource in resources):
        from fastdp.sources import nodes  # with hashlib, a megabyte and more

        placements += [Placement(*each) for each in nodes.deal(resources, host, {})]
    for resource in resources:
        if isinstance(resource.source, DummyFile):
            devices = dummy.read(resource.source.path, resource.shares)
            placements += [Placement(device, resource) for device in devices]
    return placements


def check_shares(
    resources: Sequence[Resource], placements: Sequence[Placement], *, dra: bool
) -> None:
    """Raises Error if a list could be too long, or DRA is asked for shares of the other kind."""

    def devices(resource: Resource) -> list[Device]:
        taken = [device for device, owner in placements if owner is resource]
        return [Device(d.name, numa_node=d.numa_node) if isinstance(d, Card) else d for d in taken]

    # The fullest resource first, since it decides the count that fits.
    for resource in sorted(resources, key=lambda resource: -len(devices(resource))):
        if isinstance(resource.source, Selector):
            try:
                if dra and resource.shares > 1:
                    raise Error("with --dra, use --share-mode")
                limits.check_shares(devices(resource) or [Device("card0")], resource.shares)
            except Error as error:
                raise Error(f"{resource.shares_origin} {resource.shares}: {error}") from None
        elif isinstance(resource.source, Groups):
            try:
                limits.check_size(devices(resource))
            except Error as error:
                raise Error(f"{resource.name}: {error}: lower its count") from None


class _Terms(NamedTuple):
    resource: str
    shares: int
    first_id: str = ""  # of a path device, whose IDs depend on its whole set


class Promises:
    """The terms on which each device was offered at the start or at any edit. A pod may hold it.

    It remembers withdrawn devices too, or two edits could do what one may not.
    """

    def __init__(self) -> None:
        self._terms: dict[str, _Terms] = {}

    def record(self, placements: Sequence[Placement]) -> None:
        self._terms.update({key: terms for _, key, terms in _each(placements)})

    def check(self, placements: Sequence[Placement]) -> None:
        for key, (name, new) in {k: (n, t) for n, k, t in _each(placements)}.items():
            old = self._terms.get(key, new)
            if new.resource != old.resource:
                change = f"move {name} from {old.resource} to {new.resource}"
            elif new.first_id != old.first_id:
                change = f"give {name} other IDs"
            elif new.shares < old.shares:
                change = f"lower the shares of {name} from {old.shares} to {new.shares}"
            else:
                continue
            raise Error(f"this edit would {change}, and a pod may hold it: drain and restart")


def _each(placements: Sequence[Placement]) -> Iterator[tuple[str, str, _Terms]]:
    """A device's name, each key by which another resource could reach it, and its terms."""
    for device, resource in placements:
        if isinstance(resource, str):
            continue
        if isinstance(device, PathDevice):
            for node in device.claims:
                yield device.name, node, _Terms(resource.name, len(device.ids), device.ids[0])
            for address in device.cards:  # several of the resource's sets may be on one card
                yield device.name, address, _Terms(resource.name, 1, "by path")
        else:
            key = device.address if isinstance(device, Card) else f"{resource.source} {device.name}"
            yield device.name, key, _Terms(resource.name, resource.shares)
