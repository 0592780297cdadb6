"""Measures each container's use of each GPU or slice, from NVML's lists of processes."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from fastdp.kinds.nvidia.records import Card
from fastdp.model import Container, Use
from fastdp.nvml.client import Nvml
from fastdp.nvml.records import Failure, Process


class Meter:
    def __init__(self) -> None:
        self._read_at = time.time()

    def read(self, nvml: Nvml, cards: Iterable[Card], owners: Mapping[int, Container]) -> list[Use]:
        """The busy times are since the last call. A GPU that does not answer is left out."""
        since, self._read_at = self._read_at, time.time()
        uses = []
        for card, reply in [(card, nvml.call("usage", card.gpu.uuid, since)) for card in cards]:
            with contextlib.suppress(Failure):
                uses += _uses(card, reply.answer(), owners)
        return uses


def _uses(card: Card, processes: Iterable[Process], owners: Mapping[int, Container]) -> list[Use]:
    slices = {(s.gpu_instance, s.compute_instance): card.name(s) for s in card.slices}
    busy: dict[tuple[Container, str | None], dict[str, float]] = {}
    memory: Counter[tuple[Container, str | None]] = Counter()
    for process in (each for each in processes if each.pid in owners):
        key = owners[process.pid], slices.get(process.instance)
        memory[key] += process.memory
        engines = busy.setdefault(key, {})
        # NVML does not say how busy a slice's processes are.
        for engine, part in () if card.gpu.mig_enabled else process.busy.items():
            engines[engine] = min(1.0, engines.get(engine, 0) + part)
    return [
        Use(container, str(card.gpu.address), engines, {"vram": memory[container, name]}, name)
        for (container, name), engines in busy.items()
    ]
