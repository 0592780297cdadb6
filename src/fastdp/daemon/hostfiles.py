"""Keeps the host files that replies name, CDI specs and by-path links, in line with the snapshot.

The kubelet replays old replies, so those files must follow the hardware for as long as a pod lives.
"""

import contextlib
from time import monotonic

from fastdp.allocations.replay import uses_spec
from fastdp.daemon.core import Core
from fastdp.host.follow import RESCAN_PERIOD
from fastdp.inventory.capabilities import KeepsFiles
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error, is_lost
from fastdp.runtime.periodic import Periodic


class HostFiles:
    """Specs and links have a worker each, since they are on different disks."""

    def __init__(self, core: Core) -> None:
        self._core, self._drop_at = core, monotonic() + core.config.check_period
        period = min(RESCAN_PERIOD, core.config.check_period)
        self.workers: dict[str, Periodic] = {}
        if core.config.cdi or _held_through_cdi(core.snapshot()):
            self.workers["specs"] = Periodic("write CDI specs", self._keep_specs, period)
            with contextlib.suppress(Error):  # The worker tries again.
                self._keep_specs()
        if core.config.bypath == "links":
            self.workers["links"] = Periodic("write files", self._keep_links, period)

    def _keep_specs(self) -> None:
        core, snapshot = self._core, self._core.snapshot()
        wanted = snapshot.lists.keys() if core.config.cdi else _held_through_cdi(snapshot)
        ours = (
            name for name in sorted(wanted & snapshot.lists.keys()) if not core.servers.defers(name)
        )
        if failed := [name for name in ours if not core.state.editor.spec(name).sync()]:
            raise Error(f"the CDI spec of {failed[0]} is not written")

    def _keep_links(self) -> None:
        core, snapshot, failures = self._core, self._core.snapshot(), []
        if drops := monotonic() >= self._drop_at:
            self._drop_at = monotonic() + core.config.check_period
        pairs = {(r.name, name) for name, each in snapshot.placement.plugins.items() for r in each}
        held = (each.terms for each in snapshot.every_allocation())
        served = {*snapshot.lists, *snapshot.drivers}
        pairs.update((terms.resource, terms.plugin) for terms in held if terms.plugin in served)
        for resource, plugin in sorted(pairs):
            try:
                if not core.servers.defers(plugin):
                    # Unless the kubelet calls us, another instance may be handing them out.
                    self._keep(snapshot, resource, drops and core.servers.is_listening(plugin))
            except (Error, OSError) as failure:  # The other resources still need their turn.
                failures.append(failure)
        if failures:
            raise failures[0]

    def _keep(self, snapshot: Snapshot, resource: str, drops: bool) -> None:
        for kind, units in snapshot.placement.found:
            if isinstance(kind, KeepsFiles):
                present = [unit for unit in units if not is_lost(snapshot.faults.get(unit.key, ()))]
                kind.keep_files(resource, present)
                if drops:
                    kind.drop_files(resource, self._core.records.mounted)


def _held_through_cdi(snapshot: Snapshot) -> set[str]:
    return {each.holder.plugin for each in snapshot.every_allocation() if uses_spec(each.holder)}
