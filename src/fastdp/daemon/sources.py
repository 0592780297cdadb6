"""Keeps one thread running for each batch of resources that a kind scans."""

from collections.abc import Sequence

from fastdp import kinds
from fastdp.daemon.reconciler import Reconciler, Source
from fastdp.health.table import FaultTable
from fastdp.inventory.kind import Kind
from fastdp.model import Error
from fastdp.runtime.supervisor import Supervisor, Worker
from fastdp.settings import MAX_RESOURCES, Config, Resource

Batch = tuple[Kind, tuple[Resource, ...]]
Running = dict[Batch, tuple[Source, Worker]]


class Kinds:
    """One instance of each kind, made when it is first needed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.loaded: dict[str, Kind] = {}  # Replaced, never changed in place.

    def __getitem__(self, name: str) -> Kind:
        if name not in self.loaded:
            self.loaded = {**self.loaded, name: kinds.load(name)(name, self._config)}
        return self.loaded[name]

    def batches(self, resources: Sequence[Resource], also: Sequence[str] = ()) -> list[Batch]:
        """What must be scanned to serve the resources, and the kinds named in `also`."""
        if len(resources) > MAX_RESOURCES:
            raise Error(f"{len(resources)} resources: the limit for one node is {MAX_RESOURCES}")
        names = [*also, *(n for r in resources for n in (r.kind, *self[r.kind].sits_on))]
        return [
            (self[name], batch)
            for name in dict.fromkeys(names)
            for batch in self[name].batches([r for r in resources if r.kind == name])
        ]


class Sources:
    def __init__(
        self, kinds: Kinds, reconciler: Reconciler, faults: FaultTable, supervisor: Supervisor
    ) -> None:
        self._kinds, self._reconciler, self._faults = kinds, reconciler, faults
        self._supervisor, self._running = supervisor, Running()

    def prepare(self, resources: Sequence[Resource]) -> Running:
        """The sources that the resources need. A new one has scanned once, but is not running."""
        # Hardware stays watched when its last resource goes, or its uevents would be missed.
        hardware = [kind.name for kind, _ in self._running if kind.is_hardware]
        batches = self._kinds.batches(resources, also=hardware)
        is_alone = len({resource.kind for resource in resources}) == 1
        return {each: self._running.get(each) or self._make(*each, is_alone) for each in batches}

    def switch_to(self, sources: Running) -> None:
        for batch in self._running.keys() - sources.keys():
            self._supervisor.stop(self._running[batch][1])
        for batch in sources.keys() - self._running.keys():
            self._supervisor.start(batch[0].name, sources[batch][1])
        self._running = sources

    def _make(
        self, kind: Kind, resources: Sequence[Resource], is_alone: bool
    ) -> tuple[Source, Worker]:
        source = Source(kind, self._reconciler, self._faults, is_alone=is_alone)
        return source, kind.watch(resources, source)
