"""Turns each change of a device into Events, on the node and on the pods that hold the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from fastdp.cluster.events import MAX_KEPT, Event
from fastdp.health.changelog import Change, State
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import pods_of
from fastdp.model import Fault, explain, is_lost
from fastdp.runtime.periodic import Periodic


class Announcer:
    """It asks who holds a device at once, since the answer may differ after an API outage."""

    def __init__(
        self,
        record: Callable[[Event], None],
        refreshed: Callable[[], Snapshot],
        defers: Callable[[str], bool],
    ) -> None:
        self._record, self._refreshed, self._defers = record, refreshed, defers
        self._news: deque[tuple[Item, list[Event]]] = deque(maxlen=MAX_KEPT)
        self._lost: dict[str, State] = {}  # Those that have left the list, by key.
        # The gap merges a burst, since the kubelet limits the calls to its pod resources.
        self.worker = Periodic("announce changes", self._announce, 3600, 0.2)

    def note(self, change: Change) -> None:
        item, before, after = change
        if before and not after and is_lost(before.faults):
            self._lost[item.unit.key] = before
        elif events := list(_events(item, before or self._lost.pop(item.unit.key, State()), after)):
            self._news.append((item, events))
            self.worker.wake()

    def _announce(self) -> None:
        if not (news := [self._news.popleft() for _ in range(len(self._news))]):
            return
        snapshot = self._refreshed()
        # During an update, the instance in charge speaks for both.
        silent = set(filter(self._defers, {item.terms.plugin for item, _ in news}))
        for item, events in (each for each in news if each[0].terms.plugin not in silent):
            wait = snapshot.withheld.get(item.unit.key)
            held = [
                *snapshot.allocations.get(item.unit.key, ()),
                *(wait.allocations if wait else ()),
            ]
            pods = [pod for pod in pods_of(held) if pod.namespace]
            for event in events:
                for pod in (None, *pods):
                    self._record(event._replace(pod=pod))


def _events(item: Item, before: State, after: State | None) -> Iterator[Event]:
    device = f"{item.unit} of {item.resource.name}"
    if after is None:
        yield Event("Normal", "DeviceWithdrawn", f"{device} is no longer offered")
        return
    (old_faults, old_cordons), (faults, cordons) = _split(before.faults), _split(after.faults)
    # Healing has Events of its own, and a repair makes the device vanish for a moment.
    if any(fault.check == "heal" for fault in (*before.faults, *after.faults)):
        faults = old_faults
    if faults and faults != old_faults:
        yield Event("Warning", "DeviceUnhealthy", f"{device} is unhealthy: {faults}")
    elif old_faults and not faults:
        yield Event("Normal", "DeviceRecovered", f"{device} has recovered from: {old_faults}")
    if cordons and cordons != old_cordons:
        yield Event("Normal", "DeviceCordoned", f"{device} is {cordons}")
    elif old_cordons and not cordons:
        yield Event("Normal", "DeviceUncordoned", f"{device} is no longer cordoned")
    if after.withheld and after.withheld != before.withheld:
        yield Event("Normal", "DeviceWithheld", f"{device} is withheld: {after.withheld}")
    elif before.withheld and not after.withheld:
        yield Event("Normal", "DeviceOffered", f"{device} is no longer withheld")


def _split(faults: Sequence[Fault]) -> tuple[str, str]:
    """The reasons of the real faults, and those of the cordons."""
    return (
        explain(fault for fault in faults if fault.check != "cordon"),
        explain(fault for fault in faults if fault.check == "cordon"),
    )
