"""What people want to know of a card that serving it does not need: its model and its memory."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path

from fastdp.config import Host
from fastdp.devscan import Card
from fastdp.files import peek

_PCI_IDS = ("misc/pci.ids", "hwdata/pci.ids", "pci.ids", "misc/pci.ids.gz", "pci.ids.gz")


class Facts:
    """Reads each thing once."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._name = cache(self._look_up)
        self._vram = lru_cache(1024)(self._measure)

    def model(self, card: Card) -> str | None:
        """From the system's pci.ids, if it has one."""
        if card.vendor is None or card.device_id is None:
            return None
        return self._name(card.vendor, card.device_id)

    def short_model(self, card: Card) -> str:
        """The product without its chip, as in "Arc A770"; failing that, its IDs or its driver."""
        if name := self.model(card):
            return name.partition("[")[2].rstrip("]") or name
        if card.vendor is not None and card.device_id is not None:
            return f"{card.vendor:04x}-{card.device_id:04x}"
        return card.driver or "unknown"

    def vram(self, card: Card) -> int | None:
        """Bytes, if the kernel says."""
        with contextlib.suppress(LookupError):
            return self._vram(card)
        return None

    def _measure(self, card: Card) -> int:
        """Raises rather than have "unknown" cached: drivers add these files after the card."""
        sys = self._host.sys
        device, cgroups = Path(sys + card.devpath), Path(sys, "fs/cgroup")
        region = rf"^drm/{re.escape(card.address)}/vram\d* (\d+)$"
        for files, pattern in (
            ([device / "mem_info_vram_total"], r"^\d+$"),  # amdgpu
            ([cgroups / "dmem.capacity", cgroups / "unified/dmem.capacity"], region),  # xe, amdgpu
            (device.glob("tile*/physical_vram_size_bytes"), r"^(?:0x[0-9a-f]+|\d+)$"),  # some xe
            ([device / "drm" / card.name / "lmem_total_bytes"], r"^\d+$"),  # out-of-tree i915
        ):
            texts = (peek(file, 65536).decode(errors="replace") for file in files)
            sizes = (size for text in texts for size in re.findall(pattern, text, re.M))
            if total := sum(int(size, 16 if "x" in size else 10) for size in sizes):
                return total
        raise LookupError(card.address)

    def _look_up(self, vendor: int, device: int) -> str | None:
        for path in (
            Path(f"{root}/usr/share", n) for root in (self._host.prefix, "") for n in _PCI_IDS
        ):
            opener = gzip.open if path.suffix == ".gz" else open
            with contextlib.suppress(OSError, EOFError, zlib.error), opener(path, "rb") as lines:
                return _find(lines, b"%04x  " % vendor, b"\t%04x  " % device)
        return None


def _find(lines: Iterable[bytes], vendor: bytes, device: bytes) -> str | None:
    inside = False
    for line in lines:
        if not line.startswith((b"\t", b"#")):
            inside = line.startswith(vendor)
        elif inside and line.startswith(device):
            return line.removeprefix(device).decode(errors="replace").strip()
    return None
