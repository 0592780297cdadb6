"""A GPU's or a slice's DRA attributes, and the node labels of NVIDIA's feature discovery."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastdp.host import Host, pci
from fastdp.host.files import peek
from fastdp.inventory.kind import Item
from fastdp.inventory.unit import Facts
from fastdp.kinds.nvml import selection
from fastdp.kinds.nvml.records import Gpu, Member
from fastdp.parsing import names, values

_FAMILIES = {  # By the lowest compute capability of each.
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (13, 0): "rubin",
}
_MODES: dict[int | None, str] = {0x0300: "graphics", 0x0302: "compute"}  # By PCI class.


def describe(member: Member) -> Facts:
    gpu, piece = member.gpu, member.slice
    model = f"{gpu.product} MIG {piece.profile}" if piece else gpu.product
    return Facts(
        type="mig" if piece else "gpu",
        attributes={
            "model": gpu.product,
            "family": _family(gpu),
            "driver": "nvidia",
            "pciId": f"0x{gpu.device_id:04x}",
            "uuid": member.uuid,
            "parentUUID": piece and gpu.uuid,
            "profile": piece and piece.profile,
            "computeMajor": gpu.capability and gpu.capability[0],
            "computeMinor": gpu.capability and gpu.capability[1],
            "driverVersion": gpu.driver_version,
            "resource.kubernetes.io/pciBusID": gpu.address,
            "resource.kubernetes.io/pcieRoot": pci.pcie_root(gpu.devpath),
        },
        model=model,
        product=model,
        vendor=values.NVIDIA,
        device_id=gpu.device_id,
        driver="nvidia",
        memory=member.memory,
        numa_node=gpu.numa_node,
    )


def labels(present: Sequence[Item], host: Host) -> dict[str, str]:
    if not present:
        return {}
    found = {f"nvidia.com/{key}": value for key, value in _of_node(present, host).items()}
    # As in NVIDIA's labels, a renamed resource is described under its first name.
    groups = defaultdict(list)
    for item in present:
        groups[selection.unshared_name(item.unit.detail, item.resource.source)].append(item)
    for name, items in groups.items():
        found |= {f"{name}.{key}": value for key, value in _of_resource(name, items).items()}
    texts = {key: _label_value(str(value)) for key, value in found.items() if value is not None}
    return {key: text for key, text in texts.items() if text and names.is_label(key, text)}


def _of_node(present: Sequence[Item], host: Host) -> dict[str, object]:
    gpus: list[Gpu] = [item.unit.detail.gpu for item in present]
    driver, cuda = gpus[0].driver_version, gpus[0].cuda_version
    versions = {"driver": driver, "runtime": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
    machine = peek(f"{host.sys}/class/dmi/id/product_name", 256).decode(errors="replace")
    found: dict[str, object] = {
        "gpu.machine": machine.strip() or "unknown",
        "gpu.mode": _common(_MODES.get(gpu.pci_class) for gpu in gpus) or "unknown",
        "gpu.clique": _common(gpu.clique for gpu in gpus),
        "mig.capable": str(any(gpu.mig_enabled is not None for gpu in gpus)).lower(),
        "mig.strategy": present[0].resource.source.options.mig_strategy,
        "mps.capable": "false",
    }
    for of, version in versions.items():
        numbers = zip(("major", "minor", "revision"), str(version).split("."), strict=False)
        if version:
            found |= {f"cuda.{of}-version.{k}": v for k, v in [*numbers, ("full", version)]}
    return found


def _of_resource(name: str, items: Sequence[Item]) -> dict[str, object]:
    members: list[Member] = [item.unit.detail for item in items]
    replicas = max(len(item.device.ids) for item in items)
    shared = any(item.device.ids[1:] and item.resource.name == name for item in items)
    product = _common(describe(member).product for member in members) or "mixed"
    lowest = min((member.gpu for member in members), key=lambda gpu: gpu.capability or (0, 0))
    return {
        "count": len(items),
        "product": f"{product}-SHARED" if shared else product,
        "memory": min(member.memory or 0 for member in members) >> 20 or None,
        "replicas": replicas,
        "sharing-strategy": "time-slicing" if replicas > 1 else "none",
        "family": _family(lowest),
        "compute.major": lowest.capability and lowest.capability[0],
        "compute.minor": lowest.capability and lowest.capability[1],
    }


def _family(gpu: Gpu) -> str | None:
    reached = [name for lowest, name in _FAMILIES.items() if (gpu.capability or ()) >= lowest]
    return reached[-1] if reached else None


def _common(texts: Iterable[str | None]) -> str | None:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else None


def _label_value(text: str) -> str:
    return "-".join(re.sub(r"[^-A-Za-z0-9_. ]", "", text).split())[:63].strip("-_.")
