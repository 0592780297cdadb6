"""The one owner of the node's state. Sources tell it what they see, and it publishes snapshots."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from fastdp.allocations.gate import Gate
from fastdp.allocations.withhold import paths_of
from fastdp.daemon.plan import Observed, plan
from fastdp.health.counters import Counters
from fastdp.health.table import FaultTable, Step
from fastdp.host import Host, boot_id
from fastdp.host.devscan import Losses
from fastdp.inventory.kind import Kind
from fastdp.inventory.scan import Scan
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.streams import Streams
from fastdp.inventory.terms import Allocation, Origin
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Readings
from fastdp.model import Faults
from fastdp.runtime.latency import HEAD_START, event_time
from fastdp.settings import Resource


class Reconciler:
    """Thread-safe. Nothing here waits for a disk, a sensor or a server.

    Taking a device away is quick, and is done by the thread that heard of the fault. All else goes
    through `plan`, in the reconciler's thread or in a reader's that gets there first.
    """

    def __init__(
        self, host: Host, remembered: Snapshot, counters: Counters, on_grant: Callable[[], object]
    ) -> None:
        self._host, self._snapshot = host, remembered
        self._observed = Observed(boot_id=boot_id(host))
        self._sources: Sequence[Source] | None = None  # None until it has been configured.
        self._changed_at: float | None = None  # When the oldest change that is not planned came.
        self._lock, self._wake, self._stopped = threading.RLock(), threading.Event(), False
        self._followers: list[Callable[[Snapshot], object]] = []
        self._news: deque[tuple[float, Snapshot]] = deque()  # With the time to tell the followers.
        self.streams = Streams()
        self.gate = Gate(self._lock, self._settle, counters, on_grant, self._started)

    def snapshot(self) -> Snapshot:
        """It shows all that has been observed so far."""
        with self._lock:
            return self._settle()

    def follow(self, follower: Callable[[Snapshot], object]) -> None:
        """It gets every snapshot, a moment after the kubelet's streams do, and must not block."""
        self._followers.append(follower)

    def follow_devices(self, follower: Callable[[Snapshot], object]) -> None:
        """Like `follow`, but it does not get those in which only the holders have changed."""
        last = Snapshot()

        def filtered(snapshot: Snapshot) -> None:
            nonlocal last
            earlier, last = last, snapshot
            if not snapshot.offers_the_same_as(earlier):
                follower(snapshot)

        self.follow(filtered)

    def configure(self, resources: Sequence[Resource], sources: Sequence["Source"]) -> None:
        with self._lock:
            self._sources = sources
            self._note(configured=resources)

    def observe(self, **facts: Any) -> None:
        """Takes fields of `Observed`. With none, it looks at the sources' scans again."""
        with self._lock:
            self._note(**facts)

    def set_faults(self, origin: str, faults: Faults) -> None:
        with self._lock:
            causes = {**self._observed.causes, origin: faults}
            if origin == "health" and all(f.loses_work for each in faults.values() for f in each):
                self._observed = self._observed._replace(causes=causes)
                self._publish_faults(origin, faults)
            elif causes != self._observed.causes:  # It needs a plan, to spare the holders.
                self._note(causes=causes)

    def condemn(self, key: str, add_fault: Step, listen: Step) -> None:
        """The kubelet hears first, and no other snapshot comes before the one with the fault."""
        with self._lock:
            plugin = self._snapshot.placement.alone.get(key)
            if plugin and self.streams.send_loss(plugin, (key,)):
                listen()
            add_fault()

    def lose(
        self, source: "Source", key: str, reason: str, more: Callable[[], Iterable[Losses]] = tuple
    ) -> None:
        """The kubelet hears first. GPUs fail in groups, so one snapshot follows for all of them."""
        if key not in source.present:
            return
        with self._lock:
            is_active, lost = source in (self._sources or ()), {key: reason}
            plugin = is_active and self._snapshot.placement.alone.get(key)
            if plugin and self.streams.send_loss(plugin, lost):
                for later in more():
                    keys = source.present.intersection(later).difference(lost)
                    self.streams.send_loss(plugin, keys)  # Other lists go with the snapshot.
                    lost |= {each: later[each] for each in keys}
            source.mark_lost(lost)
            if is_active and source.scan.kind.is_hardware:
                earlier = self._snapshot.causes.get("scan", {})
                self._publish_faults("scan", {**earlier, **source.scan.lost})
            elif is_active:
                self._note()
                self._settle()

    def unlist(self, key: str) -> None:
        """Drops a lost unit from the lists now, rather than when its time is up."""
        with self._lock:
            for source in self._sources or ():
                source.unlist(key)
            self._note()

    def run(self) -> None:
        while not self._stopped:
            self._wake.wait(self._news[0][0] - time.monotonic() if self._news else None)
            self._wake.clear()
            if self._changed_at is not None:
                self.snapshot()
            while self._news and self._news[0][0] <= time.monotonic():
                _, snapshot = self._news.popleft()
                for follower in self._followers:
                    follower(snapshot)

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _note(self, **facts: Any) -> None:
        self._observed = self._observed._replace(**facts)
        self._changed_at = self._changed_at or event_time()
        self._wake.set()

    def _started(self, held: Sequence[Allocation]) -> None:
        """A container that has started on a GPU is at home there, whichever it was given."""

        def at_home(each: Allocation) -> Allocation:
            return each._replace(origin=Origin(each.terms.parts, self._observed.boot_id))

        if moved := [each for each in held if each.is_recorded and each != at_home(each)]:
            allocations = {
                key: [at_home(each) if each in moved else each for each in of_one]
                for key, of_one in self._snapshot.allocations.items()
            }
            self._snapshot = self._snapshot._replace(allocations=allocations)
            self._note()

    def _settle(self) -> Snapshot:
        while self._changed_at is not None and self._sources is not None:
            terms = {each.terms for each in self._snapshot.every_allocation()}
            held = {path for each in terms for path in paths_of(each)}
            observed = self._observed._replace(
                scans=[source.scan for source in self._sources],
                grants=self.gate.pending(),
                existing={path for path in held if os.path.exists(self._host.local_path(path))},
                unix_time=time.time(),
                time=time.monotonic(),
            )
            self._publish(plan(observed, self._snapshot), self._changed_at)
            # That plan may have needed these grants to learn the terms of new holders.
            if not self.gate.forget_before(observed.reading.began):
                self._changed_at = None
        return self._snapshot

    def _publish_faults(self, origin: str, faults: Faults) -> None:
        if self._snapshot.causes:  # Otherwise there has been no plan yet.
            causes = {**self._snapshot.causes, origin: faults}
            self._publish(self._snapshot.with_causes(causes), event_time())

    def _publish(self, snapshot: Snapshot, caused_at: float) -> None:
        self._snapshot = snapshot = snapshot._replace(caused_at=caused_at)
        self.streams.send(snapshot)
        self._news.append((time.monotonic() + HEAD_START, snapshot))
        if len(self._news) == 1:
            self._wake.set()


