"""Samples how hard each container works each GPU."""

import contextlib
import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import psutil

from fastdp.config import Host
from fastdp.devscan import Card
from fastdp.files import peek
from fastdp.health.sensors import is_asleep
from fastdp.logs import Complaint
from fastdp.model import Container, Error
from fastdp.observe import fdinfo

log = logging.getLogger(__name__)

# The last part of a container's cgroup holds its ID, whatever the version, driver and runtime.
_CONTAINER_ID = re.compile(r"(?<!conmon)[-/:]([0-9a-f]{64})(?:\.scope)?(?:/|$)", re.MULTILINE)
# The kubelet links each container's log here. Nothing else names a container without API access.
_LOG_LINK = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{64})\.log")


class Use(NamedTuple):
    container: Container
    address: str
    engines: dict[str, float]  # busy share, 0 to 1
    memory: dict[str, int]  # bytes, by region


class Sampler:
    def __init__(self, host: Host, cards: Callable[[], Sequence[Card]]) -> None:
        self.uses: Sequence[Use] = ()
        self._host, self._cards = host, cards
        self._proc = psutil.PROCFS_PATH = f"{host.prefix}/proc"
        self._clients: dict[tuple[str, str], fdinfo.Client] = {}
        self._texts: dict[str, str] = {}  # by fdinfo path
        self._complaint = Complaint(log)

    def sample(self) -> None:
        try:
            containers, pids = self.containers(), psutil.pids()
        except OSError as error:
            self.uses = ()
            raise Error(f"{error.filename}: {error.strerror}") from None
        except IndexError:  # psutil's, on finding no process at all
            containers, pids = {}, []
        cards = {node.name: card for card in self._cards() for node in card.nodes}
        # On xe, reading fdinfo wakes the GPU. While that sleeps, the last text is still true.
        asleep = {card for card in cards.values() if is_asleep(self._host.sys + card.devpath)}
        clients, texts = {}, {}
        engines: dict[tuple[Container, str], defaultdict[str, float]] = {}
        memory: dict[tuple[Container, str], Counter[str]] = {}
        for container, node, path in self._open_nodes(pids, containers):
            card = cards.get(node)
            text = texts[path] = self._texts.get(path, "") if card in asleep else _read(path)
            client = fdinfo.parse(text, time.monotonic_ns())
            address = client and (client.address or (card and card.address))
            if not client or not address or (address, client.id) in clients:
                continue
            clients[address, client.id] = client
            busy = engines.setdefault((container, address), defaultdict(float))
            before = self._clients.get((address, client.id))
            for engine, share in fdinfo.busy_shares(before, client).items():
                busy[engine] = min(1.0, busy[engine] + share)
            memory.setdefault((container, address), Counter()).update(client.memory)
        self._clients, self._texts = clients, texts
        self.uses = [Use(*key, dict(engines[key]), dict(memory[key])) for key in sorted(engines)]

    def containers(self) -> dict[str, Container]:
        links = map(_LOG_LINK.fullmatch, os.listdir(f"{self._host.prefix}/var/log/containers"))
        return {link[4]: Container(link[2], link[1], link[3]) for link in links if link}

    def container_of(self, pid: int, containers: dict[str, Container]) -> Container | None:
        ids = _CONTAINER_ID.findall(_read(f"{self._proc}/{pid}/cgroup"))
        return next((containers[each] for each in ids if each in containers), None)

    def _open_nodes(
        self, pids: list[int], containers: dict[str, Container]
    ) -> Iterator[tuple[Container, str, str]]:
        """Each descriptor that a container has on a GPU: the node's name, and its fdinfo's path."""
        for pid in pids:
            process = f"{self._proc}/{pid}"
            if not (container := self.container_of(pid, containers)):
                continue
            try:
                for descriptor in os.listdir(f"{process}/fd"):
                    with contextlib.suppress(FileNotFoundError):
                        target = os.readlink(f"{process}/fd/{descriptor}")
                        if "/dev/dri/" in target or "/dev/accel/" in target:
                            yield (
                                container,
                                os.path.basename(target),
                                f"{process}/fdinfo/{descriptor}",
                            )
            except PermissionError:
                self._complaint.make(
                    "some processes are hidden: usage needs SYS_PTRACE and DAC_READ_SEARCH"
                )
            except OSError:  # it has exited
                continue


def _read(path: str) -> str:
    return peek(path, 16384).decode(errors="replace")
