"""The JSON objects that fastdp keeps for its next start, and can do without."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from fastdp.host import files
from fastdp.runtime.watchdog import unwatched

log = logging.getLogger(__name__)

VERSION = 1
_MAX_BYTES = 16 << 20
_RETRY, _IDLE = 0.5, 5.0  # Seconds.

T = TypeVar("T")


@unwatched()
def load(path: str, decode: Callable[[dict[str, Any]], T]) -> T | None:
    """None if there is no such file, or none that this release can use."""

    def parse(record: Any) -> T:
        try:
            return decode(record)
        except (LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError from error

    try:
        return (
            files.read_record(path, VERSION, parse, _MAX_BYTES) if os.path.lexists(path) else None
        )
    except files.Unreadable as error:
        log.warning("ignoring %s", error)
        return None


def check_folders(state_dir: str) -> None:
    """Anything else in a folder's place would make every write there fail."""
    for name in files.list_folder(state_dir):
        path = os.path.join(state_dir, name)
        if re.fullmatch(r"wedged|claims|.*-v\d+", name) and not os.path.isdir(path):
            files.set_aside(path)


def save(path: str, fields: Mapping[str, object] | None) -> None:
    """None removes the file."""
    if fields is not None:
        files.write_atomically(path, json.dumps({"version": VERSION, **fields}) + "\n")
    elif os.path.lexists(path):
        os.unlink(path)


class _Unsaved(NamedTuple):
    fields: Mapping[str, object] | None
    what: str


class Writer:
    """The one thread that writes them, so that a hung or full disk holds up nothing else."""

    def __init__(self) -> None:
        self._unsaved: dict[str, _Unsaved] = {}  # By path.
        self._warned: set[str] = set()
        self._chores: list[Callable[[], object]] = []
        self._wake, self._stopped, self._chores_at = threading.Event(), False, 0.0

    def save(self, path: str, fields: Mapping[str, object] | None, what: str) -> None:
        """Returns at once. `what` says what a restart would forget if the write fails."""
        self._unsaved[path] = _Unsaved(fields, what)
        self._wake.set()

    def add_chore(self, chore: Callable[[], object]) -> None:
        """Has more work on the same disk done now, and then every few seconds."""
        self._chores.append(chore)
        self._chores_at = 0.0
        self._wake.set()

    def warn(self, folder: str, what: str) -> None:
        if folder not in self._warned:
            self._warned.add(folder)
            log.warning("cannot write in %s: a restart would forget %s", folder, what)

    def run(self) -> None:
        last_round = False
        while not last_round:
            self._wake.wait(_RETRY if self._unsaved else self._chores_at - monotonic())
            self._wake.clear()
            if monotonic() >= self._chores_at:
                self._chores_at = monotonic() + _IDLE
                for chore in self._chores:
                    with contextlib.suppress(OSError):
                        chore()
            last_round = self._stopped
            for path in list(self._unsaved):
                unsaved = self._unsaved.pop(path)
                try:
                    save(path, unsaved.fields)
                except OSError:
                    self._unsaved.setdefault(path, unsaved)
                    self.warn(os.path.dirname(path), unsaved.what)

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
