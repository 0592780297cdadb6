"""Finds each container's processes, and has the kinds sample their use of GPUs."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fastdp.host import Host
from fastdp.host.files import peek
from fastdp.host.rota import Rota
from fastdp.model import Container, Error, Sample, Use

# The last part of a container's cgroup holds its ID, whatever the version, driver and runtime.
_CONTAINER_ID = re.compile(r"(?<!conmon)[-/:]([0-9a-f]{64})(?:\.scope)?(?:/|$)", re.MULTILINE)
# The kubelet links each container's log here. Nothing else names a container without API access.
_LOG_LINK = re.compile(r"([^_]+)_([^_]+)_(.+?)-([0-9a-f]{64})\.log")


Measure = Callable[[Sequence[tuple[int, Container]]], Iterable[Use]]


class Sampler:
    def __init__(
        self, host: Host, measure: Measure, on_sample: Callable[[Sample], object] | None = None
    ) -> None:
        """`on_sample` may end pods, so with it no sample rests on an earlier look."""
        self.uses: Sequence[Use] = ()
        self._host, self._measure, self._on_sample = host, measure, on_sample
        self._proc = f"{host.prefix}/proc"
        self._ids = Rota[tuple[int, int], list[str]](
            lambda process: self._ids_in_cgroups(process[0]), is_thorough=bool(on_sample)
        )

    def sample(self) -> None:
        sample = Sample(time.monotonic(), (), {})
        try:
            sample = self._read(sample.time)
        finally:  # A failed look is an empty sample, so that nothing goes by an older one.
            self.uses = sample.uses
            if self._on_sample:
                self._on_sample(sample)

    def _read(self, started: float) -> Sample:
        try:
            containers = self.containers()
            with os.scandir(self._proc) as entries:
                # A process that reuses a pid has another inode, and so counts as new.
                living = {(int(e.name), e.inode()) for e in entries if e.name.isdecimal()}
        except OSError as error:
            raise Error(f"{error.filename}: {error.strerror}") from None
        processes, ids = [], defaultdict(set)
        for (pid, _), named in self._ids.round(living).items():
            for each in named:
                if container := containers.get(each):
                    processes.append((pid, container))
                    ids[container].add(each)
                    break
        return Sample(started, list(self._measure(sorted(processes))), dict(ids))

    def containers(self) -> dict[str, Container]:
        links = map(_LOG_LINK.fullmatch, os.listdir(f"{self._host.prefix}/var/log/containers"))
        return {link[4]: Container(link[2], link[1], link[3]) for link in links if link}

    def container_of(self, pid: int, containers: dict[str, Container]) -> Container | None:
        return next(filter(None, map(containers.get, self._ids_in_cgroups(pid))), None)

    def _ids_in_cgroups(self, pid: int) -> list[str]:
        cgroups = peek(f"{self._proc}/{pid}/cgroup", 16384).decode(errors="replace")
        return _CONTAINER_ID.findall(cgroups)
