"""The Node condition that sums up the health of all devices."""

import time
from collections.abc import Callable
from typing import Protocol

from fastdp.cluster.api import Api, Json
from fastdp.cluster.events import MAX_MESSAGE, timestamp
from fastdp.health.roster import Roster
from fastdp.inventory.placement import Placement
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import explain
from fastdp.runtime.text import one_line

TYPE = "DevicesUnhealthy"
HEARTBEAT = 300.0  # Seconds. An older heartbeat shows that no fastdp keeps the condition.
STANDBY_PERIOD = 1.0  # Seconds. Nothing wakes the worker when the other instance goes.


class Servers(Protocol):
    def is_listening(self, plugin: str) -> bool: ...

    def defers(self, plugin: str) -> bool: ...


def summarize(snapshot: Snapshot, roster: Roster) -> Json:
    """A cordon is someone's decision, so it is named but does not make the condition true."""
    devices = [(item.unit, snapshot.faults_of(item)) for item in snapshot.placement.items]
    listed = {unit.key for unit, _ in devices}
    faulty = [f"{gpu}: missing" for gpu in roster.missing(snapshot) if gpu.key not in listed]
    faulty += map(str, roster.never_seen(snapshot))
    cordoned: list[str] = []
    for unit, faults in devices:
        if faults:
            only_cordoned = all(fault.check == "cordon" for fault in faults)
            (cordoned if only_cordoned else faulty).append(f"{unit}: {explain(faults)}")
    healthy = sum(not faults for _, faults in devices)
    counts = f"{healthy} healthy, {len(faulty)} unhealthy, {len(cordoned)} cordoned"
    reason = "DeviceFault" if faulty else "DeviceCordoned" if cordoned else "DevicesHealthy"
    # Only healing says so, since a fault may pass, and other tools may act on this reason.
    verdicts = (fault for each in snapshot.causes.get("heal", {}).values() for fault in each)
    needs_reboot = faulty and any(fault.cure == "reboot" for fault in verdicts)
    return {
        "status": str(bool(faulty)),
        "reason": "RebootRequired" if needs_reboot else reason,
        "message": one_line(". ".join([counts, *dict.fromkeys(faulty), *cordoned]))[:MAX_MESSAGE],
    }


class Condition:
    def __init__(
        self,
        api: Api,
        node: str,
        snapshot: Callable[[], Snapshot],
        roster: Roster,
        servers: Servers,
    ) -> None:
        self._api, self._node, self._servers = api, node, servers
        self._snapshot, self._roster, self._path = snapshot, roster, f"/api/v1/nodes/{node}"

    def wanted(self) -> Json | None:
        """None while another instance keeps the condition."""
        snapshot = self._snapshot()
        is_ours = _is_in_charge(snapshot.placement, self._servers)
        return summarize(snapshot, self._roster) if is_ours else None

    def sync(self) -> float:
        """Returns the seconds until it must run again."""
        if not self.wanted():
            return STANDBY_PERIOD
        old, new = self.stored(), summarize(self._snapshot(), self._roster)
        is_fresh = old.get("lastHeartbeatTime", "") > timestamp(time.time() - HEARTBEAT / 2)
        if is_fresh and new.items() <= old.items():
            return HEARTBEAT / 2
        self.write(old, new, "fastdp")
        return HEARTBEAT

    def stored(self) -> Json:
        conditions = self._api.get(self._path).get("status", {}).get("conditions", ())
        return next((each for each in conditions if each["type"] == TYPE), {})

    def write(self, old: Json, new: Json, manager: str, **metadata: object) -> None:
        now = timestamp(time.time())
        since = old.get("lastTransitionTime") if old.get("status") == new["status"] else None
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self._node, **metadata},
            "status": {"conditions": [{"type": TYPE, **new, **times}]},
        }
        self._api.send("PATCH", f"{self._path}/status", node, fieldManager=manager, force="true")


def _is_in_charge(placement: Placement, servers: Servers) -> bool:
    """An update that stalls can leave each of two instances with some of the resources.

    The one that writes must serve a resource, and see the devices of those that it does not serve.
    """
    deferred = set(filter(servers.defers, placement.plugins))
    serves = any(map(servers.is_listening, placement.plugins.keys() - deferred))
    return not deferred or (serves and all(map(placement.of_plugin, deferred)))
