"""Keeps announced faults across restarts of the daemon, since the kernel says each only once.

STATE_DIR/wedged/ADDRESS.json holds one GPU's, so overlapping instances need no lock. A record
counts only in the boot that wrote it, and only for the very card node that it names.
"""

import contextlib
import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files
from fastdp.config import Host
from fastdp.devscan import Card
from fastdp.health.rules import Verdict
from fastdp.logs import Complaint
from fastdp.model import Error, Fault

log = logging.getLogger(__name__)

VERSION = 1
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Wedges:
    def __init__(self, state_dir: str, host: Host) -> None:
        self._folder = os.path.join(state_dir, "wedged")
        self._boot_id = _boot_id(host)
        self._complaint = Complaint(log)

    def warn_if_unwritable(self) -> None:
        folder = Path(self._folder)
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            self._complain()

    def load(self, card: Card) -> list[Verdict]:
        path = self._path(card)
        if not os.access(path, os.F_OK):
            return []
        try:
            match json.loads(files.read_text(path, 64 << 10)):
                case {"version": int(version)} if version > VERSION:
                    log.warning("ignoring %s: a later release wrote it", path)
                    return []
                case {"version": 1, "boot_id": boot, "node": [inode, born], "faults": list(faults)}:
                    current = boot == self._boot_id and (inode, born) == card.nodes[0].birth
                    return list(map(_verdict, faults)) if current else []
        except (Error, ValueError, RecursionError):
            pass
        log.warning("%s is damaged: setting it aside as %s.damaged", path, path)
        with contextlib.suppress(OSError):
            os.rename(path, f"{path}.damaged")
        return []

    def save(self, card: Card, verdicts: Sequence[Verdict]) -> None:
        record = {
            "version": VERSION,
            "boot_id": self._boot_id,
            "node": card.nodes[0].birth,
            "faults": [
                {**fault._asdict(), "until": None if until == math.inf else until}
                for fault, until in verdicts
            ],
        }
        try:
            if verdicts:  # a power cut ends the boot, and with it the record's meaning
                files.write_atomically(self._path(card), json.dumps(record) + "\n", durable=False)
            elif os.path.exists(self._path(card)):
                os.unlink(self._path(card))
        except OSError:
            self._complain()

    def _path(self, card: Card) -> str:
        return f"{self._folder}/{card.address}.json"

    def _complain(self) -> None:
        self._complaint.make(f"cannot write in {self._folder}: a restart would forget a wedged GPU")


def _verdict(record: object) -> Verdict:
    match record:
        case {
            "check": str(check),
            "reason": str(reason),
            "since": int() | float() as since,
            **more,
        }:
            until = more.get("until")  # on the monotonic clock, which a boot shares
            return Verdict(
                Fault(check, reason, since), until if isinstance(until, float) else math.inf
            )
    raise ValueError(record)


def _boot_id(host: Host) -> str:
    for path in (host.prefix + _BOOT_ID, _BOOT_ID):
        with contextlib.suppress(OSError):
            return Path(path).read_text().strip()
    return ""
