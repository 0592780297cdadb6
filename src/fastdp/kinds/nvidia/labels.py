"""The node labels of NVIDIA's GPU Feature Discovery."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastdp.host import Host
from fastdp.host.files import peek
from fastdp.inventory.kind import Item
from fastdp.kinds.nvidia import facts, selection
from fastdp.kinds.nvidia.records import Card, Member, is_display
from fastdp.nvml.records import Gpu, Slice
from fastdp.parsing import names

_GPU = "nvidia.com/gpu"
_MODES: dict[int | None, str] = {0x0300: "graphics", 0x0302: "compute"}  # By PCI class.
_LOADED_AT = int(time.time())

Labels = dict[str, object]


def labels(
    present: Sequence[Item], whole: Sequence[Member], strategy: str, host: Host
) -> dict[str, str]:
    """`whole` has each GPU that a resource asks for, even if only its slices are offered."""
    cards = [member.card for member in whole if not is_display(member.gpu)]
    if not cards:
        return {}
    # As in NVIDIA's labels, a renamed resource is described under its first name.
    groups = defaultdict(list)
    for item in present:
        groups[selection.unshared_name(item.unit.detail, item.resource.source)].append(item)
    by_resource = {name: _of_resource(name, items, strategy) for name, items in groups.items()}
    if all(item.resource.source.name == _GPU for item in present):
        by_resource[_GPU] = _with_divided(by_resource.get(_GPU, {}), whole, strategy)
    found = {f"nvidia.com/{key}": value for key, value in _of_node(cards, strategy, host).items()}
    found["nvidia.com/mps.capable"] = str(any(item.terms.setup for item in present)).lower()
    found |= {
        f"{name}.{key}": value for name, its in by_resource.items() for key, value in its.items()
    }
    texts = {key: _label_value(str(value)) for key, value in found.items() if value is not None}
    return {key: text for key, text in texts.items() if names.is_label(key, text)}


def _of_node(cards: Sequence[Card], strategy: str, host: Host) -> Labels:
    gpus = [card.gpu for card in cards]
    machine = peek(f"{host.sys}/class/dmi/id/product_name", 256).decode(errors="replace")
    found: Labels = {
        "gfd.timestamp": _LOADED_AT,
        "gpu.machine": machine.strip() or "unknown",
        "gpu.mode": _common(_MODES.get(card.pci_class) for card in cards) or "unknown",
        "gpu.clique": _common(gpu.clique for gpu in gpus),
        "mig.capable": str(any(gpu.mig_enabled is not None for gpu in gpus)).lower(),
        "mig.strategy": strategy,
        "vgpu.present": str(any(gpu.is_virtual for gpu in gpus)).lower(),
    }
    if driver := gpus[0].driver_version:
        major, minor, revision, *_ = *driver.split("."), "", ""
        found |= _versions("driver", major=major, minor=minor)
        found |= {"cuda.driver.rev": revision, "cuda.driver-version.revision": revision}
        found["cuda.driver-version.full"] = driver
    if cuda := facts.cuda_version(gpus[0]):
        major, minor = cuda.split(".")
        found |= _versions("runtime", major=major, minor=minor)
        found["cuda.runtime-version.full"] = cuda
    return found


def _versions(of: str, **parts: str) -> Labels:
    """Each has an older name too, which many manifests still select by."""
    return {f"cuda.{name}.{key}": v for name in (of, f"{of}-version") for key, v in parts.items()}


def _of_resource(name: str, items: Sequence[Item], strategy: str) -> Labels:
    members: list[Member] = [item.unit.detail for item in items]
    replicas = max(len(item.device.ids) for item in items)
    shared = any(item.device.ids[1:] and item.resource.name == name for item in items)
    product = _common(map(_product, members)) or "mixed"
    sliced = "time-slicing" if replicas > 1 else "none"
    found: Labels = {
        "count": len(items),
        "product": f"{product}-SHARED" if shared else product,
        "memory": min(member.memory or 0 for member in members) >> 20 or None,
        "replicas": replicas,
        "sharing-strategy": "mps" if any(item.terms.setup for item in items) else sliced,
    }
    piece = members[0].slice if strategy != "none" else None
    return (
        found | _of_chip([member.gpu for member in members]) | (_of_slice(piece) if piece else {})
    )


def _with_divided(found: Labels, whole: Sequence[Member], strategy: str) -> Labels:
    """NVIDIA's labels count a GPU in MIG mode under nvidia.com/gpu too, with no replicas."""
    members = [member for member in whole if not is_display(member.gpu)]
    divided = [member.gpu for member in members if _is_divided(member)]
    if not divided:
        return found
    gpu = divided[0]
    own: Labels = {"product": gpu.product, "replicas": 0, "sharing-strategy": "none"}
    own |= {"memory": (gpu.memory or 0) >> 20 or None, "count": len(members), **_of_chip(divided)}
    if strategy != "single":
        return found | {"count": len(members)} if len(divided) < len(members) else own
    if members[0].uniform and all(each.slices for each in divided):
        return found
    invalid = {"product": f"{gpu.product} MIG INVALID", "sharing-strategy": ""}
    return own | invalid | {"count": 0, "memory": 0}


def _is_divided(member: Member) -> bool:
    return bool(member.gpu.mig_enabled) and not member.card.cuts


def _of_chip(gpus: Sequence[Gpu]) -> Labels:
    lowest = min(gpus, key=lambda gpu: gpu.capability or (0, 0))
    major, minor = lowest.capability or (None, None)
    return {"family": facts.family(lowest), "compute.major": major, "compute.minor": minor}


def _of_slice(piece: Slice) -> Labels:
    multiprocessors, *engines = piece.engines
    return {
        "multiprocessors": multiprocessors,
        **dict(zip(("slices.gi", "slices.ci"), piece.sevenths, strict=True)),
        **{
            f"engines.{name}": n for name, n in zip(piece.engines._fields[1:], engines, strict=True)
        },
    }


def _product(member: Member) -> str:
    return str(facts.describe(member).product).replace("+", ".")


def _common(texts: Iterable[str | None]) -> str | None:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else None


def _label_value(text: str) -> str:
    return "-".join(re.sub(r"[^-A-Za-z0-9_. ]", "", text).split())[:63].strip("-_.")
