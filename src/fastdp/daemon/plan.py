"""Checks a set of resources before it is applied: at the start, at an edit, and for `list`."""

from collections.abc import Sequence
from dataclasses import replace

from fastdp.inventory import limits
from fastdp.inventory.capabilities import (
    AddsResources,
)
from fastdp.inventory.placement import Found, Placement, place
from fastdp.model import Device, Error
from fastdp.settings import Config, Resource


def expand(found: Found, configured: Sequence[Resource]) -> list[Resource]:
    """The resources to offer: the configured ones, and those that the kinds add to them."""
    kinds = {kind.name: (kind, units) for kind, units in found}
    resources: dict[str, Resource] = {}
    for resource in configured:
        kind, units = kinds[resource.kind]
        for each in kind.expand(resource, units) if isinstance(kind, AddsResources) else [resource]:
            if resources.setdefault(each.name, each) is not each:
                raise Error(f"two resources would both be offered as {each.name}")
    return list(resources.values())


def place_checked(found: Found, resources: Sequence[Resource], config: Config) -> Placement:
    """Raises Error if a resource has too many shares for a list, or they do not go with DRA."""
    hardware = {kind.name for kind, _ in found if kind.is_hardware}
    drivers = {each.name: config.dra_driver(each) for each in resources}
    shared = [each for each in resources if each.kind in hardware and each.shares > 1]
    if shared:
        # A trial with one share each counts the devices without making millions of IDs.
        trial = place(found, [replace(r, shares=1) if r in shared else r for r in resources])
        # The fullest resource comes first, since it decides the count that fits.
        for resource in sorted(shared, key=lambda resource: -len(_devices(trial, resource))):
            try:
                if drivers[resource.name]:
                    raise Error("with --dra, use --share-mode")
                limits.check_shares(_devices(trial, resource) or [Device("card0")], resource.shares)
            except Error as error:
                raise Error(f"{resource.shares_origin} {resource.shares}: {error}") from None
    return place(found, resources)


def _devices(placement: Placement, resource: Resource) -> list[Device]:
    return [item.device for item in placement.items if item.resource.name == resource.name]
