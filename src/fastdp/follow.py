"""Reads something again whenever the files behind it change."""

import logging
from collections.abc import Callable, Iterable
from time import monotonic

from fastdp.devscan import CHANGED, DELETED
from fastdp.inventory import Inventory, Snapshot
from fastdp.logs import Complaint
from fastdp.model import Error
from fastdp.watch import Watcher

log = logging.getLogger(__name__)

RESCAN_PERIOD = 30.0
_SAVING = 0.1  # how long a file may look broken because an editor is midway through it
_ECHO = 0.05  # a refresh that writes to a watched file must not spin
_SENDING = 0.005  # how long a refresh waits, so that news of a loss goes out first


class Follower:
    """Calls `refresh` now, after each change to `paths()`, and every `period` seconds.

    The first call's Error or OSError is the caller's. Later ones are logged, and leave things as
    they were. `lose` hears the name of each deleted entry, ahead of the refresh.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]],
        refresh: Callable[[], object],
        period: float = RESCAN_PERIOD,
        lose: Callable[[str], object] | None = None,
    ) -> None:
        self._paths, self._refresh, self._period, self._lose = paths, refresh, period, lose
        self._watcher = Watcher()
        self._watched: list[str] = []
        self._stopped = False
        self._read()

    def run(self) -> None:
        complaint = Complaint(log)
        failure: str | None = None
        read_at = monotonic()
        due = read_at + self._period
        while not self._stopped:
            event = self._watcher.wait(_SAVING if failure else due - monotonic())
            if self._stopped:
                break
            if event and event[0] == DELETED and self._lose:
                self._lose(event[1])
                due = min(due, monotonic() + _SENDING)
            elif event and event[0] == CHANGED and monotonic() < read_at + _ECHO:
                failure, due = None, read_at + _ECHO
            elif failure and not event:
                complaint.make(f"{failure}; keeping the last good state")
                failure = None
            else:
                self._watcher.drain()
                failure, read_at = self._try_read(complaint), monotonic()
                due = read_at + self._period
        self._watcher.close()

    def stop(self) -> None:
        self._stopped = True
        self._watcher.wake()

    def _try_read(self, complaint: Complaint) -> str | None:
        try:
            self._read()
        except (Error, OSError) as error:
            return str(error)
        if complaint.withdraw():
            log.info("%s can be read again", ", ".join(self._watched) or "everything")
        return None

    def _read(self) -> None:
        while (paths := list(self._paths())) != self._watched:
            self._watched = paths
            self._watcher.watch(paths)
        self._refresh()


class DeviceFollower(Follower):
    """Follows which devices an inventory has, in a thread that may take its time."""

    def __init__(self, inventory: Inventory, refresh: Callable[[], object]) -> None:
        self._inventory, self._devices = inventory, inventory.snapshot.devices
        super().__init__(list, refresh)
        inventory.subscribe(self._notice)
        self._notice(inventory.snapshot)

    def stop(self) -> None:
        self._inventory.unsubscribe(self._notice)
        super().stop()

    def _notice(self, snapshot: Snapshot) -> None:
        if snapshot.devices is not self._devices:
            self._devices = snapshot.devices
            self._watcher.wake()
