"""A GPU's or a slice's DRA attributes."""

from fastdp.host import pci
from fastdp.inventory.unit import Facts, Version
from fastdp.kinds.nvidia.records import Member
from fastdp.nvml.records import Gpu
from fastdp.parsing import values

_ARCHITECTURES = {  # By the lowest compute capability of each.
    (3, 0): "Kepler",
    (5, 0): "Maxwell",
    (6, 0): "Pascal",
    (7, 0): "Volta",
    (7, 5): "Turing",
    (8, 0): "Ampere",
    (8, 9): "Ada Lovelace",
    (9, 0): "Hopper",
    (10, 0): "Blackwell",
    (13, 0): "Rubin",
}
_BRANDS = (  # By NVML's code.
    *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC"),
    *("NvidiaVCS", "NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia"),
    *("GeForceRTX", "TitanRTX"),
)
_ADDRESSING_MODES: dict[int | None, str] = {0: "None", 1: "HMM", 2: "ATS"}
_CAPACITIES = "multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"


def describe(member: Member) -> Facts:
    gpu, piece = member.gpu, member.slice
    model = f"{gpu.product} MIG {piece.profile}" if piece else gpu.product
    return Facts(
        type="mig" if piece else "gpu",
        attributes={
            "model": gpu.product,
            "family": family(gpu),
            "driver": "nvidia",
            "pciId": gpu.device_id and f"0x{gpu.device_id:04x}",
            "uuid": None if member.is_on_demand else member.uuid,
            "parentUUID": piece and gpu.uuid,
            "profile": piece and piece.profile,
            "computeMajor": gpu.capability and gpu.capability[0],
            "computeMinor": gpu.capability and gpu.capability[1],
            "driverVersion": gpu.driver_version,
            "resource.kubernetes.io/pciBusID": gpu.address,
            "resource.kubernetes.io/pcieRoot": pci.pcie_root(member.card.devpath),
        },
        vendors_attributes={
            "productName": gpu.product,
            "brand": _BRANDS[gpu.brand] if gpu.brand < len(_BRANDS) else None,
            "architecture": _architecture(gpu),
            "addressingMode": _ADDRESSING_MODES.get(gpu.addressing_mode),
            "cudaComputeCapability": Version.of(".".join(map(str, gpu.capability or ()))),
            "driverVersion": Version.of(gpu.driver_version or ""),
            "cudaDriverVersion": Version.of(cuda_version(gpu) or ""),
        },
        vendors_capacities=dict(zip(_CAPACITIES, piece.engines, strict=True)) if piece else {},
        model=model,
        product=model,
        vendor=values.NVIDIA,
        device_id=gpu.device_id,
        driver="nvidia",
        memory=member.memory,
        numa_node=member.card.numa_node,
    )


def family(gpu: Gpu) -> str | None:
    return (name := _architecture(gpu)) and name.lower().replace(" ", "-")


def cuda_version(gpu: Gpu) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if (number := gpu.cuda_version) else None


def _architecture(gpu: Gpu) -> str | None:
    reached = [name for lowest, name in _ARCHITECTURES.items() if (gpu.capability or ()) >= lowest]
    return reached[-1] if reached else None
