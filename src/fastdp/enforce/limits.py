"""`--enforce limit`: keeps each pod's dmem.max at the memory that its claims hold."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from fastdp.allocations.shares import Status, Tenant, memory_of, part_of
from fastdp.enforce.dmem import Cgroups
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation, Share
from fastdp.inventory.unit import Unit
from fastdp.model import Error, Pod

log = logging.getLogger(__name__)

_UNSEEN = Status(notes=("no limit: no cgroup with a share of a GPU was found for the pod",))
_MAY_HOLD_MORE = Status(notes=("no limit yet: the API server does not say which claims it has",))
_UNCONFIRMED = Status(notes=("limit unconfirmed: the API server does not say who has its claim",))


class Claims(NamedTuple):
    """What the DRA drivers know of who uses the prepared claims. Claims go by their UIDs."""

    refresh: Callable[[Set[str]], object]
    """Takes the UIDs of the node's pods, and asks the API server which claims they have joined."""
    stale: Callable[[], Set[str]]  # Those for which it did not say.
    joined: Callable[[], Set[str]]  # Those that have a pod whose UID is not known yet.
    on_barred: Callable[[], object]  # Is called when `Limiter.barred` changes.


class _Pass(NamedTuple):
    statuses: dict[Tenant, Status]
    unlimited: dict[str, str]  # Why a pod of the claim lacks a limit that it could have.
    impossible: dict[str, str]  # Why the claim's GPU can have none.


