"""Watches paths by name, however they come, go, or are swapped."""

import errno
import logging
import math
import os
from collections.abc import Iterable
from time import monotonic

from fastdp import devscan
from fastdp.devscan import DELETED, MISSED

log = logging.getLogger(__name__)

POLL_PERIOD = 1.0
_MAX_LINKS = 40  # as in the kernel

Event = tuple[int, str]
"""One of devscan's kinds and a name. After MISSED, anything may have changed."""


class Watcher:
    """Reports names coming and going in directories, and writes to files.

    Every step on the way to a path is watched too, symlinks included, so the path need not exist
    yet. Without inotify, it reports MISSED every second. Only `wake` is thread-safe.
    """

    def __init__(self, *, uevents: bool = False, attributes: bool = False) -> None:
        self._waiter = devscan.Waiter()
        self.wake, self.close = self._waiter.wake, self._waiter.close
        self.detail = self._waiter.detail
        self._interest = devscan.ATTRIBUTES if attributes else devscan.ENTRIES
        self._paths: list[str] = []
        self._targets: set[int] = set()
        self._steps: dict[int, set[str]] = {}  # by watch: the names in it that lead to a target
        self._poll_at = math.inf
        if uevents:
            try:
                self._waiter.listen()
            except OSError as error:
                log.warning("cannot hear the kernel's uevents (%s)", error.strerror)

    def watch(self, paths: Iterable[str]) -> None:
        """Replaces what is watched. Read the paths after this call, and no change is lost."""
        self._paths = [os.path.abspath(path) for path in paths]
        self._arm()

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
        for _ in range(1000):  # a storm must not keep the caller from looking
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
            # The trail ends here for now, and the last watch will tell when it goes on.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                raise

    def _add(self, path: str, interest: int, *names: str) -> int:
        watch = self._waiter.watch(path, interest)
        self._steps.setdefault(watch, set()).update(names)
        return watch
