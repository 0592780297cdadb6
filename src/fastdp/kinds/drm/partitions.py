"""AMD's compute partitions as units.

A GPU's first partition is its PCI card. The driver makes a platform card, amdgpu_xcp_N, for each
further partition that any mode could have. Only KFD knows which of those are live, and whose.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait

from fastdp.host.devscan import Card, Partition
from fastdp.inventory.unit import Part, Unit
from fastdp.kinds.drm.kfd import MODE_FILE, KfdNode, Layout, LayoutReader, binding, is_divided
from fastdp.runtime.calls import Pool
from fastdp.settings import Config

_FIRST_LOOK = 2.0  # Seconds that the first list waits for the layout.
_SAME_GPU, _XGMI, _SAME_NUMA_NODE = 1000, 30, 1  # The scores of a pair.
_UNREAD = "the GPU's partition mode has not been read yet"


class Partitions:
    """For the scanner's thread. Another thread reads the layout, since that can block."""

    def __init__(self, config: Config, on_change: Callable[[], object], *, patient: bool) -> None:
        """`on_change` asks for a call of `arrange`. With `patient`, the first call waits."""
        self._config, self._on_change, self._patient = config, on_change, patient
        self._reader = LayoutReader(config.host.sys)
        self._thread = Pool(1, "partitions")
        self._look: Future[Layout] | None = None
        self._gpus: list[Card] = []
        self._layout = Layout()
        self._inputs: object = None  # What `_arranged` was made from.
        self._arranged: list[Unit] = []
        self.period = math.inf
        """Seconds within which to call `arrange` again. No event announces a change of mode."""

    def arrange(self, units: Sequence[Unit]) -> list[Unit]:
        """The cards' units, with the latest layout applied. This also starts the next look."""
        sys = self._config.host.sys
        self._gpus = [unit.detail for unit in units if unit.detail.driver == "amdgpu"]
        self._look_again()
        with_modes = [
            gpu for gpu in self._gpus if os.path.exists(f"{sys}{gpu.devpath}/{MODE_FILE}")
        ]
        self.period = self._config.health.period if with_modes else math.inf
        unread = {gpu.address for gpu in with_modes if binding(gpu) not in self._layout.modes}
        if (inputs := (units, self._layout, unread)) != self._inputs:  # Scoring takes a while.
            known = _partitions(units, self._layout)
            self._arranged = [known.get(unit.key) or self._other(unit, unread) for unit in units]
            self._inputs = inputs
        return self._arranged

    def _look_again(self) -> None:
        def on_done(look: Future[Layout]) -> None:
            if look.exception() or look.result() != self._layout or gpus != self._gpus:
                self._on_change()

        if self._look:
            if not self._look.done():
                return
            self._layout = self._look.result()
        gpus = self._gpus
        self._look = self._thread.submit(self._reader.read, gpus)
        if self._patient and wait([self._look], _FIRST_LOOK).done:
            self._layout = self._look.result()
        self._patient = False
        self._look.add_done_callback(on_done)

    def _other(self, unit: Unit, unread: set[str]) -> Unit:
        """A card that is no known partition. If it may be one, this says why it is not offered."""
        if unit.key in unread or (unread and unit.detail.is_xcp):
            return unit.with_hardware(defect=unit.hardware.defect or _UNREAD, unwanted=_UNREAD)
        if not unit.detail.is_xcp:
            return unit
        if self._layout.closed:
            return unit.with_hardware(unwanted="perhaps a partition, but KFD's topology is closed")
        if self._layout.is_absent:
            return unit.with_hardware(unwanted="perhaps a partition, but KFD's topology is absent")
        return unit.with_hardware(unwanted="a spare partition, which the GPU's mode does not use")


def _partitions(units: Sequence[Unit], layout: Layout) -> dict[str, Unit]:
    """By key: each AMD GPU whose mode is known, and its live partitions."""
    nodes = {node.render_node: node for node in layout.nodes}
    modes = {
        u.key: mode for u in units if (mode := layout.modes.get(binding(u.detail))) is not None
    }
    node_modes = tuple(sorted(set(filter(None, modes.values()))))
    gpus = {unit.key: unit for unit in units if unit.key in modes}
    divided = {key.rpartition(".")[0]: gpu for key, gpu in gpus.items() if is_divided(modes[key])}
    found, known = {}, {}
    for unit in units:
        card: Card = unit.detail
        node = nodes.get(card.nodes[-1].name)
        gpu = divided.get(node.slot) if node and card.is_xcp else gpus.get(unit.key)
        if not gpu:
            continue
        mode = modes[gpu.key]
        partition = Partition(gpu.detail, mode, node_modes, is_divided(mode), node and node.memory)
        partition = partition._replace(compute=node.compute) if node else partition
        # A new mode gives the same cards other pieces of the GPU.
        piece = Part(f"the partitions of {gpu.key}", f"{mode}-{node.position if node else 0}")
        found[unit.key] = unit._replace(
            detail=card._replace(partition=partition),
            occupies=(*unit.occupies, piece) if mode else unit.occupies,
        )
        if node:
            known[unit.key] = node
        if node and card.is_xcp:
            # The driver numbers amdgpu_xcp_N in the order in which the GPUs bind.
            lasting_name = f"{gpu.address}-{node.position}"
            on_its_gpu = found[unit.key]._replace(on=(gpu.key, *gpu.on))
            found[unit.key] = on_its_gpu.with_hardware(
                vendor=gpu.hardware.vendor,
                aliases=(lasting_name,),
                cordon_name=lasting_name,
                pci_path=gpu.hardware.pci_path,
                unwanted=gpu.hardware.unwanted,
                dra_name=f"{gpu.hardware.dra_name}-{node.position}",
            )
    return _linked(found, known)


def _linked(units: dict[str, Unit], nodes: Mapping[str, KfdNode]) -> dict[str, Unit]:
    """Scores every pair, unless KFD knows no more than the PCI tree does."""
    gpus: dict[str, Card] = {key: unit.detail.gpu for key, unit in units.items()}
    addresses = {node.number: gpus[key].address for key, node in nodes.items()}
    xgmi = {(addresses[n.number], addresses.get(to)) for n in nodes.values() for to in n.xgmi}
    if not xgmi and not any(unit.detail.is_xcp for unit in units.values()):
        return units

    def score(a: Card, b: Card) -> int:
        if a.address == b.address:
            return _SAME_GPU
        same_node = a.numa_node == b.numa_node
        return _XGMI * ((a.address, b.address) in xgmi) + _SAME_NUMA_NODE * same_node

    return {
        key: unit.with_hardware(
            links=tuple((k, score(gpus[key], gpus[k])) for k in gpus if k != key)
        )
        for key, unit in units.items()
    }
