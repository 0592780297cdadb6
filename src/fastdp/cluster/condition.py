"""The Node condition that sums up the health of all devices."""

import time
from collections.abc import Callable, Sequence

from fastdp.allocations.offer import Offer
from fastdp.cluster.api import Api, Json
from fastdp.cluster.events import MAX_MESSAGE, timestamp
from fastdp.model import explain
from fastdp.runtime.text import one_line

TYPE = "DevicesUnhealthy"
HEARTBEAT = 300.0  # Seconds. An older heartbeat shows that no fastdp keeps the condition.
_STANDBY_PERIOD = 1.0  # Seconds. Nothing wakes the worker when the other instance goes.


def summarize(offers: Sequence[Offer]) -> Json:
    """A cordon is someone's decision, so it is named but does not make the condition true."""
    snapshots = [offer.inventory.snapshot for offer in offers]
    devices = [(i.unit, s.faults.get(i.unit.name, ())) for s in snapshots for i in s.items]
    addresses = {unit.address for unit, _ in devices}
    missing = [unit for offer in offers for unit in offer.counters.history.missing.values()]
    faulty = [f"{unit}: missing" for unit in missing if unit.address not in addresses]
    cordoned: list[str] = []
    for unit, faults in devices:
        if faults:
            only_cordoned = all(fault.check == "cordon" for fault in faults)
            (cordoned if only_cordoned else faulty).append(f"{unit}: {explain(faults)}")
    healthy = sum(not faults for _, faults in devices)
    counts = f"{healthy} healthy, {len(faulty)} unhealthy, {len(cordoned)} cordoned"
    return {
        "status": str(bool(faulty)),
        "reason": "DeviceFault" if faulty else "DeviceCordoned" if cordoned else "DevicesHealthy",
        "message": one_line(". ".join([counts, *faulty, *cordoned]))[:MAX_MESSAGE],
    }


class Condition:
    def __init__(self, api: Api, node: str, offers: Callable[[], Sequence[Offer]]) -> None:
        self._api, self._node, self._offers = api, node, offers

    def sync(self) -> float:
        """Returns the seconds until it must run again."""
        if not _is_in_charge(self._offers()):
            return _STANDBY_PERIOD
        path, now = f"/api/v1/nodes/{self._node}", time.time()
        conditions = self._api.get(path).get("status", {}).get("conditions", ())
        old: Json = next((each for each in conditions if each["type"] == TYPE), {})
        new = summarize(self._offers())
        is_fresh = old.get("lastHeartbeatTime", "") > timestamp(now - HEARTBEAT / 2)
        if is_fresh and new.items() <= old.items():
            return HEARTBEAT / 2
        since = old.get("lastTransitionTime") if old.get("status") == new["status"] else None
        times = {"lastHeartbeatTime": timestamp(now), "lastTransitionTime": since or timestamp(now)}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self._node},
            "status": {"conditions": [{"type": TYPE, **new, **times}]},
        }
        self._api.send("PATCH", f"{path}/status", node, fieldManager="fastdp", force="true")
        return HEARTBEAT


def _is_in_charge(offers: Sequence[Offer]) -> bool:
    """An update that stalls can leave each of two instances with some of the resources.

    The one that writes must serve a resource, and see the devices of those that it does not serve.
    """
    deferred = [offer for offer in offers if offer.defers()]
    serves = any(offer.listening for offer in offers if offer not in deferred)
    return not deferred or (serves and all(offer.inventory.snapshot.items for offer in deferred))
