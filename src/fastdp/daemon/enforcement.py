"""Wires the means that --enforce lists, and reports on all of them together."""

import contextlib
import time
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING

from fastdp.allocations.shares import Eviction, Status, Tenant
from fastdp.daemon.core import Core
from fastdp.model import Sample
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.supervisor import Worker

if TYPE_CHECKING:
    from fastdp.dra.driver import Driver
    from fastdp.enforce.limits import Limiter
    from fastdp.enforce.offences import Offence

_LIMIT_PERIOD = 1.0  # Seconds for which a limit that something else has reset can stay so.
_KEPT_EVICTIONS = 20


class Enforcer:
    def __init__(self, core: Core, drivers: Callable[[], Sequence["Driver"]]) -> None:
        self._core, self._drivers, means = core, drivers, core.config.enforce.means
        self.workers: dict[str, Worker] = {}
        self._statuses: list[Callable[[Tenant], Status]] = []
        self._evictions: list[Eviction] = []  # Replaced, never changed in place.
        self.limiter = self._limit() if "limit" in means else None
        self.on_sample = self._evict() if "evict" in means else None

    def status(self, tenant: Tenant) -> Status:
        statuses = [status(tenant) for status in self._statuses]
        return Status(
            tuple(means for each in statuses for means in each.by),
            tuple(note for each in statuses for note in each.notes),
        )

    def evictions(self) -> Sequence[Eviction]:
        return self._evictions

    def _limit(self) -> "Limiter":
        from fastdp.enforce.dmem import Cgroups
        from fastdp.enforce.limits import Claims, Limiter
        from fastdp.host.follow import Follower

        def refresh_pods(live: Set[str]) -> None:
            for each in self._drivers():
                each.reservations.refresh(live, limiter.bar_joined)

        def stale() -> set[str]:
            return set().union(*(each.reservations.stale for each in self._drivers()))

        def joined() -> set[str]:
            return set().union(*(each.reservations.joined for each in self._drivers()))

        def on_barred() -> None:
            for each in self._drivers():
                each.check_specs()

        cgroups, means = Cgroups(self._core.config.host.cgroups), self._core.config.enforce.means
        limiter: Limiter = Limiter(
            cgroups,
            self._core.snapshot,
            Claims(refresh_pods, stale, joined, on_barred),
            has_fallback="evict" in means,
        )
        # These are two threads, so that a slow API server holds up no limit that we know already.
        keeper = Periodic("set memory limits", limiter.apply, _LIMIT_PERIOD)
        finder = Periodic("find pods that share a claim", limiter.find_new_pods, _LIMIT_PERIOD)

        def parents() -> list[str]:
            with contextlib.suppress(OSError):
                return list(map(str, cgroups.pod_parents()))
            return []

        def wake() -> None:
            keeper.wake()
            finder.wake()

        self.workers |= {"limits": keeper, "joiners": finder, "cgroups": Follower(parents, wake)}
        self._statuses.append(limiter.status)
        return limiter

    def _evict(self) -> Callable[[Sample], None]:
        from fastdp.cluster.api import Api
        from fastdp.cluster.pods import Pods
        from fastdp.enforce.evictor import Evictor
        from fastdp.enforce.monitor import Monitor
        from fastdp.host.locks import Locks

        core, config = self._core, self._core.config
        period = config.observe.sample_period
        max_age, compute = 2 * period + 3, "compute" in config.enforce.means
        pods = Pods(Api(config.cluster.kubeconfig), config.cluster.node)
        locks = Locks(config.state_dir, "evict-v1", "--enforce evict")
        monitor = Monitor(
            core.snapshot,
            core.refreshed,
            core.servers.defers,
            locks,
            compute=compute,
            max_gap=max_age,
        )
        evictor = Evictor(monitor, pods, self._evicted, grace=config.enforce.grace, max_age=max_age)
        worker = self.workers["evictions"] = Periodic("evict pods", evictor.act, max_age)
        self._statuses.append(evictor.status)

        def on_sample(sample: Sample) -> None:
            monitor.take(sample)
            worker.wake()

        return on_sample

    def _evicted(self, offence: "Offence") -> None:
        latest = Eviction(offence.tenant, offence.of, time.time())
        self._evictions = [*self._evictions, latest][-_KEPT_EVICTIONS:]
        for item in self._core.snapshot().placement.items:
            if item.unit.name == latest.tenant.device:
                self._core.counters.count(item.resource.name, "eviction", item.unit.name, latest.of)
