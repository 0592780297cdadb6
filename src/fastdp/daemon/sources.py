"""Keeps one thread running for each batch of resources that a kind scans."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdp import kinds
from fastdp.health.board import Board
from fastdp.health.feed import Feed
from fastdp.health.table import FaultTable
from fastdp.inventory.kind import Kind
from fastdp.inventory.placement import Found
from fastdp.inventory.roster import Roster
from fastdp.runtime.supervisor import Supervisor, Worker
from fastdp.settings import Config, Resource

Batch = tuple[Kind, tuple[Resource, ...]]


class Source(NamedTuple):
    roster: Roster
    worker: Worker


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
        names = [*also, *(n for r in resources for n in (r.kind, *self[r.kind].sits_on))]
        return [
            (self[name], batch)
            for name in dict.fromkeys(names)
            for batch in self[name].batches([r for r in resources if r.kind == name])
        ]


class Sources:
    def __init__(
        self, kinds: Kinds, board: Board, ledger: FaultTable, supervisor: Supervisor
    ) -> None:
        self._kinds, self._board, self._ledger, self._supervisor = kinds, board, ledger, supervisor
        self.running: dict[Batch, Source] = {}

    def prepare(self, resources: Sequence[Resource]) -> dict[Batch, Source]:
        """The sources that the resources need. A new one has scanned once, but is not running."""
        # Hardware stays watched when its last resource goes, or its uevents would be missed.
        hardware = [kind.name for kind, _ in self.running if kind.is_hardware]
        batches = self._kinds.batches(resources, also=hardware)
        return {batch: self.running.get(batch) or self._source(*batch) for batch in batches}

    def switch_to(self, sources: dict[Batch, Source]) -> None:
        for batch in self.running.keys() - sources.keys():
            self._supervisor.stop(self.running[batch].worker)
        for batch in sources.keys() - self.running.keys():
            self._supervisor.start(batch[0].name, sources[batch].worker)
        self.running = sources

    def _source(self, kind: Kind, resources: Sequence[Resource]) -> Source:
        feed = Feed(kind, self._board, self._ledger)
        return Source(feed.roster, kind.watch(resources, feed))


def found_by(sources: dict[Batch, Source]) -> Found:
    return [(source.roster.kind, source.roster.units) for source in sources.values()]
