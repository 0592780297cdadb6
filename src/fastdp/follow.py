"""Reads something again whenever the files behind it change."""

import logging
from collections.abc import Callable, Iterable

from fastdp.logs import Complaint
from fastdp.model import Error
from fastdp.watch import Watcher

log = logging.getLogger(__name__)

RESCAN_PERIOD = 30.0
_SAVING = 0.1  # how long a file may look broken because an editor is midway through it


class Follower:
    """Calls `refresh` now, after each change to `paths()`, and every `period` seconds.

    The first call's Error or OSError is the caller's. Later ones are logged, and leave things as
    they were.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]],
        refresh: Callable[[], object],
        period: float = RESCAN_PERIOD,
    ) -> None:
        self._paths, self._refresh, self._period = paths, refresh, period
        self._watcher = Watcher()
        self._watched: list[str] | None = None
        self._stopped = False
        self._rewatch()
        refresh()

    def run(self) -> None:
        complaint = Complaint(log)
        failure: str | None = None
        while True:
            event = self._watcher.wait(_SAVING if failure else self._period)
            if self._stopped:
                return
            if failure and not event:
                complaint.make(f"{failure}; keeping the last good state")
                failure = None
                continue
            try:
                self._refresh()
                while self._rewatch():
                    self._refresh()
            except (Error, OSError) as error:
                failure = str(error)
            else:
                failure = None
                if complaint.withdraw():
                    log.info("read %s again", ", ".join(self._watched or ["the devices"]))

    def stop(self) -> None:
        self._stopped = True
        self._watcher.wake()

    def _rewatch(self) -> bool:
        paths = list(self._paths())
        if paths == self._watched:
            return False
        self._watched = paths
        self._watcher.watch(paths)
        return True
