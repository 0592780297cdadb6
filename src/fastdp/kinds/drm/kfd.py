"""Reads how AMD GPUs are divided, from amdgpu's mode files and KFD's topology.

The mode files wait for a change of mode to end, so any read here may block.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from fastdp.host.devscan import Card
from fastdp.host.files import list_folder, read_attribute
from fastdp.runtime.calls import Call, Calls
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

MODE_FILE = "current_compute_partition"
_MODE_TIMEOUT = 1.0  # Seconds that one GPU may delay the news of the others.
_XGMI = 11  # The type of a link.

Binding = tuple[str, tuple[int, int]]


class KfdNode(NamedTuple):
    """A whole GPU, or one of its live partitions."""

    number: int
    slot: str  # The GPU's address, without the function.
    position: int  # Among the GPU's partitions.
    render_node: str
    memory: int | None
    xgmi: frozenset[int]  # The numbers of the nodes that it has an XGMI link to.
    compute: tuple[int, int]  # Its SIMD units and compute units.


class Layout(NamedTuple):
    modes: Mapping[Binding, str] = {}
    """Like cpx_nps4, or empty for a GPU without modes. A GPU that could not be asked is missing."""
    nodes: tuple[KfdNode, ...] = ()
    closed: bool = False
    """KFD refused to show some of its nodes, and a GPU is divided."""

    @property
    def is_absent(self) -> bool:
        """KFD shows no GPU and refused none, yet a GPU is divided."""
        return not (self.nodes or self.closed) and any(map(is_divided, self.modes.values()))


def binding(gpu: Card) -> Binding:
    """Changes when the driver is bound again, which is how the memory mode is changed."""
    return gpu.address, gpu.nodes[0].birth


def is_divided(mode: str) -> bool:
    return bool(mode) and not mode.startswith("spx")


class LayoutReader:
    """For one thread at a time."""

    def __init__(self, sys: str) -> None:
        self._sys, self._topology = sys, f"{sys}/class/kfd/kfd/topology"
        self._layout = Layout()
        self._version: object = None
        self._reads = Calls(_MODE_TIMEOUT)
        self._problem = WarnOnce(log)

    def read(self, gpus: Sequence[Card]) -> Layout:
        """A look that fails keeps the last layout."""
        try:
            modes, names, _ = version = self._look(gpus)
            if version != self._version:
                nodes, refused = self._nodes(names)
                layout = Layout(modes, nodes, refused and any(map(is_divided, modes.values())))
                if self._look(gpus) == version:  # Otherwise a change of mode is under way.
                    self._layout, self._version = layout, version
        except OSError as error:
            self._problem.warn(f"cannot read KFD's topology: {error.strerror}")
            return self._layout
        if self._layout.closed:
            self._problem.warn(
                "KFD's topology is closed to this pod, so only the first partition of each AMD GPU"
                " is offered: run it privileged (in the chart, --set privileged=true)"
            )
        elif self._layout.is_absent:
            self._problem.warn(
                f"{self._topology} lists no GPU, so only the first partition of each AMD GPU is"
                " offered: check that the kernel has KFD (CONFIG_HSA_AMD) and that it started"
            )
        else:
            self._problem.clear()
        return self._layout

    def _look(self, gpus: Sequence[Card]) -> tuple[dict[Binding, str], list[str], bytes]:
        """What is cheap to read, and changes whenever the topology does."""
        reads = {
            binding(gpu): self._reads.start(binding(gpu), partial(self._read_modes, gpu))
            for gpu in gpus
        }
        modes = {k: mode for k, read in reads.items() if (mode := self._mode(k, read)) is not None}
        generation = read_attribute(f"{self._topology}/generation_id", 32)
        return modes, list_folder(f"{self._topology}/nodes"), generation

    def _read_modes(self, gpu: Card) -> list[str]:
        return [
            read_attribute(f"{self._sys}{gpu.devpath}/{name}", 32).decode(errors="replace")
            for name in (MODE_FILE, "current_memory_partition")
        ]

    def _mode(self, gpu: Binding, read: Call[list[str]]) -> str | None:
        last = self._layout.modes.get(gpu)
        try:
            compute, memory = read.answer()
        except OSError:  # The driver refuses during a reset, or does not answer.
            return last
        if compute.startswith("UNKNOWN"):  # The driver says this while the mode changes.
            return last
        return "_".join(re.findall("[a-z0-9]+", f"{compute} {memory}".lower())) if compute else ""

    def _nodes(self, names: Sequence[str]) -> tuple[tuple[KfdNode, ...], bool]:
        nodes, closed = [], False
        for name in filter(str.isdecimal, names):
            try:
                if node := self._node(int(name)):
                    nodes.append(node)
            except PermissionError:  # The reader's device cgroup does not allow that GPU.
                closed = True
        return tuple(nodes), closed

    def _node(self, number: int) -> KfdNode | None:
        """None for a CPU."""
        folder = f"{self._topology}/nodes/{number}"
        own = _properties(folder)
        if not own.get("drm_render_minor") or "location_id" not in own:
            return None
        location = own["location_id"]
        position, simds = location & 7, own.get("simd_count", 0)
        # Every partition repeats its GPU's links, and 64 of them have thousands.
        names = [] if position else list_folder(f"{folder}/io_links")
        links = [_properties(f"{folder}/io_links/{name}") for name in names]
        return KfdNode(
            number,
            f"{own.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}",
            position,
            f"renderD{own['drm_render_minor']}",
            _properties(f"{folder}/mem_banks/0").get("size_in_bytes") or None,
            frozenset(each.get("node_to", -1) for each in links if each.get("type") == _XGMI),
            (simds, simds // (own.get("simd_per_cu") or 1)),
        )


def _properties(folder: str) -> dict[str, int]:
    lines = (line.split() for line in read_attribute(f"{folder}/properties", 4096).splitlines())
    pairs = (words for words in lines if len(words) == 2 and words[1].isdigit())
    return {key.decode(errors="replace"): int(value) for key, value in pairs}
