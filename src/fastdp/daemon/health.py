"""Wires the sources of faults to the reconciler: events, sensors, cordons and extra nodes."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

from fastdp.health.cordons import Cordons
from fastdp.health.poller import Poller
from fastdp.health.table import FaultTable, Step
from fastdp.health.wedges import Wedges
from fastdp.host.follow import Follower
from fastdp.host.statefile import Writer
from fastdp.model import Faults
from fastdp.runtime.calls import Calls
from fastdp.runtime.supervisor import Supervisor, Worker
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config, Resource


class Health:
    def __init__(
        self,
        config: Config,
        set_faults: Callable[[str, Faults], None],
        on_condemned: Callable[[str, Step, Step], None],
        writer: Writer,
        supervisor: Supervisor,
    ) -> None:
        self._config, self._set_faults, self._supervisor = config, set_faults, supervisor
        self.wedges, work = Wedges(config.state_dir, config.host, writer), threading.Event()
        self.table = FaultTable(
            config.health,
            self.wedges,
            on_faults=partial(set_faults, "health"),
            on_work=work.set,
            on_condemned=on_condemned,
        )
        self._poller = supervisor.start("health", Poller(self.table, config.health.period, work))
        self._extras: Worker | None = None
        self._extra_nodes: set[str] = set()
        self._cordons = None if "cordon" in config.health.disabled else Cordons(config.state_dir)
        self._reading = threading.Lock()  # An older reading must not replace a newer one.
        # A frozen disk blocks writes but not reads, so the reader of cordons never waits for one.
        self._writes = Calls(timeout=0)
        if config.state_dir:
            with unwatched():
                follower = Follower(self._stored_paths, self._read_stored, restart_helps=False)
            supervisor.start("stored faults", follower)

    def read_cordons(self) -> None:
        with self._reading:
            cordons = self._cordons.read() if self._cordons else {}
            self._set_faults("cordon", {name: (fault,) for name, fault in cordons.items()})

    def prepare(self, resources: Sequence[Resource]) -> None:
        """Looks at whatever these resources add, so that their first lists have its faults."""
        self._poller.poll()
        # Nodes stay watched when an edit drops them, since the old config serves a moment longer.
        nodes = self._extra_nodes | {n.host_path for each in resources for n in each.extra.nodes}
        if nodes != self._extra_nodes and "extra" not in self._config.health.disabled:
            from fastdp.health.extras import ExtraNodes

            if self._extras:
                self._supervisor.stop(self._extras)
            self._extra_nodes, extras = nodes, ExtraNodes(nodes, self._config.host)
            follower = Follower(extras.paths, lambda: self._set_faults("extra", extras.read()))
            self._extras = self._supervisor.start("extra nodes", follower)

    def _stored_paths(self) -> list[str]:
        return [self.wedges.folder, *(self._cordons.paths() if self._cordons else ())]

    def _read_stored(self) -> None:
        self.read_cordons()
        self.table.recall_late()
        if self._cordons and not os.path.isdir(self._cordons.folder):
            self._writes.start("cordons", self._cordons.make_folder)
