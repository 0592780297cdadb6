"""A card's VRAM: from sysfs or the dmem cgroup if they say, and else from Intel's ioctls."""

import contextlib
import fcntl
import os
import re
import struct
from array import array
from pathlib import Path
from time import monotonic

from fastdp.host import Host
from fastdp.host.devscan import Card
from fastdp.host.files import peek
from fastdp.runtime.calls import Calls

_I915_QUERY, _I915_MEMORY_REGIONS = 0xC0106479, 4
_XE_QUERY, _XE_MEMORY_REGIONS = 0xC0286440, 1
_REGION = struct.Struct("H6xQ72x")  # The class and the size, which both drivers lay out alike.
_VRAM_CLASS = 1
_TIMEOUT = 0.5  # Seconds. Any question to a hung GPU can block for good.
_LAST_RETRY = 300.0  # The most seconds between looks for a size that is unknown.


class Vram:
    def __init__(self, host: Host) -> None:
        self._host, self._calls = host, Calls(_TIMEOUT)
        self._sizes: dict[str, tuple[object, int | None]] = {}  # Each address's binding and size.
        self._looks: dict[str, tuple[float, float]] = {}  # When the first was, and the next is due.

    def size(self, card: Card) -> int | None:
        """In bytes. Drivers add files late, so an unknown size is retried, ever less often."""
        binding, now = card.nodes[0].birth, monotonic()
        known, size = self._sizes.get(card.address, (None, None))
        first, due = self._looks[card.address] if known == binding else (now, now)
        if known == binding and (size or now < due):
            return size
        self._looks[card.address] = first, now + min((now - first) / 4, _LAST_RETRY)
        if known != binding:
            self._sizes[card.address] = binding, None
        with contextlib.suppress(TimeoutError):
            look = self._calls.start(
                (card.address, binding), lambda: self._look(card, first == now)
            )
            look.answer()
        return self._sizes[card.address][1]

    def _look(self, card: Card, is_first: bool) -> None:
        size = self._from_files(card)
        if not size and is_first and card.driver in _QUERIES:
            size = self._ask_driver(card)  # This wakes the GPU, so it is tried once for a binding.
        if self._sizes[card.address] == (binding := card.nodes[0].birth, None):
            self._sizes[card.address] = binding, size

    def _from_files(self, card: Card) -> int | None:
        device, cgroups = Path(self._host.sys + card.devpath), Path(self._host.cgroups)
        region = rf"^drm/{re.escape(card.address)}/vram\d* (\d+)$"
        for files, pattern in (
            ([device / "mem_info_vram_total"], r"^\d+$"),  # amdgpu
            ([cgroups / "dmem.capacity", cgroups / "unified/dmem.capacity"], region),  # xe, amdgpu
            (device.glob("tile*/physical_vram_size_bytes"), r"^(?:0x[0-9a-f]+|\d+)$"),  # some xe
            ([device / "drm" / card.name / "lmem_total_bytes"], r"^\d+$"),  # out-of-tree i915
        ):
            texts = (peek(file, 65536).decode(errors="replace") for file in files)
            sizes = (size for text in texts if text for size in re.findall(pattern, text, re.M))
            if total := sum(int(size, 16 if "x" in size else 10) for size in sizes):
                return total
        return None

    def _ask_driver(self, card: Card) -> int | None:
        """An unprivileged pod's device cgroup refuses the open, and then the size stays unknown."""
        path = f"{self._host.dev}/dri/{card.nodes[-1].name}"
        with (
            contextlib.suppress(OSError, struct.error),
            open(os.open(path, os.O_RDWR), "rb") as node,
        ):
            regions = _REGION.iter_unpack(_QUERIES[str(card.driver)](node.fileno()))
            return sum(size for kind, size in regions if kind == _VRAM_CLASS) or None
        return None


def _i915_regions(node: int) -> bytes:
    """Each driver is asked twice: first for the length, and then for the data."""
    data = array("B")
    for _ in range(2):
        item = array("B", struct.pack("QiIQ", _I915_MEMORY_REGIONS, len(data), 0, _address(data)))
        fcntl.ioctl(node, _I915_QUERY, struct.pack("IIQ", 1, 0, _address(item)))
        data = data or array("B", bytes(max(0, *struct.unpack_from("8xi", item))))
    return data.tobytes()[16:]


def _xe_regions(node: int) -> bytes:
    data = array("B")
    for _ in range(2):
        query = struct.pack("QIIQ16x", 0, _XE_MEMORY_REGIONS, len(data), _address(data))
        reply = fcntl.ioctl(node, _XE_QUERY, query)
        data = data or array("B", bytes(struct.unpack_from("12xI", reply)[0]))
    return data.tobytes()[8:]


def _address(buffer: "array[int]") -> int:
    return buffer.buffer_info()[0]


_QUERIES = {"i915": _i915_regions, "xe": _xe_regions}
