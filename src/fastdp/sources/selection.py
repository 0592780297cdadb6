"""Which resource a card joins, or why it joins none. Pure functions."""

from collections.abc import Iterable

from fastdp.config import Resource, Selector
from fastdp.devscan import Card


def place(card: Card, resources: Iterable[Resource]) -> Resource | str:
    """The first resource that takes the card, or the reason to skip it."""
    refusal = None
    for resource in resources:
        if isinstance(resource.source, Selector) and _matches(card, resource.source):
            objection = _objection(card, resource.source, resource.name)
            if not objection:
                return resource
            refusal = refusal or objection
    return refusal or _unusual(card) or f"no resource selects it (driver {card.driver})"


def _matches(card: Card, selector: Selector) -> bool:
    role = "vf" if card.is_vf else None if card.vfs is None else "pf"
    return (
        selector.driver in (None, card.driver)
        and selector.vendor in (None, card.vendor)
        and selector.sriov in (None, role)
        and (selector.device_ids is None or card.device_id in selector.device_ids)
        and (selector.addresses is None or card.address in selector.addresses)
    )


def _objection(card: Card, selector: Selector, resource: str) -> str | None:
    if not (selector.driver or selector.device_ids or selector.addresses) and _unusual(card):
        return _unusual(card)
    if selector.exclude & {card.address, card.device_id}:
        return f"excluded from {resource}"
    if selector.allow_ids and card.device_id not in selector.allow_ids:
        return "not in --allow-ids"
    if card.device_id in selector.deny_ids:
        return "in --deny-ids"
    if card.missing_nodes:
        return f"{card.missing_nodes[0]} is missing from /dev/{card.folder}"
    if card.vfs and selector.sriov != "pf":
        return f"PF with {card.vfs} VF{'s' * (card.vfs > 1)}"
    return None


def _unusual(card: Card) -> str | None:
    """Why the card is offered only to those who ask for it by driver, ID or address."""
    if not card.driver:
        return "no driver: a virtual device"
    if card.is_npu:
        return f"an NPU, and no resource names it (driver {card.driver})"
    if len(card.nodes) < 2:
        return f"no render node: display only (driver {card.driver})"
    return None
