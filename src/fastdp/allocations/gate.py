"""The one check that Allocate and Prepare both pass. It reads no file and calls no server."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from fastdp.allocations import replay
from fastdp.allocations.resolve import follow
from fastdp.health.counters import Counters
from fastdp.inventory.capabilities import ValidatesRequests
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot, Wait
from fastdp.inventory.terms import Allocation, Holder, Origin, Share
from fastdp.model import Error, explain, is_lost

SETTLE = 2.0
"""Seconds after a reply within which the kubelet's records show it."""


class Refused(Error):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause  # unknown, unhealthy, withheld or other.


class Grant:
    """Counts as held while its reply is being made, and until the records have had time to show it.

    Make the reply in a `with` block.
    """

    def __init__(self, holder: Holder, items: Sequence[Item]) -> None:
        self.holder, self.items, self.until = holder, items, math.inf

    def __enter__(self) -> Sequence[Item]:
        return self.items

    def __exit__(self, failure: object, *_: object) -> None:
        self.until = monotonic() + (0 if failure else SETTLE)

    def allocations(self) -> Iterator[Allocation]:
        asked = set(self.holder.ids)
        for item in self.items:
            yield Allocation(self.holder, item.terms, tuple(sorted(asked.intersection(item.ids))))


class Gate:
    """It shares the reconciler's lock, so no plan can miss a grant that an earlier plan allowed."""

    def __init__(
        self,
        lock: threading.RLock,
        snapshot: Callable[[], Snapshot],
        counters: Counters,
        on_grant: Callable[[], object],
        on_start: Callable[[Sequence[Allocation]], object],
    ) -> None:
        """`snapshot` and `on_start` are called with the lock held, as the last two methods are."""
        self._lock, self._snapshot, self._counters = lock, snapshot, counters
        self._on_grant, self._on_start, self._grants = on_grant, on_start, dict[object, Grant]()

    def admit(self, plugin: str, ids: Sequence[str], share: Share | None = None) -> Grant:
        """Checks and records in one step. `share` says what a claim wants. Raises Refused."""
        holder, item = Holder("", plugin, tuple(ids), share=share), None
        with self._lock:
            snapshot = self._snapshot()
            known, found = snapshot.placement.by_id(plugin), {}
            try:
                for each in ids:
                    item = known.get(each)
                    if not item:
                        raise _unknown(plugin, each, snapshot)
                    _check(holder, each, item, snapshot)
                    found[item.unit.key] = item
                items = snapshot.placement.in_order(found.values())
                if item and isinstance(item.kind, ValidatesRequests):
                    item.kind.validate_request(item.resource, ids)
            except Error as error:
                refusal = error if isinstance(error, Refused) else Refused("other", str(error))
                resources = [item.resource] if item else snapshot.placement.plugins.get(plugin, [])
                for resource in resources[:1]:
                    self._counters.count(resource.name, "refusal", refusal.cause)
                raise refusal from None
            grant = Grant(holder, items)
            self._grants[plugin, frozenset(ids), share and share.uid] = grant
        self._on_grant()
        return grant

    def admit_start(self, plugin: str, ids: Sequence[str]) -> Sequence[Allocation]:
        """Checks that a container's IDs still lead to GPUs that it may use. Raises Refused."""
        with self._lock:
            snapshot = self._snapshot()
            holders = self._holders(plugin, frozenset(ids), snapshot)
            for held in holders:
                if reason := replay.objection(held, snapshot):
                    self._counters.count(plugin, "refusal", "other")
                    if held[0].terms.kind in snapshot.failed:
                        raise Refused("other", "its GPU's driver does not answer")
                    raise Refused("other", f"{reason}; delete the pod to get a new allocation")
            if holders:
                self._on_start(found := [each for held in holders for each in held])
                return found
        # No record shows the container, so it passes only if a new one would.
        with self.admit(plugin, ids) as items:
            return list(Grant(Holder("", plugin, tuple(ids)), items).allocations())

    def has_granted(self, plugin: str) -> bool:
        """Whether the records may still lack a grant. A snapshot lacks it until the next plan."""
        with self._lock:
            return any(each.holder.plugin == plugin for each in self._grants.values())

    def _holders(
        self, plugin: str, ids: frozenset[str], snapshot: Snapshot
    ) -> list[list[Allocation]]:
        """The records may still show an ended pod with these IDs, so a new grant comes first."""
        if grant := self._grants.get((plugin, ids, None)):
            return [
                [
                    each._replace(
                        terms=follow(each.terms, snapshot.placement),
                        origin=Origin(each.terms.parts, ""),
                    )
                    for each in grant.allocations()
                ]
            ]
        by_holder = defaultdict(list)
        for each in snapshot.every_allocation():
            if each.terms.plugin == plugin and ids == set(each.holder.ids):
                by_holder[each.holder.key].append(each)
        return list(by_holder.values())

    def pending(self) -> list[Allocation]:
        return [each for grant in self._grants.values() for each in grant.allocations()]

    def forget_before(self, read_at: float) -> bool:
        """Drops the grants that a reading from then shows. Returns whether there were any."""
        earlier = self._grants
        self._grants = {key: grant for key, grant in earlier.items() if read_at <= grant.until}
        return len(self._grants) < len(earlier)


def _unknown(plugin: str, name: str, snapshot: Snapshot) -> Refused:
    if any(row.is_held and name in row.ids for row in snapshot.lists.get(plugin, ())):
        return Refused("withheld", f"{name} is withheld: it was listed only for its last holder")
    return Refused("unknown", f"unknown device ID {name!r}")


def _check(asker: Holder, name: str, item: Item, snapshot: Snapshot) -> None:
    faults, share = snapshot.faults.get(item.unit.key), asker.share
    # An administrator may look at a GPU that is ailing or in use.
    only_looks = share and not share.part
    if faults and (not only_looks or is_lost(faults)):
        raise Refused("unhealthy", f"{name} is unhealthy: {explain(faults)}")
    if only_looks:
        return
    # The kubelet never gives one ID to two pods, but only we can keep two claims apart.
    if share:
        for other in _overlapping(name, item, snapshot):
            if rival := _rival(share, other):
                claim = f"{rival.namespace}/{rival.claim} ({rival.uid})"
                raise Refused("other", f"{name} is still held by the claim {claim}")
    if (wait := snapshot.withheld.get(item.unit.key)) and not _ends(wait, asker):
        raise Refused("withheld", f"{name} is withheld: {wait.reason}")


def _overlapping(name: str, item: Item, snapshot: Snapshot) -> list[Allocation]:
    hardware, held = item.unit.hardware, snapshot.allocations
    if hardware.cut:
        return [each for each in snapshot.every_allocation() if each.terms.parts & item.terms.parts]
    same = [each for each in held.get(item.unit.key, ()) if name in each.ids]
    return [*same, *held.get(hardware.cut_from or "", ())]


def _rival(share: Share, other: Allocation) -> Share | None:
    its = other.holder.share
    if not (its and its.part and other.is_recorded):
        return None
    return None if its.uid in ("", share.uid) or (share.is_shared and its.is_shared) else its


def _ends(wait: Wait, asker: Holder) -> bool:
    """Whether the request itself shows that the holders in its way are gone, or are the asker."""

    def is_replaced(other: Allocation) -> bool:
        ours, its = asker.share, other.holder.share
        if ours and its:
            return not its.uid and (its.namespace, its.claim) == (ours.namespace, ours.claim)
        return other.terms.plugin == asker.plugin and set(other.ids) <= set(asker.ids)

    return not wait.reservations and all(map(is_replaced, wait.allocations))
