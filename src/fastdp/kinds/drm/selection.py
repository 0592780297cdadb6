"""Which cards a resource asks for. Pure functions."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fastdp.host.devscan import Card
from fastdp.inventory.unit import Skip
from fastdp.model import Error
from fastdp.parsing import values
from fastdp.settings import Defaults

if TYPE_CHECKING:
    from fastdp.parsing.document import Value

INTEL_DRIVERS = ("i915", "xe")
AMD_RESOURCE = "amd.com/gpu"


class Selector(NamedTuple):
    """Asks for the cards that meet every criterion given."""

    driver: str | None = None
    vendor: int | None = None
    device_ids: frozenset[int] | None = None
    addresses: frozenset[str] | None = None
    exclude: frozenset[str | int] = frozenset()  # Addresses and device IDs.
    sriov: str | None = None
    allow_ids: frozenset[int] | None = None  # This and `deny_ids` come from the flags.
    deny_ids: frozenset[int] = frozenset()
    mode: str | None = None  # An AMD partition mode. Empty asks for the GPUs that have none.


KNOWN_RESOURCES = {
    AMD_RESOURCE: Selector(driver="amdgpu", vendor=values.AMD),
    "amd.com/npu": Selector(driver="amdxdna", vendor=0x1022),  # The vendor ID of its CPUs.
    "npu.intel.com/accel": Selector(driver="intel_vpu", vendor=values.INTEL),
}


def implied_selector(resource: str) -> Selector:
    """What --resource asks for when no other flag says."""
    domain, _, name = resource.partition("/")
    if domain == "gpu.intel.com":
        return Selector(driver=name, vendor=values.INTEL)
    if resource in KNOWN_RESOURCES:
        return KNOWN_RESOURCES[resource]
    raise Error(f"--resource {resource!r}: say what it offers, with --driver or --dummy-devices")


def parse(value: "Value", defaults: Defaults) -> Selector:
    fields = value.fields("driver", "vendor", "device_ids", "addresses", "exclude", "sriov")
    # A list that is there but empty selects nothing, rather than everything.
    ids, addresses = fields.written.get("device_ids"), fields.written.get("addresses")
    exclude = fields.get("exclude")
    for key in ("driver", "vendor", "sriov"):
        if (blank := fields.written.get(key)) and (blank.is_null or not blank.raw().strip()):
            raise blank.error(f"{key!r} has no value; leave it out to take any")
    return Selector(
        driver=fields.read("driver", values.name, None),
        vendor=fields.read("vendor", values.vendor, None),
        device_ids=ids.read_set(values.hardware_id) if ids else None,
        addresses=addresses.read_set(values.address) if addresses else None,
        exclude=exclude.read_set(values.address_or_id) if exclude else frozenset(),
        sriov=fields.read("sriov", partial(values.choice, choices=("vf", "pf")), None),
        allow_ids=defaults.allow_ids,
        deny_ids=defaults.deny_ids,
    )


def matches(card: Card, selector: Selector) -> bool:
    if card.is_xcp and not card.partition:  # Nothing may have a spare partition.
        return False
    gpu = card.gpu
    role = "vf" if gpu.is_vf else None if gpu.vfs is None else "pf"
    return (
        selector.driver in (None, gpu.driver)
        and selector.vendor in (None, gpu.vendor)
        and selector.sriov in (None, role)
        and selector.mode in (None, mode(card))
        and (selector.device_ids is None or gpu.device_id in selector.device_ids)
        and (selector.addresses is None or bool(selector.addresses & {card.address, gpu.address}))
    )


def mode(card: Card) -> str:
    return card.partition.mode if card.partition else ""


def objection(card: Card, selector: Selector, resource: str) -> Skip | None:
    """Why a card that matches is still not offered."""
    gpu, is_named = card.gpu, selector.driver or selector.device_ids or selector.addresses
    if not is_named and (reason := unusual(gpu)):
        return Skip(reason)
    if selector.exclude & {card.address, gpu.address, gpu.device_id}:
        return Skip(f"excluded from {resource}")
    if selector.allow_ids and gpu.device_id not in selector.allow_ids:
        return Skip("not in --allow-ids")
    if gpu.device_id in selector.deny_ids:
        return Skip("in --deny-ids")
    if card.missing_nodes:
        return Skip(f"{card.missing_nodes[0]} is missing from /dev/{card.folder}", reserved=True)
    if gpu.vfs and selector.sriov != "pf":
        return Skip(f"PF with {gpu.vfs} VF{'s' * (gpu.vfs > 1)}", reserved=True)
    return None


def differing_modes(card: Card) -> Skip | None:
    """AMD's single naming strategy promises that all of a node's partitions are alike."""
    if card.partition and card.partition.mode and len(modes := card.partition.node_modes) > 1:
        reason = f"the GPUs' modes differ ({', '.join(modes)}): use the mixed naming strategy"
        return Skip(reason, reserved=True, warn=True)
    return None


def unusual(card: Card) -> str | None:
    """Why the card is offered only to those who ask for it by driver, ID or address."""
    if not card.driver:
        return "no driver: a virtual device"
    if card.is_npu:
        return f"an NPU, and no resource names it (driver {card.driver})"
    if len(card.nodes) < 2:
        return f"no render node: display only (driver {card.driver})"
    return None
