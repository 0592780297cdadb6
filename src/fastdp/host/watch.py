"""Watches paths by name, however they come, go, or are swapped."""

import errno
import logging
import math
import os
from collections.abc import Iterable
from time import monotonic

from fastdp.host import devscan
from fastdp.host.devscan import DELETED, MISSED
from fastdp.host.sharing import SharedWaiter

log = logging.getLogger(__name__)

POLL_PERIOD = 1.0
_MAX_LINKS = 40  # The kernel has the same limit.

Event = tuple[int, str]
"""One of devscan's kinds and a name. After MISSED, anything may have changed."""


class Watcher:
    """Reports names coming and going in directories, and writes to files.

    Every step on the way to a path is watched too, symlinks included, so the path need not exist
    yet. Without inotify, it reports MISSED every second. Only `wake` is thread-safe.
    """

    def __init__(
        self, *, uevents: bool = False, attributes: bool = False, group: str | None = None
    ) -> None:
        """Watchers of one `group` share an inotify instance, and so cannot hear uevents."""
        self._waiter = SharedWaiter(group) if group else devscan.Waiter()
        self.wake, self.close = self._waiter.wake, self._waiter.close
        self._interest = devscan.ATTRIBUTES if attributes else devscan.ENTRIES
        self._paths: list[str] = []
        self._targets: set[int] = set()
        # For each watched directory: the names in it that are on the way to a target.
        self._steps: dict[int, set[str]] = {}
        self._poll_at = math.inf
        self._alarms: devscan.Alarms | None = None
        if uevents and isinstance(self._waiter, devscan.Waiter):
            self.detail = self._waiter.detail
            try:
                self._waiter.listen()
            except OSError as error:
                log.warning("cannot hear the kernel's uevents (%s)", error.strerror)

    def watch(self, paths: Iterable[str]) -> None:
        """Replaces what is watched. To miss no change, read the paths after this call."""
        self._paths = [os.path.abspath(path) for path in paths]
        self._arm()

    def set_alarms(self, alarms: devscan.Alarms | None) -> None:
        """Before `wait` returns the deletion of one of their names, it reports the loss.

        That is the quickest way to act, since each step is slow in a thread that has just woken.
        A watcher in a group reports none.
        """
        self._alarms = alarms
        if alarms and isinstance(self._waiter, devscan.Waiter):
            self._waiter.set_alarms(self._targets, alarms)

    def wait(self, timeout: float = math.inf) -> Event | None:
        """The next event, or None after `timeout` seconds."""
        deadline = monotonic() + timeout
        while raw := self._waiter.wait(min(deadline, self._poll_at) - monotonic()):
            kind, watch, name = raw
            steps = self._steps.get(watch)
            if kind == MISSED or (
                steps is not None and (name in steps or (kind == DELETED and not name))
            ):
                self._arm()
                return MISSED, ""
            if watch < 0 or watch in self._targets:
                return kind, name
            if monotonic() >= self._poll_at:
                break
        if monotonic() >= self._poll_at:
            self._arm()
            return MISSED, ""
        return None

    def drain(self) -> None:
        """Forgets what has happened so far, for a caller that is about to look at everything."""
        for _ in range(1000):  # A storm of events must not hold the caller for ever.
            if not self.wait(0):
                break

    def _arm(self) -> None:
        previous, was_polling = self._steps, self._poll_at < math.inf
        self._steps, self._targets, self._poll_at = {}, set(), math.inf
        for path in self._paths:
            try:
                self._follow(path)
            except OSError as error:
                if not was_polling and self._poll_at == math.inf:
                    log.warning("no inotify on %s (%s): polling every second", path, error.strerror)
                self._poll_at = monotonic() + POLL_PERIOD
        if was_polling and self._poll_at == math.inf:
            log.info("inotify works again on %s", ", ".join(self._paths))
        for watch in previous.keys() - self._steps.keys():
            self._waiter.unwatch(watch)
        self.set_alarms(self._alarms)

    def _follow(self, path: str) -> None:
        """Resolves `path` as the kernel would, watching each directory before looking into it."""
        here, ahead, links = "/", path.split("/"), 0
        try:
            while ahead and links < _MAX_LINKS:
                name = ahead.pop(0)
                if name in ("", ".", ".."):
                    here = os.path.dirname(here) if name == ".." else here
                    continue
                try:
                    self._add(here, devscan.ENTRIES, name)
                except PermissionError:
                    if not os.path.lexists(os.path.join(here, name)):
                        raise
                step = os.path.join(here, name)
                if os.path.islink(step):
                    target = os.readlink(step)
                    here = "/" if target.startswith("/") else here
                    ahead, links = target.split("/") + ahead, links + 1
                else:
                    here = step
            self._targets.add(
                self._add(here, self._interest if os.path.isdir(here) else devscan.CONTENT)
            )
        except OSError as error:
            # The rest of the path does not exist yet. The last watch reports when it appears.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                raise

    def _add(self, path: str, interest: int, *names: str) -> int:
        watch = self._waiter.watch(path, interest)
        self._steps.setdefault(watch, set()).update(names)
        return watch
