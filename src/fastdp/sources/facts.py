"""What people want to know of a card that serving it does not need: its model and its memory."""

import contextlib
import gzip
import re
import zlib
from pathlib import Path

from fastdp.config import Host
from fastdp.devscan import Card

_PCI_IDS = ("misc/pci.ids", "hwdata/pci.ids", "pci.ids", "misc/pci.ids.gz", "pci.ids.gz")


def vram(card: Card, host: Host) -> int | None:
    """Bytes, if the kernel says."""
    device, cgroups = Path(host.sys + card.devpath), Path(host.sys, "fs/cgroup")
    region = rf"^drm/{re.escape(card.address)}/vram\d* (\d+)$"
    for files, pattern in (
        ([device / "mem_info_vram_total"], r"^\d+$"),  # amdgpu
        ([cgroups / "dmem.capacity", cgroups / "unified/dmem.capacity"], region),  # xe, amdgpu
        (device.glob("tile*/physical_vram_size_bytes"), r"^(?:0x[0-9a-f]+|\d+)$"),  # some xe
        ([device / "drm" / card.name / "lmem_total_bytes"], r"^\d+$"),  # out-of-tree i915
    ):
        sizes = (size for file in files for size in re.findall(pattern, _read(file), re.MULTILINE))
        if total := sum(int(size, 16 if "x" in size else 10) for size in sizes):
            return total
    return None


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


class Models:
    """Names from the system's pci.ids, if it has one."""

    def __init__(self, host: Host) -> None:
        self._text = ""
        for path in (Path(f"{root}/usr/share", n) for root in (host.prefix, "") for n in _PCI_IDS):
            with contextlib.suppress(OSError, EOFError, zlib.error):
                data = path.read_bytes()
                data = gzip.decompress(data) if path.suffix == ".gz" else data
                self._text = data.decode(errors="replace")
                break

    def name(self, card: Card) -> str | None:
        if card.vendor is None or card.device_id is None:
            return None
        vendor = re.search(rf"^{card.vendor:04x}  .*\n((?:[\t#].*\n)*)", self._text, re.MULTILINE)
        device = vendor and re.search(rf"^\t{card.device_id:04x}  (.*)", vendor[1], re.MULTILINE)
        return device[1].strip() if device else None
