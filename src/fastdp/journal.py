"""Logs and counts each change of an inventory, a moment after the kubelet has heard of it."""

import logging
import queue
import time

from fastdp.inventory import EMPTY, HEAD_START, Inventory, Snapshot
from fastdp.model import explain
from fastdp.tally import Tally

log = logging.getLogger(__name__)


class Journal:
    def __init__(self) -> None:
        self._changes: queue.SimpleQueue[tuple[str, Tally, Snapshot] | None] = queue.SimpleQueue()

    def follow(self, resource: str, inventory: Inventory, tally: Tally) -> None:
        inventory.subscribe(lambda snapshot: self._changes.put((resource, tally, snapshot)))

    def run(self) -> None:
        logged: dict[str, Snapshot] = {}
        rested = False
        while change := self._changes.get():
            if not rested:
                time.sleep(HEAD_START)
            resource, tally, snapshot = change
            _log_change(resource, tally, logged.get(resource, EMPTY), snapshot)
            logged[resource] = snapshot
            rested = not self._changes.empty()

    def stop(self) -> None:
        self._changes.put(None)


def _log_change(resource: str, tally: Tally, old: Snapshot, new: Snapshot) -> None:
    before = {device.name: device for device in old.devices}
    for device in new.devices:
        was = before.pop(device.name, None)
        if not was:
            log.info("%s: offering %s", resource, device)
        faults, old_faults = new.faults.get(device.name), old.faults.get(device.name)
        if was and bool(faults) != bool(old_faults):
            tally.count("transition", device.name, "unhealthy" if faults else "healthy")
        if faults and faults != old_faults:
            log.warning("%s: %s is unhealthy: %s", resource, device, explain(faults))
        elif old_faults and not faults:
            log.info("%s: %s is healthy again", resource, device)
    for device in before.values():
        tally.forget(device.name)
        log.info("%s: no longer offering %s", resource, device)
