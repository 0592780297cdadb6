"""Reads something again whenever the files behind it change."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from time import monotonic

from fastdp.host.devscan import CHANGED, DELETED
from fastdp.host.files import Unreadable
from fastdp.host.watch import Watcher
from fastdp.model import Error
from fastdp.runtime.latency import HEAD_START, note_event
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.watchdog import Watched

log = logging.getLogger(__name__)

RESCAN_PERIOD = 30.0
_RETRY = 1.0  # Seconds after a look that failed, such as for want of a descriptor.
_SAVE_TIME = 0.1  # Seconds that a file may look broken while an editor is writing it.
_MIN_INTERVAL = 0.05  # This keeps a refresh that writes to a watched file from looping at once.


class Follower:
    """Calls `refresh` now, after each change to `paths()`, and every `period` seconds.

    An Error or OSError from the first call comes out of the constructor. Later ones are logged
    and passed to `on_problem`.
    `refresh` may return the seconds until its next call. `on_delete` gets the name of each deleted
    directory entry, before the refresh. With `restart_helps`, a stuck refresh fails /healthz.
    With `uevents`, each uevent about a PCI or DRM device counts as a change too.
    """

    def __init__(
        self,
        paths: Callable[[], Iterable[str]],
        refresh: Callable[[], float | None],
        period: float = RESCAN_PERIOD,
        on_delete: Callable[[str], object] | None = None,
        *,
        restart_helps: bool = True,
        uevents: bool = False,
        on_problem: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._paths, self._refresh, self._period = paths, refresh, period
        self._on_delete, self._on_problem = on_delete, on_problem
        self._watched_work = Watched("a scan") if restart_helps else nullcontext()
        # A lost device should not wait for another thread to pass the event on.
        self._watcher = Watcher(uevents=uevents, group=None if uevents or on_delete else "files")
        self._watched: list[str] = []
        self._stopped = False
        self._due = 0.0
        self._read()

    def run(self) -> None:
        problem = WarnOnce(log)
        failure: str | None = None
        read_at = 0.0
        while not self._stopped:
            event = self._watcher.wait(_SAVE_TIME if failure else self._due - monotonic())
            note_event()
            if self._stopped:
                break
            if event and event[0] == DELETED and self._on_delete:
                self._on_delete(event[1])
                self._due = min(self._due, monotonic() + HEAD_START)
            elif event and event[0] == CHANGED and monotonic() < read_at + _MIN_INTERVAL:
                failure, self._due = None, read_at + _MIN_INTERVAL
            elif failure and not event:
                problem.warn(f"{failure}; keeping the last good state")
                self._on_problem(failure)
                failure = None
            else:
                self._watcher.drain()
                failure, read_at = self._try_read(problem), monotonic()
        self._watcher.close()

    def wake(self) -> None:
        """Calls for a refresh, from any thread."""
        self._watcher.wake()

    def stop(self) -> None:
        self._stopped = True
        self._watcher.wake()

    def _try_read(self, problem: WarnOnce) -> str | None:
        try:
            with self._watched_work:
                self._read()
        except (Error, OSError) as error:
            if isinstance(error, Unreadable | OSError):
                self._due = monotonic() + min(_RETRY, self._period)
            return str(error)
        if problem.clear():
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
            # What was read may name more paths to watch.
            moved = list(self._paths()) != self._watched
            self._due = monotonic() + (HEAD_START if moved else min(soon or math.inf, self._period))