class Limiter:
    """Thread-safe. A status says "limit" only if the latest pass read that limit back."""

    def __init__(
        self,
        cgroups: Cgroups,
        snapshot: Callable[[], Snapshot],
        claims: Claims,
        *,
        has_fallback: bool,
    ) -> None:
        """With `has_fallback`, another means holds the pods of a GPU that can have no limit."""
        self._cgroups, self._snapshot, self._claims = cgroups, snapshot, claims
        self._has_fallback, self._barred = has_fallback, frozenset[str]()
        self._lock = threading.Lock()
        self._statuses: dict[Tenant, Status] = {}
        self._held: dict[tuple[str, str], dict[str, Allocation]] = {}  # By pod UID and device.
        self._inherited: dict[Path, dict[str, int]] = {}  # A pod's limits when we first saw it.
        self._problems: set[str] = set()
        self._refreshed_for: set[str] = set()

    def status(self, tenant: Tenant) -> Status:
        return self._statuses.get(tenant, _UNSEEN)

    def barred(self) -> Set[str]:
        return self._barred

    def bar_joined(self) -> None:
        with self._lock:
            self._bar(self._barred)

    def apply(self) -> None:
        """Sets every limit that is missing or wrong. It makes no call to the API server."""
        with self._lock:
            result, joined = _Pass({}, {}, {}), self._claims.joined()
            try:
                problems = set(self._apply(result))
            finally:
                self._statuses = result.statuses
            self._bar(result.unlimited.keys() | joined)
            for problem in sorted(problems - self._problems):
                log.warning("--enforce limit: %s", problem)
            self._problems = problems

    def confirm(self, claim: str, pods: Set[str]) -> None:
        with self._lock:
            result = _Pass({}, {}, {})
            list(self._apply(result, claim, pods))
            self._statuses = self._statuses | result.statuses
            if (why := result.impossible.get(claim)) and not self._has_fallback:
                raise Error(
                    f"it can have no limit: {why}; add `evict` to --enforce to run it anyway"
                )
            if why := result.unlimited.get(claim):
                raise Error(f"its limit cannot be set: {why}")
            self._bar(self._barred - {claim})

    def find_new_pods(self) -> None:
        """The kubelet does not call us for a pod that joins a prepared claim, so we have to ask."""
        claims = {
            each.holder.key for each in self._snapshot().every_allocation() if each.terms.is_dra
        }
        if not (claims and self._cgroups.regions()):
            return
        pods = self._cgroups.pods().keys()
        if (present := {*claims, *pods}) != self._refreshed_for:
            try:
                self._claims.refresh(pods)
            finally:  # The claims that could be read still count.
                self.apply()
        self._refreshed_for = present

    def _bar(self, claims: Set[str]) -> None:
        earlier, self._barred = self._barred, frozenset({*claims, *self._claims.joined()})
        if self._barred != earlier:
            self._claims.on_barred()

    def _apply(self, result: _Pass, claim: str = "", only: Set[str] | None = None) -> Iterator[str]:
        """Fills in the result, and yields what the operator should know.

        At a Prepare, `claim` and its pods in `only` are all that count, and are known in full.
        """
        regions, snapshot = self._cgroups.regions(), self._snapshot()
        stale = set() if claim else self._claims.stale()
        cgroups, statuses = self._cgroups.pods() if regions else {}, result.statuses
        self._held = {key: held for key, held in self._held.items() if key[0] in cgroups}
        self._inherited = {p: self._inherited[p] for p in self._inherited.keys() & cgroups.values()}
        # Only a device that is offered as one can be shared.
        items = [item for item in snapshot.placement.items if item.unit.hardware.dra_name]
        divided = {key for item in items for key in item.unit.on}
        for item in items:
            allocations = snapshot.allocations.get(item.unit.key, ())
            if item.terms.setup:  # Its kind sets the limits.
                statuses |= {tenant: Status() for _, tenant in _by_pod(allocations, only)}
                continue
            unsure = [s for a in allocations if (s := a.holder.share) and s.uid in stale]
            own = regions.get(item.unit.address or "", {})
            if obstacle := _obstacle(item.unit, divided, own):
                yield f"shares of {item.unit} get no limit: {obstacle}"
            if claim and _needs_a_limit([a for a in allocations if claim in _uids([a])], item):
                if obstacle:
                    result.impossible[claim] = obstacle
                elif cgroups.keys().isdisjoint(only or ()):
                    result.unlimited[claim] = "none of its pods has a cgroup; check --cgroup-root"
            for (uid, tenant), held in _by_pod(allocations, only).items():
                if obstacle:
                    statuses[tenant] = Status(notes=(f"no limit: {obstacle}",))
                elif uid in cgroups and self._may_hold_more(uid, tenant, unsure):
                    statuses[tenant] = _MAY_HOLD_MORE
                    result.unlimited.update(dict.fromkeys(_uids(held), _MAY_HOLD_MORE.notes[0]))
                elif uid in cgroups:
                    is_stale = any(each.holder.share in unsure for each in held)
                    try:
                        status = self._limit(cgroups[uid], self._remember(uid, held), item, own)
                        statuses.setdefault(tenant, _UNCONFIRMED if is_stale else status)
                    except Error as error:
                        statuses[tenant] = Status(notes=(f"no limit: {error}",))
                        if _needs_a_limit(held, item):
                            result.unlimited.update(dict.fromkeys(_uids(held), str(error)))
                        yield f"{tenant} has no limit: {error}"
                elif not cgroups:
                    yield "no pod has a cgroup: check --cgroup-root and cgroupsPerQOS"

    def _may_hold_more(self, uid: str, tenant: Tenant, unsure: Sequence[Share]) -> bool:
        """Whether a new pod may have joined a claim unseen. Too low a limit would break it."""
        return (uid, tenant.device) not in self._held and any(
            share.namespace == tenant.namespace and uid not in dict(share.pods) for share in unsure
        )

    def _remember(self, uid: str, shares: Sequence[Allocation]) -> list[Allocation]:
        """A pod keeps its claims for life, so a record that we fail to read lowers no limit."""
        held = self._held.setdefault((uid, shares[0].terms.device), {})
        held.update({share.holder.key: share for share in shares})
        return list(held.values())

    def _limit(
        self, cgroup: Path, shares: Sequence[Allocation], item: Item, regions: Mapping[str, int]
    ) -> Status:
        capacity = sum(regions.values())
        vram = item.facts().memory or capacity
        size = memory_of(shares, vram) or vram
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


def _uids(allocations: Sequence[Allocation]) -> set[str]:
    return {each.holder.share.uid for each in allocations if each.holder.share}


def _needs_a_limit(held: Sequence[Allocation], item: Item) -> bool:
    """Whether they add up to less than all of the device's memory, and none is an admin's."""
    if not (held and all(each.part for each in held)):
        return False
    vram = item.facts().memory
    return (memory_of(held, vram) or vram) < vram if vram else round(part_of(held), 6) < 1


def _by_pod(
    allocations: Sequence[Allocation], only: Set[str] | None
) -> dict[tuple[str, Tenant], list[Allocation]]:
    found = defaultdict(list)
    for each in allocations:
        for uid, pod in _pods(each):
            if only is None or uid in only:
                found[uid, Tenant(*pod, each.terms.device)].append(each)
    return found


def _pods(allocation: Allocation) -> list[tuple[str, Pod]]:
    """Those of a prepared claim, each with its UID."""
    share = allocation.is_recorded and allocation.holder.share
    return [(uid, Pod(share.namespace, name)) for uid, name in share.pods] if share else []


def _obstacle(unit: Unit, divided: Set[str], regions: Mapping[str, int]) -> str | None:
    if not regions:
        return "the kernel or driver has no dmem region for it"
    if unit.hardware.cut_from or unit.key in divided:
        return "its dmem region also covers the other parts of its GPU"
    return None
