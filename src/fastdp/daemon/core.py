"""The parts that every daemon has. The optional features are built around them."""

import time
from collections.abc import Callable

from fastdp.allocations.edits import Editor
from fastdp.allocations.gate import SETTLE
from fastdp.allocations.prepared import PreparedClaims
from fastdp.allocations.record import AllocationFiles
from fastdp.allocations.state import NodeState
from fastdp.daemon.health import Health
from fastdp.daemon.reconciler import Reconciler
from fastdp.daemon.servers import Server, Servers
from fastdp.daemon.sources import Kinds
from fastdp.health.changelog import ChangeLog
from fastdp.health.counters import Counters
from fastdp.health.notices import Notices
from fastdp.health.roster import Roster
from fastdp.host import statefile
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Holder
from fastdp.kubelet.records import Records
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Supervisor
from fastdp.runtime.watchdog import unwatched
from fastdp.settings import Config

_BATCH = 0.5  # Seconds from a grant to the next reading, since the kubelet limits their rate.
_POLL = 1.0  # Seconds between readings while something waits for a pod to end.


class Core:
    def __init__(
        self, config: Config, supervisor: Supervisor, make_server: Callable[[str], Server]
    ) -> None:
        self.config, self.supervisor, self.kinds = config, supervisor, Kinds(config)
        self.counters, self.writer = Counters(), supervisor.start("state", statefile.Writer())
        self.reader = Periodic("find out who holds what", self._read, config.check_period, _BATCH)
        record = AllocationFiles(config.state_dir, self.writer)
        with unwatched():
            statefile.check_folders(config.state_dir)
            remembered = record.load(until=time.monotonic() + SETTLE)
        self.reconciler = reconciler = Reconciler(
            config.host, remembered, self.counters, on_grant=self.reader.wake
        )
        self.snapshot, self._waiting = reconciler.snapshot, set[object]()
        self.notices = Notices()
        self.state = NodeState(
            self.snapshot,
            reconciler.streams,
            reconciler.gate,
            Editor(config, self.snapshot),
            self.counters,
            self.notices,
            on_registered=self.reader.wake,  # Whoever had our names may have granted until now.
        )
        self.servers = Servers(self.snapshot, make_server)
        self.claims = PreparedClaims(config.state_dir, lambda new: reconciler.observe(claims=new))
        self.records = Records(
            config,
            self.claims,
            _holders(remembered),
            on_reading=lambda reading: reconciler.observe(reading=reading),
            resend=self.servers.resend,
            resized=record.resized,
        )
        self.health = Health(
            config, reconciler.set_faults, reconciler.condemn, self.writer, supervisor
        )
        self.changes, self.roster = ChangeLog(self.counters), Roster(config.state_dir, self.writer)
        reconciler.follow_devices(self.roster.note)
        for follower in (self.changes.note, record.save, self._hurry):
            reconciler.follow(follower)
        reconciler.follow_devices(self.reader.wake)  # Another instance may have a new GPU too.

    def refreshed(self) -> Snapshot:
        """The snapshot, after a new look at who holds what. It may wait for the kubelet."""
        self.records.refresh()
        return self.snapshot()

    def _read(self) -> float | None:
        self.records.refresh(insist=bool(self._waiting))
        snapshot = self.snapshot()
        if snapshot.waits_for_pods():
            return _POLL
        # Only the records have a container's reply, so they should soon replace each grant.
        return None if all(each.is_recorded for each in snapshot.every_allocation()) else SETTLE

    def _hurry(self, snapshot: Snapshot) -> None:
        earlier, self._waiting = self._waiting, snapshot.waits_for_pods()
        if self._waiting - earlier:
            self.reader.hurry()


def _holders(remembered: Snapshot) -> list[Holder]:
    """One for each key, although a container with several devices has several allocations."""
    holders: dict[str, Holder] = {}
    for holder, terms, ids, *_ in remembered.every_allocation():
        if not terms.is_dra:
            earlier = holders.get(holder.key, holder).ids
            holders[holder.key] = holder._replace(ids=tuple(sorted({*earlier, *ids})))
    return list(holders.values())
