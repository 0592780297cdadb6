"""Keeps faults that came by an event across restarts, since the kernel does not repeat events.

Each GPU has a file of its own, STATE_DIR/wedged/ADDRESS.json, so overlapping instances need no
lock. A record counts only in the boot that wrote it, and only until the driver is bound again.
"""

import contextlib
import json
import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from fastdp.host import Host, files
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Verdict
from fastdp.model import Fault
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.watchdog import unwatched

log = logging.getLogger(__name__)

VERSION = 1
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_RETRY = 0.5  # Seconds between attempts to write.
_RELOAD = 5.0  # An instance that we replace may save a fault late, when the disk has room again.


class _Record(NamedTuple):
    binding: tuple[int, ...]
    verdicts: Sequence[Verdict]


class Wedges:
    """Only `reload` and the thread of `run` touch the disk, so a hung disk delays no event."""

    def __init__(self, state_dir: str, host: Host) -> None:
        self._folder = os.path.join(state_dir, "wedged")
        self._boot_id = _boot_id(host)
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._records: dict[str, _Record] = {}  # By unit key, like `_unsaved`.
        self._unsaved: dict[str, _Record] = {}  # Oldest first.
        self._heard: set[str] = set()  # The keys whose records are this instance's own.
        self._read_at: dict[str, int] = {}  # Each file's time when it was last read.
        self._in_use = False
        self._problem = WarnOnce(log)
        self._stopped = False

    @unwatched()
    def warn_if_unwritable(self) -> None:
        folder = Path(self._folder)
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            self._warn()

    def reload(self) -> None:
        """Reads what other instances wrote. What this one has heard itself is newer."""
        self._in_use = True
        for name in files.list_folder(self._folder):
            path, key = f"{self._folder}/{name}", unquote(name.removesuffix(".json"))
            with contextlib.suppress(FileNotFoundError, files.Unreadable):  # Those are tried again.
                written_at = os.lstat(path).st_mtime_ns
                if name.endswith(".json") and self._read_at.get(name) != written_at:
                    record, self._read_at[name] = self._read(path), written_at
                    with self._lock:
                        if record and key not in self._heard:
                            self._records[key] = record

    def load(self, unit: Unit) -> Sequence[Verdict]:
        record = self._records.get(unit.key)
        return record.verdicts if record and record.binding == unit.hardware.binding else ()

    def save(self, unit: Unit, verdicts: Sequence[Verdict]) -> None:
        with self._lock:
            self._heard.add(unit.key)
            self._unsaved.pop(unit.key, None)
            self._records[unit.key] = self._unsaved[unit.key] = _Record(
                unit.hardware.binding, verdicts
            )
        self._wake.set()

    def run(self) -> None:
        """Writes each change, and retries until that works."""
        last_round = False
        while not last_round:
            if not self._wake.wait(_RETRY if self._unsaved else _RELOAD) and self._in_use:
                with contextlib.suppress(OSError):
                    self.reload()
            self._wake.clear()
            last_round = self._stopped
            for key, record in self._unsaved.copy().items():
                try:
                    self._write(f"{self._folder}/{quote(key, safe=':+@,=')}.json", record)
                except OSError:
                    self._warn()
                    continue
                with self._lock:
                    if self._unsaved.get(key) is record:
                        del self._unsaved[key]

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _read(self, path: str) -> _Record | None:
        try:
            return files.read_record(path, VERSION, self._parse, 64 << 10)
        except files.LaterVersion:
            log.warning("ignoring %s: a later release wrote it", path)
            return None

    def _parse(self, stored: object) -> _Record | None:
        match stored:
            case {"boot_id": boot, "node": list(node), "faults": list(faults)}:
                record = _Record(tuple(node), list(map(_verdict, faults)))
                return record if boot == self._boot_id else None
        raise ValueError(stored)

    def _write(self, path: str, record: _Record) -> None:
        stored = {
            "version": VERSION,
            "boot_id": self._boot_id,
            "node": record.binding,
            "faults": [
                {**fault._asdict(), "until": None if until == math.inf else until}
                for fault, until, _ in record.verdicts
            ],
        }
        if record.verdicts:  # A power cut ends the boot, and with it the record's meaning.
            files.write_atomically(path, json.dumps(stored) + "\n", durable=False)
        elif os.path.exists(path):
            os.unlink(path)

    def _warn(self) -> None:
        self._problem.warn(f"cannot write in {self._folder}: a restart would forget a wedged GPU")


def _verdict(record: object) -> Verdict:
    match record:
        case {
            "check": str(check),
            "reason": str(reason),
            "since": int() | float() as since,
            **more,
        } if abs(since) < math.inf:
            until = more.get("until")  # Monotonic time, which holds for the whole boot.
            return Verdict(
                Fault(check, reason, since),
                until if isinstance(until, float) and until >= 0 else math.inf,
                announced=True,
            )
    raise ValueError(record)


def _boot_id(host: Host) -> str:
    for path in (host.prefix + _BOOT_ID, _BOOT_ID):
        with contextlib.suppress(OSError):
            return Path(path).read_text().strip()
    return ""
