"""Reads something again whenever the files behind it change."""

import logging
from collections.abc import Callable, Iterable
from time import monotonic

from fastdp.devscan import CHANGED, DELETED
from fastdp.inventory import HEAD_START, note_event
from fastdp.logs import Complaint
from fastdp.model import Error
from fastdp.watch import Watcher

log = logging.getLogger(__name__)

RESCAN_PERIOD = 30.0
_SAVING = 0.1  # how long a file may look broken because an editor is midway through it
_ECHO = 0.05  # a refresh that writes to a watched file must not spin


class Follower:
    """Calls `refresh` now, after each change to `paths()`, and every `period` seconds.

    The first call's Error or OSError is the caller's. Later ones are logged, and leave things as
    they were. `refresh` may return how soon it wants calling again. `lose` hears the name of each
    deleted entry, ahead of the refresh.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]],
        refresh: Callable[[], float | None],
        period: float = RESCAN_PERIOD,
        lose: Callable[[str], object] | None = None,
    ) -> None:
        self._paths, self._refresh, self._period, self._lose = paths, refresh, period, lose
        self._watcher = Watcher()
        self._watched: list[str] = []
        self._stopped = False
        self._due = 0.0
        self._read()

    def run(self) -> None:
        complaint = Complaint(log)
        failure: str | None = None
        read_at = 0.0
        while not self._stopped:
            event = self._watcher.wait(_SAVING if failure else self._due - monotonic())
            note_event()
            if self._stopped:
                break
            if event and event[0] == DELETED and self._lose:
                self._lose(event[1])
                self._due = min(self._due, monotonic() + HEAD_START)
            elif event and event[0] == CHANGED and monotonic() < read_at + _ECHO:
                failure, self._due = None, read_at + _ECHO
            elif failure and not event:
                complaint.make(f"{failure}; keeping the last good state")
                failure = None
            else:
                self._watcher.drain()
                failure, read_at = self._try_read(complaint), monotonic()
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
        soon = None
        try:
            soon = self._refresh()
        finally:
            moved = list(self._paths()) != self._watched  # what it read may name more to watch
            self._due = monotonic() + (HEAD_START if moved else soon or self._period)
