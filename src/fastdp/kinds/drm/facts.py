"""A card's model, memory and DRA attributes."""

import re

from fastdp.host import Host, pci, pciids
from fastdp.host.devscan import Card
from fastdp.host.files import peek
from fastdp.inventory.unit import Facts, Version
from fastdp.kinds.drm.vram import Vram
from fastdp.parsing.values import INTEL

# Cards that are newer than the pci.ids of Debian 12, which the image has.
_RECENT_INTEL = {
    0xE20B: "Battlemage [Arc B580]",
    0xE20C: "Battlemage [Arc B570]",
    0xE211: "Battlemage [Arc Pro B60]",
    0xE212: "Battlemage [Arc Pro B50]",
    0xE222: "Battlemage [Arc Pro B65]",
    0xE223: "Battlemage [Arc Pro B70]",
    **dict.fromkeys((0xB080, 0xB082, 0xB084, 0xB086), "Panther Lake [Arc B390]"),
    **dict.fromkeys((0xB081, 0xB083, 0xB085, 0xB087), "Panther Lake [Arc B370]"),
}


class FactReader:
    """Reads each file once."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._vram = Vram(host)

    def read(self, card: Card) -> Facts:
        model, product = None, card.driver or "unknown"
        if card.vendor is not None and card.device_id is not None:
            model = pciids.model(self._host, card.vendor, card.device_id)
            if card.vendor == INTEL:
                model = model or _RECENT_INTEL.get(card.device_id)
            product = f"{card.vendor:04x}-{card.device_id:04x}"
        if model:
            product = model.partition("[")[2].rstrip("]") or model
        return Facts(
            type="npu" if card.is_npu else "vf" if card.is_vf else "gpu",
            attributes=_attributes(card, product),
            model=model,
            product=product,
            vendor=card.vendor,
            device_id=card.device_id,
            driver=card.driver,
            memory=self._vram.size(card),
            numa_node=card.numa_node,
        )

    def as_amds_driver(self, facts: Facts, card: Card) -> Facts:
        device, partition = self._host.sys + card.gpu.devpath, card.partition
        name, version = (
            peek(f"{device}/{file}", 256).decode(errors="replace").strip()
            for file in ("product_name", "driver/module/version")
        )
        simds, compute_units = partition.compute if partition else (0, 0)
        return facts._replace(
            vendors_attributes={
                "type": "amdgpu-partition" if partition and partition.is_divided else "amdgpu",
                "deviceID": facts.attributes["pciId"],
                "productName": re.sub("[()]", "", name).replace(" ", "_"),
                "driverVersion": Version.of(version),
                "partitionProfile": partition and partition.mode,
            },
            vendors_capacities={"computeUnits": compute_units, "simdUnits": simds},
        )


def _attributes(card: Card, product: str) -> dict[str, object]:
    """`series` has the values that Intel's DRA driver calls the family."""
    model, family, series = product, "Unknown", "Iris Xe" if product.startswith("Iris Xe") else None
    if found := re.fullmatch(r"Arc (.+)", product):
        model, family = found[1], "Arc"
        if line := re.match(r"(Pro )?[A-Z](?=\d)", model):
            series = f"Arc {line[0]}-Series"
    elif found := re.fullmatch(r"Data Center GPU ((Flex|Max) .+)", product):
        model = found[1]
        family = series = f"Data Center {found[2]}"
    is_pci = card.device_id is not None
    return {
        "model": model,
        "family": family,
        "series": series,
        "driver": card.driver,
        "sriov": card.vfs is not None,
        "pciId": f"0x{card.device_id:04x}" if is_pci else None,
        "resource.kubernetes.io/pciBusID": card.address if is_pci else None,
        "resource.kubernetes.io/pcieRoot": pci.pcie_root(card.devpath),
    }
