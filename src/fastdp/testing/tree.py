"""A /sys and a /dev in a directory, changed in the order in which the kernel changes them."""

import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastdp.model import StrPath

_DRM_MAJOR, _ACCEL_MAJOR, _MISC_MAJOR = 226, 261, 10
_VFIO_MAJOR, _KFD_MAJOR = 243, 238  # The kernel picks these two when the module loads.
_VFIO_MINOR = 196
_PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}


@dataclass(frozen=True)
class FakeGpu:
    """Made by FakeTree.plug.

    `sysfs` is the bus device's directory. `nodes` has the card node, then any render node, and
    `links` their symlinks in by-path.
    """

    name: str
    address: str
    sysfs: Path
    nodes: tuple[Path, ...]
    links: tuple[Path, ...]


class _Partitioned(NamedTuple):
    cards: list[FakeGpu]  # The GPU's own, then one for each further partition of any mode.
    live: int
    vram: int
    hive: int


class FakeTree:
    """The tree for `fastdp --prefix ROOT`. Nodes are regular files, unless `mknod` (needs root)."""

    def __init__(self, root: StrPath, *, mknod: bool = False) -> None:
        self.root = Path(root).absolute()
        self._mknod = mknod
        self._plugged: dict[str, FakeGpu] = {}
        self._partitioned: dict[str, _Partitioned] = {}  # By the GPU's address.
        self._generations = itertools.count(1)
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
        bridge above it. `npu` puts its node in /dev/accel, and `links=False` leaves out by-path.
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
        if partitioned := self._partitioned.pop(gpu.address, None):
            for card in (*partitioned.cards[1:], gpu):
                self.unplug(card)
            for name in ("current_compute_partition", "current_memory_partition"):
                (gpu.sysfs / name).unlink()
            self._write_kfd_topology()
            return
        del self._plugged[gpu.address]
        kind = "accel" if gpu.name.startswith("accel") else "drm"
        for node in gpu.nodes:
            node.unlink(missing_ok=True)
            (self.root / "sys/class" / kind / node.name).unlink()
        shutil.rmtree(gpu.sysfs / kind)
        for link in (gpu.sysfs / "driver", *gpu.links):
            link.unlink(missing_ok=True)
        for folder in (gpu.nodes[0].parent / "by-path", gpu.nodes[0].parent):
            with contextlib.suppress(OSError):  # Only an empty directory goes.
                folder.rmdir()

    def partition(
        self,
        gpu: FakeGpu,
        mode: str = "CPX",
        memory_mode: str = "NPS1",
        *,
        vram: int = 192 << 30,
        hive: int = 0,
    ) -> list[FakeGpu]:
        """Sets an amdgpu card's mode, as on an MI300X. Returns the cards of its live partitions.

        The first call adds seven cards, whatever the mode. GPUs with the same `hive`, other than 0,
        have XGMI links. As on a real node, a change of mode changes nothing in /dev.
        """
        live = _PARTITIONS[mode]
        cards = self._partitioned[gpu.address].cards if gpu.address in self._partitioned else [gpu]
        self._write(gpu.sysfs / "mem_info_vram_total", vram)
        self._write(gpu.sysfs / "current_memory_partition", memory_mode)
        self._write(gpu.sysfs / "current_compute_partition", "UNKNOWN")
        names = (f"amdgpu_xcp_{number}" for number in itertools.count())
        while len(cards) < max(_PARTITIONS.values()):
            name = next(each for each in names if each not in self._plugged)
            cards.append(self.plug(name, driver=None, vendor=None))
        self._partitioned[gpu.address] = _Partitioned(cards, live, vram, hive)
        self._write_kfd_topology()
        self._write(gpu.sysfs / "current_compute_partition", mode)
        if not (self.root / "dev/kfd").exists():
            self._make_node(self.root / "dev/kfd", _KFD_MAJOR)
        return cards[:live]

    def bind_pci(
        self,
        address: str,
        driver: str | None = "vfio-pci",
        *,
        group: int | None = None,
        vendor: int = 0x10DE,
        device: int = 0x2330,
        pci_class: int = 0x030200,
        numa_node: int = -1,
    ) -> Path:
        """Binds a PCI function to a driver that makes no card, or with None unbinds it.

        The keywords count only for what the function does not have yet. `group` is its IOMMU
        group, whose node exists while a member is bound to vfio-pci. Returns its sysfs directory.
        """
        if address in self._plugged:
            raise ValueError(f"{address} has a card: unplug it first")
        sys = self.root / "sys"
        usual = sys / f"devices/pci0000:00/0000:00:{_slot(address):02x}.0" / address
        sysfs = next(sys.glob(f"devices/**/{address}"), usual)
        sysfs.mkdir(parents=True, exist_ok=True)
        for name, text in {
            "vendor": f"0x{vendor:04x}",
            "device": f"0x{device:04x}",
            "class": f"0x{pci_class:06x}",
            "numa_node": numa_node,
        }.items():
            if not (sysfs / name).exists():
                (sysfs / name).write_text(f"{text}\n")
        if group is not None and not (sysfs / "iommu_group").exists():
            _link(sys / f"kernel/iommu_groups/{group}/devices" / address, sysfs)
            _link(sysfs / "iommu_group", sys / f"kernel/iommu_groups/{group}")
        if not (listed := sys / "bus/pci/devices" / address).exists():
            _link(listed, sysfs)
        (sysfs / "driver").unlink(missing_ok=True)
        if driver:
            _link(sysfs / "driver", sys / "bus/pci/drivers" / driver)
        if (sysfs / "iommu_group").exists():
            self._update_vfio_node((sysfs / "iommu_group").resolve())
        return sysfs

    def _write_kfd_topology(self) -> None:
        """Node 0 is the CPU. Each live partition has one more."""

        def write(folder: Path, **values: int) -> None:
            self._write(folder / "properties", "\n".join(f"{k} {v}" for k, v in values.items()))

        topology = self.root / "sys/class/kfd/kfd/topology"
        shutil.rmtree(topology / "nodes", ignore_errors=True)
        write(topology / "nodes/0", location_id=0, domain=0, drm_render_minor=0)
        live = [(gpu, index) for gpu in self._partitioned.values() for index in range(gpu.live)]
        for number, (gpu, index) in enumerate(live, 1):
            folder = topology / f"nodes/{number}"
            domain, bus, slot, _ = (int(n, 16) for n in re.split("[:.]", gpu.cards[0].address))
            minor = int(gpu.cards[index].nodes[1].name.removeprefix("renderD"))
            location = bus << 8 | slot << 3 | index
            compute = {"simd_count": 1216 // gpu.live, "simd_per_cu": 4}  # An MI300X's.
            write(folder, location_id=location, domain=domain, drm_render_minor=minor, **compute)
            write(folder / "mem_banks/0", size_in_bytes=gpu.vram // gpu.live)
            write(folder / "io_links/0", type=2, node_from=number, node_to=0)
            peers = [n for n, (other, _) in enumerate(live, 1) if other.hive == gpu.hive != 0]
            for link, peer in enumerate((n for n in peers if n != number), 1):
                write(folder / f"io_links/{link}", type=11, node_from=number, node_to=peer)
        self._write(topology / "generation_id", next(self._generations))

    def _write(self, path: Path, value: object) -> None:
        """In one step, since nobody sees half of a value in sysfs."""
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / ".new").write_text(f"{value}\n")
        (self.root / ".new").rename(path)

    def _update_vfio_node(self, group: Path) -> None:
        node = self.root / "dev/vfio" / group.name
        drivers = [(member / "driver").resolve().name for member in (group / "devices").iterdir()]
        if "vfio-pci" not in drivers:
            node.unlink(missing_ok=True)
            return
        for each, major in (node.with_name("vfio"), _MISC_MAJOR), (node, _VFIO_MAJOR):
            if not each.exists():
                self._make_node(each, major)

    def _free_node(self, folder: str, prefix: str, number: int | None) -> Path:
        taken = {node.name for gpu in self._plugged.values() for node in gpu.nodes}
        if number is None:
            first = 128 if prefix == "renderD" else 0
            number = next(n for n in itertools.count(first) if f"{prefix}{n}" not in taken)
        return self.root / "dev" / folder / f"{prefix}{number}"

    def _make_node(self, node: Path, major: int) -> None:
        node.parent.mkdir(exist_ok=True)
        if self._mknod:
            minor = int("".join(filter(str.isdigit, node.name)) or 0)
            minor = _VFIO_MINOR if node.name == "vfio" else minor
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
