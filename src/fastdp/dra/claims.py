"""The claims that are prepared: STATE_DIR/claims/DRIVER/UID.json, shared by every instance."""

import contextlib
import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastdp import files
from fastdp.model import Error

log = logging.getLogger(__name__)

VERSION = 1
_UID = re.compile(r"[0-9A-Za-z][-0-9A-Za-z]{0,99}")  # it goes into file names


class Allotment(NamedTuple):
    """One device of a claim. It has no paths: those are looked up whenever a spec is written."""

    request: str
    pool: str
    device: str
    admin: bool
    share_id: str | None
    millicores: int | None
    memory: int | None


class Claim(NamedTuple):
    uid: str
    namespace: str
    name: str
    devices: tuple[Allotment, ...]


class Store:
    def __init__(self, state_dir: str, driver: str) -> None:
        self.folder = Path(state_dir, "claims", driver)
        try:
            with self.locked():
                pass
        except OSError as error:
            raise Error(f"--dra needs --state-dir {state_dir}: {error.strerror}") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Excludes our other threads and other instances alike."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def uids(self) -> list[str]:
        return sorted(p.stem for p in self.folder.glob("*.json") if _UID.fullmatch(p.stem))

    def all(self) -> list[Claim]:
        """Raises Error if a later release wrote one, since there is no telling what that holds."""
        return [claim for claim in map(self.get, self.uids()) if claim]

    def get(self, uid: str) -> Claim | None:
        path = self._path(uid)
        try:
            match json.loads(path.read_bytes()):
                case {"version": int(version)} if version > VERSION:
                    raise Error(f"a later release wrote {path}")
                case {
                    "version": 1,
                    "namespace": str(space),
                    "name": str(name),
                    "devices": list(each),
                }:
                    return Claim(uid, space, name, tuple(map(_allotment, each)))
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError):
            pass
        log.warning("%s is damaged: setting it aside as %s.damaged", path, path)
        path.rename(f"{path}.damaged")
        return None

    def put(self, claim: Claim) -> None:
        record = {
            "version": VERSION,
            "namespace": claim.namespace,
            "name": claim.name,
            "devices": [each._asdict() for each in claim.devices],
        }
        files.write_atomically(str(self._path(claim.uid)), json.dumps(record) + "\n")

    def delete(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def _path(self, uid: str) -> Path:
        return self.folder / f"{checked_uid(uid)}.json"


def checked_uid(uid: str) -> str:
    if not _UID.fullmatch(uid):
        raise Error(f"{uid[:80]!r} is no UID")
    return uid


def _allotment(record: object) -> Allotment:
    match record:
        case {
            "request": str(request),
            "pool": str(pool),
            "device": str(device),
            "admin": bool(admin),
            "share_id": str() | None as share_id,
            "millicores": int() | None as millicores,
            "memory": int() | None as memory,
        }:
            return Allotment(request, pool, device, admin, share_id, millicores, memory)
    raise ValueError(record)
