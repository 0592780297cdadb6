"""Measures each container's use of each card, from the fdinfo of its open DRM files."""

import contextlib
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from fastdp.allocations.shares import vram_in
from fastdp.host import Host
from fastdp.host.devscan import Card
from fastdp.host.files import peek
from fastdp.host.pci import is_asleep
from fastdp.kinds.drm import fdinfo
from fastdp.model import Container, Use
from fastdp.runtime.logs import WarnOnce

log = logging.getLogger(__name__)

Processes = Iterable[tuple[int, Container]]


def _shared_vram(client: fdinfo.Client) -> int:
    return min(vram_in(client.shared) or 0, vram_in(client.memory) or 0)


class Meter:
    def __init__(self, host: Host, cards: Callable[[], Sequence[Card]]) -> None:
        self._host, self._cards = host, cards
        self._clients: dict[tuple[str, str], fdinfo.Client] = {}  # By address and client ID.
        self._texts: dict[str, bytes] = {}  # By fdinfo path.
        self._problem = WarnOnce(log)

    def read(self, processes: Processes) -> list[Use]:
        """The busy times are since the last call."""
        cards = {node.name: card for card in self._cards() for node in card.nodes}
        # On xe, reading fdinfo wakes the GPU. While it sleeps, the last text is still right.
        asleep = {card for card in cards.values() if is_asleep(self._host.sys + card.devpath)}
        clients, texts = {}, {}
        engines: dict[tuple[Container, str], defaultdict[str, float]] = {}
        memory: dict[tuple[Container, str], Counter[str]] = {}
        files: dict[tuple[Container, str], list[fdinfo.Client]] = defaultdict(list)
        pods: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)  # Of each client.
        for container, node, path in self._open_nodes(processes):
            card = cards.get(node)
            text = texts[path] = self._texts.get(path, b"") if card in asleep else peek(path, 16384)
            client = fdinfo.parse(text.decode(errors="replace"), time.monotonic_ns())
            address = client and (client.address or (card and card.address))
            if card and card.is_xcp:  # Its fdinfo has the address of the GPU's first partition.
                address = card.address
            if not client or not address:
                continue
            pods[address, client.id].add((container.namespace, container.pod))
            if (address, client.id) in clients:
                continue
            files[container, address].append(client)
            clients[address, client.id] = client
            busy = engines.setdefault((container, address), defaultdict(float))
            before = self._clients.get((address, client.id))
            for engine, share in fdinfo.busy_shares(before, client).items():
                busy[engine] = min(1.0, busy[engine] + share)
            memory.setdefault((container, address), Counter()).update(client.memory)
        self._clients, self._texts = clients, texts

        def doubt(container: Container, address: str) -> str | None:
            if any(len(pods[address, each.id]) > 1 for each in files[container, address]):
                return "another pod has one of its GPU files open too"
            if any(card.address == address for card in asleep):
                return "the GPU is suspended, so its figures may be old"
            return None

        return [
            Use(
                *key,
                dict(engines[key]),
                dict(memory[key]),
                shared_vram=tuple(filter(None, map(_shared_vram, files[key]))),
                doubt=doubt(*key),
            )
            for key in sorted(engines)
        ]

    def _open_nodes(self, processes: Processes) -> Iterator[tuple[Container, str, str]]:
        """Each descriptor that a container has on a GPU: the node's name, and its fdinfo's path."""
        for pid, container in processes:
            process = f"{self._host.prefix}/proc/{pid}"
            try:
                for descriptor in os.listdir(f"{process}/fd"):
                    with contextlib.suppress(FileNotFoundError):
                        target = os.readlink(f"{process}/fd/{descriptor}")
                        if "/dev/dri/" in target or "/dev/accel/" in target:
                            node = os.path.basename(target)
                            yield container, node, f"{process}/fdinfo/{descriptor}"
            except PermissionError:
                self._problem.warn(
                    "some processes are hidden: usage needs SYS_PTRACE and DAC_READ_SEARCH"
                )
            except OSError:  # The process has exited.
                continue
