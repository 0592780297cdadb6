"""Keeps faults that came by an event across restarts, since the kernel does not repeat events.

Each GPU has a file of its own, STATE_DIR/wedged/ADDRESS.json, so overlapping instances need no
lock. A record counts only in the boot that wrote it, and only until the driver is bound again.
"""

import contextlib
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from fastdp.health import uevents
from fastdp.host import Host, boot_id, files, statefile
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Verdict
from fastdp.model import Fault
from fastdp.runtime.watchdog import unwatched

log = logging.getLogger(__name__)

_WHAT = "a wedged GPU"


class _Record(NamedTuple):
    binding: tuple[int, ...]
    verdicts: Sequence[Verdict]


class Wedges:
    """Only `reload` touches the disk, so a hung disk delays no event."""

    def __init__(self, state_dir: str, host: Host, writer: statefile.Writer) -> None:
        self.folder, self._writer = os.path.join(state_dir, "wedged"), writer
        self._boot_id = boot_id(host)
        self._stored: dict[str, _Record] = {}  # What the files say, by unit key.
        self._heard: dict[str, _Record] = {}  # What this instance has heard itself, which is newer.
        self._read_at: dict[str, int] = {}  # Each file's time when it was last read.

    @unwatched()
    def warn_if_unwritable(self) -> None:
        folder = Path(self.folder)
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            self._writer.warn(self.folder, _WHAT)

    @unwatched()
    def reload(self) -> None:
        """An instance that we replace may save a fault late, when the disk has room again."""
        for name in files.list_folder(self.folder):
            path, key = f"{self.folder}/{name}", unquote(name.removesuffix(".json"))
            with contextlib.suppress(FileNotFoundError, files.Unreadable):  # Those are tried again.
                written_at = os.lstat(path).st_mtime_ns
                if name.endswith(".json") and self._read_at.get(name) != written_at:
                    record, self._read_at[name] = self._read(path), written_at
                    if record:
                        self._stored[key] = record

    def load(self, unit: Unit) -> Sequence[Verdict]:
        record = self._heard.get(unit.key) or self._stored.get(unit.key)
        return record.verdicts if record and record.binding == unit.hardware.binding else ()

    def save(self, unit: Unit, verdicts: Sequence[Verdict]) -> None:
        self._heard[unit.key] = _Record(unit.hardware.binding, verdicts)
        faults = [
            {
                "check": check,
                "reason": reason,
                "since": since,
                "until": None if until == math.inf else until,
            }
            for (check, reason, since, *_), until, _ in verdicts
        ]
        stored = {"boot_id": self._boot_id, "node": unit.hardware.binding, "faults": faults}
        path = f"{self.folder}/{quote(unit.key, safe=':+@,=')}.json"
        self._writer.save(path, stored if verdicts else None, _WHAT)

    def _read(self, path: str) -> _Record | None:
        try:
            return files.read_record(path, statefile.VERSION, self._parse, 64 << 10)
        except files.LaterVersion:
            log.warning("ignoring %s: a later release wrote it", path)
            return None

    def _parse(self, stored: object) -> _Record | None:
        match stored:
            case {"boot_id": boot, "node": list(node), "faults": list(faults)}:
                record = _Record(tuple(node), list(map(_verdict, faults)))
                return record if boot == self._boot_id else None
        raise ValueError(stored)


def _verdict(record: object) -> Verdict:
    match record:
        case {
            "check": str(check),
            "reason": str(reason),
            "since": int() | float() as since,
            **more,
        } if abs(since) < math.inf:
            until = more.get("until")  # Monotonic time, which holds for the whole boot.
            until = until if isinstance(until, float) and until >= 0 else math.inf
            fault = Fault(check, reason, since, cure=uevents.cure(check, reason, until))
            return Verdict(fault, until, announced=True)
    raise ValueError(record)
