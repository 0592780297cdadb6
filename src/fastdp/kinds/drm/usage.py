"""Measures each container's use of each card, from the fdinfo of its open DRM files."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from fastdp.allocations.shares import vram_in
from fastdp.host import Host
from fastdp.host.devscan import Card
from fastdp.host.files import peek
from fastdp.host.pci import is_asleep
from fastdp.host.rota import Rota
from fastdp.kinds.drm import fdinfo
from fastdp.model import Container, Use
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

_SUSPENDED = "the GPU is suspended, so its figures may be old"

Processes = Iterable[tuple[int, Container]]


class Meter:
    def __init__(
        self, host: Host, cards: Callable[[], Sequence[Card]], *, is_thorough: bool = False
    ) -> None:
        """If it is thorough, it searches every process for new GPU files in every sample."""
        self._sys, self._proc, self._cards = host.sys, f"{host.prefix}/proc", cards
        self._descriptors = Rota(self._search, is_thorough=is_thorough)
        self._clients: dict[tuple[str, str], fdinfo.Client] = {}  # By address and client ID.
        self._texts: dict[str, bytes] = {}  # By fdinfo path.
        self._problem = WarnOnce(log)

    def read(self, processes: Processes) -> list[Use]:
        """The busy times are since the last call."""
        cards = {node.name: card for card in self._cards() for node in card.nodes}
        sleeps = cache(lambda devpath: is_asleep(self._sys + devpath))
        clients, texts, doubts = {}, {}, dict[tuple[Container, str], str]()
        files: dict[tuple[Container, str], list[fdinfo.Client]] = defaultdict(list)
        owners: dict[tuple[str, str], Container] = {}  # The first that has each client.
        for container, node, path in self._open_nodes(processes):
            card = cards.get(node)
            # On xe, reading fdinfo wakes the GPU. While it sleeps, the last text is still right.
            is_old = card and sleeps(card.devpath)
            text = texts[path] = self._texts.get(path, b"") if is_old else peek(path, 16384)
            client = fdinfo.parse(text.decode(errors="replace"), time.monotonic_ns())
            address = client and (client.address or (card and card.address))
            if card and card.is_xcp:  # Its fdinfo has the address of the GPU's first partition.
                address = card.address
            if not client or not address:
                continue
            if (key := (address, client.id)) not in clients:
                clients[key], owners[key] = client, container
                files[container, address].append(client)
                if is_old:
                    doubts.setdefault((container, address), _SUSPENDED)
            elif owners[key][:2] != container[:2]:
                doubts[owners[key], address] = "another pod has one of its GPU files open too"
        uses = [self._add_up(*key, files[key], doubts.get(key)) for key in sorted(files)]
        self._clients, self._texts = clients, texts
        return uses

    def _add_up(
        self, container: Container, address: str, files: Sequence[fdinfo.Client], doubt: str | None
    ) -> Use:
        engines, memory, shared = dict[str, float](), dict[str, int](), []
        for client in files:
            before = self._clients.get((address, client.id))
            for engine, share in fdinfo.busy_shares(before, client).items():
                engines[engine] = min(1.0, engines.get(engine, 0) + share)
            for region, size in client.memory.items():
                memory[region] = memory.get(region, 0) + size
            if any(client.shared.values()):
                shared.append(min(vram_in(client.shared) or 0, vram_in(client.memory) or 0))
        return Use(container, address, engines, memory, None, tuple(filter(None, shared)), doubt)

    def _open_nodes(self, processes: Processes) -> Iterator[tuple[Container, str, str]]:
        """Each descriptor that a container has on a GPU: the node's name, and its fdinfo's path."""
        found = self._descriptors.round(set(processes))
        for (pid, container), descriptors in sorted(pair for pair in found.items() if pair[1]):
            for descriptor in descriptors:
                if node := self._node(pid, descriptor):  # It may have been reused since the search.
                    yield container, node, f"{self._proc}/{pid}/fdinfo/{descriptor}"

    def _search(self, process: tuple[int, Container]) -> list[str]:
        pid, _ = process
        try:
            return [each for each in os.listdir(f"{self._proc}/{pid}/fd") if self._node(pid, each)]
        except OSError as error:
            self._note(error)
            return []

    def _node(self, pid: int, descriptor: str) -> str | None:
        try:
            target = os.readlink(f"{self._proc}/{pid}/fd/{descriptor}")
        except OSError as error:
            self._note(error)
            return None
        is_gpu = "/dev/dri/" in target or "/dev/accel/" in target
        return target.rpartition("/")[2] if is_gpu else None

    def _note(self, error: OSError) -> None:
        if isinstance(error, PermissionError):  # Any other means that it has closed or exited.
            self._problem.warn(
                "some processes are hidden: usage needs SYS_PTRACE and DAC_READ_SEARCH"
            )
