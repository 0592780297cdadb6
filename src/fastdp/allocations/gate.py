"""The one check that Allocate and Prepare both pass. It reads no file and calls no server."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from fastdp.health.counters import Counters
from fastdp.inventory.capabilities import ValidatesRequests
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot, Wait
from fastdp.inventory.terms import Allocation, Holder, Share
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
        lock: threading.Lock,
        snapshot: Callable[[], Snapshot],
        counters: Counters,
        on_grant: Callable[[], object],
    ) -> None:
        """`snapshot` is called with the lock held, as `pending` and `forget_before` must be."""
        self._lock, self._snapshot, self._counters = lock, snapshot, counters
        self._on_grant, self._grants = on_grant, dict[object, Grant]()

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
            grant = self._grants[plugin, holder.ids, share and share.uid] = Grant(holder, items)
        self._on_grant()
        return grant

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
        for other in snapshot.allocations.get(item.unit.key, ()):
            if rival := _rival(share, name, other):
                claim = f"{rival.namespace}/{rival.claim} ({rival.uid})"
                raise Refused("other", f"{name} is still held by the claim {claim}")
    if (wait := snapshot.withheld.get(item.unit.key)) and not _ends(wait, asker):
        raise Refused("withheld", f"{name} is withheld: {wait.reason}")


def _rival(share: Share, name: str, other: Allocation) -> Share | None:
    its = other.holder.share
    if not (its and its.part and other.is_recorded and name in other.ids):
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
