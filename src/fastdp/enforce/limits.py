"""`--enforce limit`: keeps each pod's dmem.max at the memory that its claims hold."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from fastdp.allocations.offer import Offer
from fastdp.allocations.shares import Status, Tenant, memory_of_shares
from fastdp.enforce.dmem import Cgroups
from fastdp.inventory.kind import Item
from fastdp.inventory.unit import Unit
from fastdp.model import Error, Share

log = logging.getLogger(__name__)

_UNSEEN = Status(notes=("no limit: no cgroup with a share of a GPU was found for the pod",))
_MAY_HOLD_MORE = Status(notes=("no limit yet: the API server does not say which claims it has",))
_UNCONFIRMED = Status(notes=("limit unconfirmed: the API server does not say who has its claim",))


class Limiter:
    """Thread-safe. A status says "limit" only if the latest pass read that limit back."""

    def __init__(
        self,
        cgroups: Cgroups,
        offers: Callable[[], Sequence[Offer]],
        refresh_pods: Callable[[], object],
    ) -> None:
        """`refresh_pods` asks the API server which pods each prepared claim is reserved for."""
        self._cgroups, self._offers, self._refresh_pods = cgroups, offers, refresh_pods
        self._lock = threading.Lock()
        self._statuses: dict[Tenant, Status] = {}
        self._held: dict[tuple[str, str], dict[object, Share]] = {}  # By pod UID and device.
        self._inherited: dict[Path, dict[str, int]] = {}  # A pod's limits when we first saw it.
        self._problems: set[str] = set()
        self._refreshed_for: set[object] = set()

    def status(self, tenant: Tenant) -> Status:
        return self._statuses.get(tenant, _UNSEEN)

    def apply(self) -> None:
        """Sets every limit that is missing or wrong. It makes no call to the API server."""
        with self._lock:
            statuses: dict[Tenant, Status] = {}
            try:
                problems = set(self._apply(statuses))
            finally:
                self._statuses = statuses
            for problem in sorted(problems - self._problems):
                log.warning("--enforce limit: %s", problem)
            self._problems = problems

    def apply_to(self, pods: Set[str]) -> None:
        """The same for the pods with these UIDs only. The next full pass reports any problem."""
        with self._lock:
            statuses: dict[Tenant, Status] = {}
            list(self._apply(statuses, pods))
            self._statuses = self._statuses | statuses

    def find_new_pods(self) -> None:
        """The kubelet does not call us for a pod that joins a prepared claim, so we have to ask."""
        claims = {share.key for offer in self._offers() for share in offer.shares() or ()}
        if not (claims and self._cgroups.regions()):
            return
        present: set[object] = {*claims, *self._cgroups.pods()}
        if present - self._refreshed_for:
            try:
                self._refresh_pods()
            finally:  # The claims that could be read still count.
                self.apply()
        self._refreshed_for = present

    def _apply(self, statuses: dict[Tenant, Status], only: Set[str] | None = None) -> Iterator[str]:
        """Fills in the statuses, and yields what the operator should know."""
        regions, offers = self._cgroups.regions(), self._offers()
        cgroups = self._cgroups.pods() if regions else {}
        self._held = {key: held for key, held in self._held.items() if key[0] in cgroups}
        self._inherited = {p: self._inherited[p] for p in self._inherited.keys() & cgroups.values()}
        units = (item.unit for offer in offers for item in offer.inventory.snapshot.items)
        divided = {key for unit in units if unit.hardware.dra_name for key in unit.on}
        for offer in offers:
            by_device = defaultdict(list)
            for share in offer.shares() or ():
                by_device[share.device].append(share)
            for item in offer.inventory.snapshot.items:
                if (
                    not item.unit.hardware.dra_name
                ):  # Only a device that is offered as one can be shared.
                    continue
                shares = by_device[item.unit.name]
                own = regions.get(item.unit.address or "", {})
                if obstacle := _obstacle(item.unit, divided, own):
                    yield f"shares of {item.unit} get no limit: {obstacle}"
                for (uid, tenant), held in _by_pod(shares, only).items():
                    if obstacle:
                        statuses[tenant] = Status(notes=(f"no limit: {obstacle}",))
                    elif uid in cgroups and self._may_hold_more(uid, tenant, shares):
                        statuses[tenant] = _MAY_HOLD_MORE
                    elif uid in cgroups:
                        is_stale = any(share.pods_are_stale for share in held)
                        try:
                            status = self._limit(cgroups[uid], self._remember(uid, held), item, own)
                            statuses.setdefault(tenant, _UNCONFIRMED if is_stale else status)
                        except Error as error:
                            statuses[tenant] = Status(notes=(f"no limit: {error}",))
                            yield f"{tenant} has no limit: {error}"
                    elif not cgroups:
                        yield "no pod has a cgroup: check --cgroup-root and cgroupsPerQOS"

    def _may_hold_more(self, uid: str, tenant: Tenant, shares: Sequence[Share]) -> bool:
        """Whether a new pod may have joined a claim unseen. Too low a limit would break it."""
        return (uid, tenant.device) not in self._held and any(
            share.pods_are_stale and uid not in dict(share.pods)
            for share in shares
            if share.namespace == tenant.namespace
        )

    def _remember(self, uid: str, shares: Sequence[Share]) -> list[Share]:
        """A pod keeps its claims for life, so a record that we fail to read lowers no limit."""
        held = self._held.setdefault((uid, shares[0].device), {})
        held.update({share.key: share for share in shares})
        return list(held.values())

    def _limit(
        self, cgroup: Path, shares: Sequence[Share], item: Item, regions: Mapping[str, int]
    ) -> Status:
        capacity = sum(regions.values())
        vram = item.facts().memory or capacity
        size = memory_of_shares(shares, vram) or vram
        if size >= vram or not all(share.part for share in shares):
            # An earlier claim of the same pod may have set a limit.
            self._cgroups.set_limits(cgroup, dict.fromkeys(regions))
            return Status(notes=("no limit: the pod holds all the memory, or has admin access",))
        # The kernel limits each region alone, so a GPU with two tiles has the share split.
        limits = {name: size * own // capacity for name, own in regions.items()}
        if cgroup not in self._inherited:
            self._inherited[cgroup] = self._cgroups.limits(cgroup)
        # An earlier instance may have read a record that is damaged now.
        higher = {r: old for r, old in self._inherited[cgroup].items() if old > limits.get(r, old)}
        self._cgroups.set_limits(cgroup, limits | higher)
        if higher:
            return Status(notes=("it keeps the higher limit that it had when fastdp started",))
        return Status(by=("limit",))


def _by_pod(
    shares: Sequence[Share], only: Set[str] | None
) -> dict[tuple[str, Tenant], list[Share]]:
    found = defaultdict(list)
    for share in shares:
        for uid, name in share.pods:
            if only is None or uid in only:
                found[uid, Tenant(share.namespace, name, share.device)].append(share)
    return found


def _obstacle(unit: Unit, divided: Set[str], regions: Mapping[str, int]) -> str | None:
    if not regions:
        return "the kernel or driver has no dmem region for it"
    if unit.hardware.cut_from or unit.key in divided:
        return "its dmem region also covers the other parts of its GPU"
    return None
