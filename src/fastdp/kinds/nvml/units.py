"""GPUs and slices as Units, and as the Devices that containers get."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastdp.host import Host
from fastdp.inventory.unit import Hardware, Part, Unit
from fastdp.kinds.nvml.options import Options
from fastdp.kinds.nvml.records import Gpu, Member
from fastdp.model import ContainerEdits, Device, Mount, Node
from fastdp.parsing.names import dns_label, slug
from fastdp.parsing.values import NVIDIA
from fastdp.settings import Config

_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_MOUNTS = "/var/run/nvidia-container-devices"
_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_NVLINK_SCORE = 100  # One link outweighs any difference in the PCI tree.


class DevFolder(NamedTuple):
    """Where the driver's nodes are. A driver in a container makes them under its own root."""

    local: str
    reported: str

    @classmethod
    def find(cls, host: Host, root: str) -> "DevFolder":
        if root != "/" and os.path.isdir(own := f"{root}/dev"):
            return cls(own, own)
        return cls(host.dev, host.reported_path("/dev"))


def to_units(gpus: Sequence[Gpu], dev: DevFolder, host: Host) -> Iterator[Unit]:
    profiles = {each.profile for gpu in gpus for each in gpu.slices}
    uniform = len(profiles) == 1 and all(gpu.mig_enabled for gpu in gpus)
    for gpu in gpus:
        path, present = f"/dev/{gpu.node}", os.path.exists(f"{dev.local}/{gpu.node}")
        hardware = Hardware(
            address=gpu.address,
            vendor=NVIDIA,
            dra_name=dns_label(gpu.uuid),
            handle=str(gpu.nvml_index),
            pci_path=gpu.pci_path,
            links=_links(gpu, gpus) if any(each.nvlinks for each in gpus) else (),
            binding=gpu.binding,
            defect=None if present else f"{gpu.node} is missing from {dev.reported}",
        )
        whole = Unit(
            key=gpu.uuid,
            name=gpu.node,
            detail=Member(gpu, None, uniform, dev.reported),
            nodes=(path,),
            on=tuple(each.uuid for each in gpu.slices),  # Whoever has it whole has them all.
            occupies=(Part(gpu.address), Part.of_node(path, host)),
            hardware=hardware,
        )
        yield whole
        for each in gpu.slices:
            yield Unit(
                key=each.uuid,
                name=gpu.slice_name(each),
                detail=Member(gpu, each, uniform, dev.reported),
                nodes=tuple(f"/dev/{node}" for node in each.capabilities),
                on=(gpu.uuid, gpu.address),
                occupies=tuple(part._replace(piece=each.uuid) for part in whole.occupies),
                hardware=hardware._replace(
                    address=None,
                    dra_name=dns_label(each.uuid),
                    handle=f"{gpu.nvml_index}:{each.number}",
                    cut_from=gpu.uuid,
                    links=(),
                ),
            )


def _links(gpu: Gpu, gpus: Sequence[Gpu]) -> tuple[tuple[str, int], ...]:
    def score(other: Gpu) -> int:
        places = [(each.numa_node, *each.pci_path) for each in (gpu, other)]
        shared = next((i for i, (a, b) in enumerate(zip(*places, strict=False)) if a != b), None)
        levels = min(map(len, places)) if shared is None else shared
        return _NVLINK_SCORE * gpu.nvlinks.count(other.address) + 10 * min(levels, 9)

    return tuple((other.uuid, score(other)) for other in gpus if other is not gpu)


def to_device(unit: Unit, resource: str, replicas: int, options: Options, config: Config) -> Device:
    """NVIDIA's toolkit reads which GPUs to give from the variable, the mounts or the CDI names."""
    member: Member = unit.detail
    strategies = options.device_list_strategy
    name = member.uuid if options.device_id_strategy == "uuid" else member.nvml_position
    cdi_name, mounted = f"nvidia.com/gpu={name}", "volume-mounts" in strategies
    annotation = {f"cdi.k8s.io/nvidia-device-plugin_{slug(resource)}": cdi_name}
    # DRA has no annotations, and passes CDI names itself.
    by_cri = "cdi-cri" in strategies or (config.dra and "cdi-annotations" in strategies)
    nodes = [member.gpu.node, *(member.slice.capabilities if member.slice else ())]
    return Device(
        unit.name,
        ids=[f"{member.uuid}::{n}" for n in range(replicas)] if replicas > 1 else [member.uuid],
        nodes=_nodes(nodes, member.host_dev, config.host) if passes_nodes(options, config) else (),
        mounts=[Mount("/dev/null", f"{_MOUNTS}/{name}", read_only=False)] if mounted else (),
        env={_VARIABLE: _MOUNTS if mounted else name} if mounted or "envvar" in strategies else {},
        annotations=annotation if "cdi-annotations" in strategies else {},
        cdi_devices=[cdi_name] if by_cri else (),
        numa_node=member.gpu.numa_node,
    )


def passes_nodes(options: Options, config: Config) -> bool:
    """The toolkit's CDI spec has the nodes already. The spec of --cdi needs them."""
    only_cdi = all(each.startswith("cdi-") for each in options.device_list_strategy)
    return bool(config.cdi) or (options.pass_device_specs and not only_cdi)


def control_nodes(dev: DevFolder, host: Host) -> ContainerEdits:
    present = [name for name in _CONTROL_NODES if os.path.exists(f"{dev.local}/{name}")]
    return ContainerEdits(_nodes(present, dev.reported, host))


def _nodes(names: Sequence[str], folder: str, host: Host) -> list[Node]:
    return [Node(f"{folder}/{name}", host.reported_path(f"/dev/{name}")) for name in names]
