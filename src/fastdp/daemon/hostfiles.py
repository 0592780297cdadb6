"""Keeps the host files that replies name, CDI specs and by-path links, in line with the snapshot.

The kubelet replays old replies, so those files must follow the hardware for as long as a pod lives.
"""

import contextlib
from time import monotonic

from fastdp.daemon.core import Core
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.inventory.capabilities import KeepsFiles
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error, is_lost
from fastdp.parsing.names import cdi_class
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.watchdog import unwatched


class HostFiles:
    """Its constructor writes them once, since they must be right before the kubelet connects."""

    def __init__(self, core: Core) -> None:
        self._core, self._drop_at = core, monotonic() + core.config.check_period
        period = min(RESCAN_PERIOD, core.config.check_period)
        self.worker = Periodic("write files", self._sync, period)
        with unwatched(), contextlib.suppress(Error, OSError):  # The worker tries again.
            self._sync()

    def _sync(self) -> None:
        core, snapshot, failures = self._core, self._core.snapshot(), []
        if drops := monotonic() >= self._drop_at:
            self._drop_at = monotonic() + core.config.check_period
        plugins = {each.name: core.config.plugin(each) for each in snapshot.placement.resources}
        held = (each.terms for each in snapshot.every_allocation())
        served = {*snapshot.lists, *snapshot.drivers}
        pairs = {*plugins.items(), *((t.resource, t.plugin) for t in held if t.plugin in served)}
        for resource, plugin in sorted(pairs):
            try:
                if not core.servers.defers(plugin):
                    # Unless the kubelet calls us, another instance may be handing them out.
                    self._keep(
                        snapshot, resource, plugin, drops and core.servers.is_listening(plugin)
                    )
            except (Error, OSError) as failure:  # The other resources still need their turn.
                failures.append(failure)
        if failures:
            raise failures[0]

    def _keep(self, snapshot: Snapshot, resource: str, plugin: str, drops: bool) -> None:
        has_spec = self._core.config.cdi or resource in held_through_cdi(snapshot)
        is_written = (
            resource != plugin or not has_spec or self._core.state.editor.spec(resource).sync()
        )
        for kind, units in snapshot.placement.found:
            if isinstance(kind, KeepsFiles):
                present = [unit for unit in units if not is_lost(snapshot.faults.get(unit.key, ()))]
                kind.keep_files(resource, present)
                if drops:
                    kind.drop_files(resource, self._core.records.mounted)
        if not is_written:
            raise Error(f"the CDI spec of {resource} is not written")


def held_through_cdi(snapshot: Snapshot) -> set[str]:
    """The resources with a pod whose reply names our spec, although --cdi may be off by now."""
    holders = (each.holder for each in snapshot.every_allocation())
    return {h.plugin for h in holders if f"fastdp/{cdi_class(h.plugin)}" in h.mentions}
