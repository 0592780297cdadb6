"""The Intel, AMD and NVIDIA GPUs that are on the bus, yet are offered to no pod."""

from collections.abc import Iterator, Sequence

from fastdp.host import Host, pci
from fastdp.inventory.placement import Placement, Skipped
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Unserved, is_lost
from fastdp.parsing.values import AMD, INTEL, NVIDIA

_DRIVERS = {INTEL: "i915 or xe", AMD: "amdgpu", NVIDIA: "nvidia"}
_RESOURCES = {  # The usual resource of each driver, and the kind that finds its GPUs.
    "i915": ("gpu.intel.com/i915", "drm"),
    "xe": ("gpu.intel.com/xe", "drm"),
    "amdgpu": ("amd.com/gpu", "drm"),
    "nvidia": ("nvidia.com/gpu", "nvidia"),
}


def unserved(snapshot: Snapshot, host: Host) -> Iterator[Unserved]:
    """It reads only values that the kernel has cached."""
    placement, served = snapshot.placement, _served(snapshot)
    there = (e for e in placement.entries if not is_lost(snapshot.faults.get(e.unit.key, ())))
    skipped = [entry for entry in there if isinstance(entry, Skipped)]
    cards = (entry.unit.hardware for entry in skipped if entry.unit.hardware.is_gpu)
    gpus = {card.address: (card.vendor, card.driver) for card in cards if card.address}
    gpus |= {f.address: (f.vendor, f.driver) for f in pci.gpus(host.sys, but=served) if f.is_gpu}
    # Without NVML, nothing tells which of NVIDIA's GPUs a path leads to.
    has_nvidia_paths = any(name.startswith("/dev/nvidia") for name in served)
    is_unknown = has_nvidia_paths and all(kind.name != "nvidia" for kind, _ in placement.found)
    for address, (vendor, driver) in sorted(gpus.items()):
        if vendor in _DRIVERS and address not in served and not (vendor == NVIDIA and is_unknown):
            own = [entry for entry in skipped if entry.unit.address == address]
            yield Unserved(address, driver, *_explain(vendor, driver, own, placement))


def _served(snapshot: Snapshot) -> set[str]:
    """The addresses and nodes of all that is offered, here or by another daemon."""
    elsewhere = (terms for terms, each in snapshot.reservations.items() if each.is_elsewhere)
    names = {part.name for terms in elsewhere for part in terms.parts}
    for item in snapshot.placement.offers:
        unit = item.unit
        names.update(unit.on, unit.hardware.aliases, [unit.address or unit.key], unit.paths())
    return names


def _explain(
    vendor: int, driver: str | None, entries: Sequence[Skipped], placement: Placement
) -> tuple[str, str]:
    """The cause, and the reason with the setting that would serve it."""
    if pci.is_vfio(driver) and not any(entry.asked_by for entry in entries):
        return "unselected", f"it is bound to {driver}: a `vfio` resource would serve it"
    for entry in (entry for entry in entries if entry.asked_by):
        return "unusable" if entry.warn or entry.unit.hardware.defect else "excluded", entry.reason
    if driver not in _RESOURCES:
        state = f"is bound to {driver}" if driver else "has no driver"
        return "no_driver", f"it {state}: bind it to {_DRIVERS[vendor]}"
    resource, name = _RESOURCES[driver]
    kind = next((kind for kind, _ in placement.found if kind.name == name), None)
    if kind and all(entry.kind is not kind for entry in entries):
        return "unusable", kind.problem() or f"its driver, {driver}, has not made it ready for use"
    settings = f"--resource {resource}, or --auto (in the chart, auto: true)"
    return "unselected", f"no resource selects it: pass {settings}"