class Source:
    """The Reporter that one of a kind's threads is given."""

    def __init__(
        self, kind: Kind, reconciler: Reconciler, faults: FaultTable, *, is_alone: bool
    ) -> None:
        self.scan, self.present = Scan(kind, is_pending=kind.is_hardware), set[str]()
        self.is_alone = is_alone
        self._reconciler, self._faults = reconciler, faults
        self.lose = partial(reconciler.lose, self)  # A method would add to the latency.
        self.amend, self.condemn = faults.amend, faults.condemn

    def report(
        self, units: Sequence[Unit], readings: Mapping[str, Readings] = {}, *, failed: bool = False
    ) -> float:
        earlier, scan = self.scan, self.scan.finding(units, now := time.time())
        scan = scan._replace(has_failed=True) if failed else scan
        if scan.kind.is_hardware:  # This comes first, so a new unit is listed with its faults.
            self._faults.track(scan)
            for unit in (unit for unit in units if unit.key in readings):
                self._faults.record(unit, readings[unit.key])
        if scan != earlier:
            self.scan, self.present = scan, {unit.key for unit in scan.units} - scan.lost.keys()
            self._reconciler.observe()
        return scan.next_expiry - now

    def follow(self, follower: Callable[[Snapshot], object]) -> Callable[[], Snapshot]:
        self._reconciler.follow_devices(follower)
        return self._reconciler.snapshot

    def unlist(self, key: str) -> None:
        if key in (scan := self.scan).lost:
            units = tuple(unit for unit in scan.units if unit.key != key)
            self.scan = scan._replace(
                units=units, lost={k: f for k, f in scan.lost.items() if k != key}
            )

    def mark_lost(self, reasons: Losses) -> None:
        self.scan = self.scan.losing(reasons)
        self.present.difference_update(reasons)
