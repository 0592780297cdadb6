"""Starts the daemon, and brings its parts into line with each set of resources."""

import time
from collections.abc import Callable, Sequence

from fastdp.daemon import plan
from fastdp.daemon.advice import Advisor
from fastdp.daemon.auditor import Auditor
from fastdp.daemon.core import Core
from fastdp.daemon.features import Features
from fastdp.daemon.hostfiles import HostFiles
from fastdp.daemon.servers import Server
from fastdp.daemon.sources import Sources
from fastdp.deviceplugin.server import ResourceServer
from fastdp.inventory.terms import is_driver
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor, Worker
from fastdp.runtime.watchdog import Watched, unwatched
from fastdp.settings import Config, Resource

_FIRST_LIST = 0.02  # Seconds before other workers start, so that they do not slow registration.


def run(config: Config, on_started: Callable[[], None] = lambda: None) -> None:
    """Serves the configured resources until a signal comes."""

    def start_up() -> None:
        starting = Watched("starting up")
        starting.begin()
        _Daemon(config, supervisor).start()
        on_started()
        starting.end()

    with Supervisor() as supervisor:
        supervisor.run(start_up)


class _Daemon:
    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self._unready: Callable[[], list[str]] = lambda: ["starting"]
        if port := config.observe.probe_port:  # This comes first, since the state disk may hang.
            from fastdp.daemon.listeners import open_probes

            open_probes(port, supervisor, lambda: self._unready())
        self._core = core = Core(config, supervisor, self._make_server)
        self._features = Features(core)
        self._unready = self._features.unready
        self._auditor = Auditor(config, core.servers.audits)
        self._sources = Sources(core.kinds, core.reconciler, core.health.table, supervisor)

    def start(self) -> None:
        core = self._core
        if core.config.files:
            from fastdp.daemon.reload import Reloader  # The default daemon does without PyYAML.

            reloader = Reloader(core, self._features, self._apply)
        else:
            self._apply(core.config.resources)
        servers = Periodic("serve the kubelet", core.servers.sync, 3600)
        advisor = Advisor(core.config, core.snapshot, core.notices, core.roster)
        workers: dict[str, Worker] = {"records": core.reader, "servers": servers}
        workers |= {"advice": advisor.worker, "audit": self._auditor.worker}
        core.reconciler.follow(servers.wake)
        core.reconciler.follow(advisor.note)
        core.servers.make()  # Each one knows whether another instance owns its files.
        for name, keeper in HostFiles(core).workers.items():
            workers[name] = keeper
            core.reconciler.follow_devices(keeper.wake)
        self._features.before_offering()
        core.servers.sync()
        time.sleep(_FIRST_LIST)
        for name, worker in {**workers, "reconciler": core.reconciler}.items():
            core.supervisor.start(name, worker)
        if core.config.files:
            core.supervisor.start("config", reloader.worker)
        self._features.start()
        # This comes last, so that a refusal to start is the only line that we print.
        if any(kind.is_hardware for kind in core.snapshot().placement.resources.values()):
            core.health.wedges.warn_if_unwritable()

    def _apply(self, resources: Sequence[Resource]) -> None:
        """Valid resources always apply. On Error, nothing has changed."""
        core = self._core
        sources = self._sources.prepare(resources)
        plan.validate(
            [(each.scan.kind, each.scan.units) for each, _ in sources.values()], resources
        )
        core.health.prepare(resources)
        with unwatched():  # The first plan must know of every holder, and of other instances.
            core.records.refresh(ask=False)
        core.reconciler.configure(resources, [source for source, _ in sources.values()])
        self._sources.switch_to(sources)

    def _make_server(self, plugin: str) -> Server:
        core = self._core
        if is_driver(plugin):
            return self._features.driver(plugin)
        kubelet, on_stranger = core.config.kubelet, self._auditor.note_stranger
        return ResourceServer(plugin, core.state, kubelet, core.supervisor, on_stranger)
