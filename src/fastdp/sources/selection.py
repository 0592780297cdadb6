"""Which resource a card joins, or why it joins none. Pure functions."""

from collections.abc import Iterable

from fastdp.config import Resource, Selector
from fastdp.devscan import Card


def place(card: Card, resources: Iterable[Resource]) -> Resource | str:
    """The first resource that takes the card, or the reason to skip it."""
    refusal = None
    for resource in resources:
        if isinstance(resource.source, Selector) and _matches(card, resource.source):
            objection = _objection(card)
            if not objection:
                return resource
            refusal = refusal or objection
    return refusal or f"no resource selects it (driver {card.driver or 'unbound'})"


def _matches(card: Card, selector: Selector) -> bool:
    return selector.driver in (None, card.driver) and selector.vendor in (None, card.vendor)


def _objection(card: Card) -> str | None:
    if card.missing_nodes:
        return f"{card.missing_nodes[0]} is missing from /dev/{card.folder}"
    if card.vfs:
        return f"PF with {card.vfs} VF{'s' * (card.vfs > 1)}"
    return None
