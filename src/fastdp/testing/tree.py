"""A /sys and a /dev in a directory, changed in the order in which the kernel changes them."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastdp.model import StrPath

_DRM_MAJOR, _ACCEL_MAJOR = 226, 261


@dataclass(frozen=True)
class FakeGpu:
    """Made by FakeTree.plug."""

    name: str
    address: str
    sysfs: Path
    """The bus device's directory."""
    nodes: tuple[Path, ...]
    """The card node, then any render node."""
    links: tuple[Path, ...]


class FakeTree:
    """The tree for `fastdp --prefix ROOT`. Nodes are regular files, unless `mknod` (needs root)."""

    def __init__(self, root: StrPath, *, mknod: bool = False) -> None:
        self.root = Path(root).absolute()
        self._mknod = mknod
        self._plugged: dict[str, FakeGpu] = {}
        (self.root / "dev").mkdir(parents=True, exist_ok=True)
        (self.root / "sys/class/drm").mkdir(parents=True, exist_ok=True)

    def plug(
        self,
        address: str | None = None,
        *,
        card: int | None = None,
        render: int | bool = True,
        driver: str | None = "i915",
        vendor: int | None = 0x8086,
        device: int = 0x56A0,
        numa_node: int = -1,
        vfs: int | None = None,
        pf: FakeGpu | None = None,
        npu: bool = False,
        links: bool = True,
        parents: Sequence[str] = (),
    ) -> FakeGpu:
        """Binds a GPU, by default at the first free address and with the lowest free numbers.

        `vendor=None` makes a platform device, `render=False` a card with no render node, `vfs` an
        SR-IOV PF with that many VFs enabled, and `pf` a VF. `parents` names the PCI root and each
        bridge above it.
        """
        free = (f"0000:{bus:02x}:00.0" for bus in itertools.count(3))
        address = address or next(each for each in free if each not in self._plugged)
        if address in self._plugged:
            raise ValueError(f"{address} is plugged already")
        parent = "platform" if vendor is None else f"pci0000:00/0000:00:{_slot(address):02x}.0"
        sysfs = self.root / "sys/devices" / ("/".join(parents) or parent) / address
        sysfs.mkdir(parents=True, exist_ok=True)
        if vendor is not None:
            (sysfs / "vendor").write_text(f"0x{vendor:04x}\n")
            (sysfs / "device").write_text(f"0x{device:04x}\n")
            (sysfs / "numa_node").write_text(f"{numa_node}\n")
        if vfs is not None:
            (sysfs / "sriov_numvfs").write_text(f"{vfs}\n")
        if pf:
            _link(sysfs / "physfn", pf.sysfs)
        bus = "platform" if vendor is None else "pci"
        if driver:
            _link(sysfs / "driver", self.root / "sys/bus" / bus / "drivers" / driver)

        kind, folder = ("accel", "accel") if npu else ("drm", "dri")
        numbers = {"accel" if npu else "card": card}
        if render is not False and not npu:
            numbers["renderD"] = None if render is True else render
        nodes = [self._free_node(folder, prefix, number) for prefix, number in numbers.items()]
        for node in reversed(nodes):
            (sysfs / kind / node.name).mkdir(parents=True)
            _link(sysfs / kind / node.name / "device", sysfs)
            _link(self.root / "sys/class" / kind / node.name, sysfs / kind / node.name)
            self._make_node(node, _ACCEL_MAJOR if npu else _DRM_MAJOR)
        by_path = {
            node.parent / "by-path" / f"{bus}-{address}-{role}": node
            for node, role in zip(nodes, ("card", "render"), strict=False)
            if links and not npu
        }
        for link, node in by_path.items():
            _link(link, node)
        gpu = FakeGpu(nodes[0].name, address, sysfs, tuple(nodes), tuple(by_path))
        self._plugged[address] = gpu
        return gpu

    def unplug(self, gpu: FakeGpu) -> None:
        """Unbinds it: nodes first, then sysfs, and /dev/dri itself with the last GPU."""
        del self._plugged[gpu.address]
        kind = "accel" if gpu.name.startswith("accel") else "drm"
        for node in gpu.nodes:
            node.unlink(missing_ok=True)
            (self.root / "sys/class" / kind / node.name).unlink()
        shutil.rmtree(gpu.sysfs / kind)
        for link in (gpu.sysfs / "driver", *gpu.links):
            link.unlink(missing_ok=True)
        for folder in (gpu.nodes[0].parent / "by-path", gpu.nodes[0].parent):
            with contextlib.suppress(OSError):  # unless it is empty
                folder.rmdir()

    def _free_node(self, folder: str, prefix: str, number: int | None) -> Path:
        taken = {node.name for gpu in self._plugged.values() for node in gpu.nodes}
        if number is None:
            first = 128 if prefix == "renderD" else 0
            number = next(n for n in itertools.count(first) if f"{prefix}{n}" not in taken)
        return self.root / "dev" / folder / f"{prefix}{number}"

    def _make_node(self, node: Path, major: int) -> None:
        node.parent.mkdir(exist_ok=True)
        if self._mknod:
            minor = int("".join(filter(str.isdigit, node.name)))
            os.mknod(node, stat.S_IFCHR | 0o660, os.makedev(major, minor))
        else:
            node.touch()


def _slot(address: str) -> int:
    """The root port above a device: one for each bus, as far as there are slots."""
    return int(address.split(":")[1], 16) % 32


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
