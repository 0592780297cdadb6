"""The JSON objects that fastdp keeps for its next start, and can do without."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

from fastdp.host import files
from fastdp.runtime.calls import Call
from fastdp.runtime.periodic import Periodic
from fastdp.runtime.watchdog import unwatched

log = logging.getLogger(__name__)

VERSION = 1
_MAX_BYTES = 16 << 20
_RETRY = 0.5  # Seconds.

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


class Writer(Periodic):
    """The one worker that writes them, so that a hung or full disk holds up nothing else."""

    def __init__(self) -> None:
        super().__init__("save the state", self._write, math.inf)
        self._unsaved: dict[str, _Unsaved] = {}  # By path.
        self._warned: set[str] = set()

    def save(self, path: str, fields: Mapping[str, object] | None, what: str) -> None:
        """Returns at once. `what` says what a restart would forget if the write fails."""
        self._unsaved[path] = _Unsaved(fields, what)
        self.wake()

    def warn(self, folder: str, what: str) -> None:
        if folder not in self._warned:
            self._warned.add(folder)
            log.warning("cannot write in %s: a restart would forget %s", folder, what)

    def join(self, timeout: float) -> None:
        """Also writes what has come since the last round."""

        def finish() -> None:
            with self._in_round:
                self._write()

        wait([Call(finish, timeout)], timeout)

    def _write(self) -> float | None:
        for path in list(self._unsaved):
            unsaved = self._unsaved.pop(path)
            try:
                save(path, unsaved.fields)
            except OSError:
                self._unsaved.setdefault(path, unsaved)
                self.warn(os.path.dirname(path), unsaved.what)
        return _RETRY if self._unsaved else None
