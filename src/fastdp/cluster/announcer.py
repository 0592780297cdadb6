"""Turns the journal's changes into Events, on the node and on the pods that hold each device."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from fastdp.allocations.holders import Holders
from fastdp.allocations.offer import Offer
from fastdp.cluster.events import MAX_KEPT, Event
from fastdp.health.changelog import Change
from fastdp.model import Error, Fault, explain, is_lost
from fastdp.runtime.periodic import Periodic


class Announcer:
    """It asks who holds a device at once, since the answer may differ after an API outage."""

    def __init__(
        self,
        record: Callable[[Event], None],
        offers: Callable[[], Sequence[Offer]],
        holders: Holders,
    ) -> None:
        self._record, self._offers, self._holders = record, offers, holders
        self._news: deque[tuple[Change, list[Event]]] = deque(maxlen=MAX_KEPT)
        self._lost: dict[str, tuple[Fault, ...]] = {}  # Those that have left the list, by key.
        # The gap merges a burst, since the kubelet limits the calls to its pod resources.
        self.worker = Periodic("announce changes", self._announce, 3600, 0.2)

    def note(self, change: Change) -> None:
        key = change.item.unit.key
        if change.after is None and is_lost(change.before or ()):
            self._lost[key] = change.before or ()
            return
        if change.before is None:
            change = change._replace(before=self._lost.pop(key, ()))
        if events := list(_events(change)):
            self._news.append((change, events))
            self.worker.wake()

    def _announce(self) -> None:
        if not (news := [self._news.popleft() for _ in range(len(self._news))]):
            return
        with contextlib.suppress(Error):  # The node gets its Events even so.
            self._holders.refresh()
        offers = {offer.name: offer for offer in self._offers()}
        # During an update, the instance in charge speaks for both.
        silent = {name for name, offer in offers.items() if offer.defers()}
        withdrawn = [change.item for change, _ in news if change.after is None]
        shares = {name: offer.shares(withdrawn) for name, offer in offers.items()}
        for (item, _, _), events in news:
            if (resource := item.resource.name) not in silent:
                pods = self._holders.pods_on(item, shares.get(resource))
                for event in events:
                    for pod in (None, *pods):
                        self._record(event._replace(pod=pod))


def _events(change: Change) -> Iterator[Event]:
    device = f"{change.item.unit} of {change.item.resource.name}"
    if change.after is None:
        yield Event("Normal", "DeviceWithdrawn", f"{device} is no longer offered")
        return
    (old_faults, old_cordons), (faults, cordons) = _split(change.before or ()), _split(change.after)
    if faults and faults != old_faults:
        yield Event("Warning", "DeviceUnhealthy", f"{device} is unhealthy: {faults}")
    elif old_faults and not faults:
        yield Event("Normal", "DeviceRecovered", f"{device} has recovered from: {old_faults}")
    if cordons and cordons != old_cordons:
        yield Event("Normal", "DeviceCordoned", f"{device} is {cordons}")
    elif old_cordons and not cordons:
        yield Event("Normal", "DeviceUncordoned", f"{device} is no longer cordoned")


def _split(faults: Sequence[Fault]) -> tuple[str, str]:
    """The reasons of the real faults, and those of the cordons."""
    return (
        explain(fault for fault in faults if fault.check != "cordon"),
        explain(fault for fault in faults if fault.check == "cordon"),
    )
