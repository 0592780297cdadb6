"""Says why a resource has no devices, or lacks some that it asks for."""

from collections.abc import Iterator
from typing import NamedTuple

from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement, Skipped
from fastdp.inventory.unit import UnusableDevice
from fastdp.model import Device
from fastdp.settings import Resource

_SHOWN = 8  # Reasons in one line.


class MissingDevices(NamedTuple):
    resource: str
    is_empty: bool
    reasons: list[str]

    def __str__(self) -> str:
        state = "has no devices" if self.is_empty else "lacks some devices"
        more = f"; and {len(self.reasons) - _SHOWN} more" if self.reasons[_SHOWN:] else ""
        return f"{self.resource} {state}: {'; '.join(self.reasons[:_SHOWN])}{more}"


def missing_devices(placement: Placement) -> Iterator[MissingDevices]:
    """May block, since the kinds look at the node."""
    resources, stocked = placement.resources, placement.stocked
    for resource, kind in resources.items():
        may_be_empty = resource.on_demand and resource.name not in stocked
        # It may have handed its devices to resources that it added, which have its domain.
        others = [each for each, its_kind in resources.items() if its_kind is kind]
        kin = (each for each in others if _domain(each) == _domain(resource))
        if may_be_empty and any(each.name in stocked for each in kin):
            continue
        entries = [entry for entry in placement.entries if entry.kind is kind]
        reasons = list(kind.missing_devices(resource, [entry.unit for entry in entries], others))
        if may_be_empty and stocked and not resource.expected:
            # Nobody named it and the node has other devices, so an absent vendor is no news.
            if notable := [each for each in reasons if isinstance(each, UnusableDevice)]:
                yield MissingDevices(resource.name, True, list(notable))
        elif resource.name not in stocked:
            reasons += [
                f"{entry.unit} is skipped: {entry.reason}"
                for entry in entries
                if isinstance(entry, Skipped) and resource.name in entry.asked_by
            ]
            reasons += [
                f"{entry.unit.name} went to {entry.resource.name}"
                for entry in entries
                if isinstance(entry, Item)
                and entry.unit.resource is None
                and isinstance(kind.select(entry.unit, resource), Device)
            ]
            yield MissingDevices(resource.name, True, reasons or ["none was found"])
        elif reasons:
            yield MissingDevices(resource.name, False, reasons)


def _domain(resource: Resource) -> str:
    return resource.name.partition("/")[0]
