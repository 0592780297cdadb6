"""The claims that are prepared: STATE_DIR/claims/DRIVER/UID.json, shared by every instance."""

import contextlib
import os
import re
from functools import partial
from pathlib import Path

from fastdp.allocations.claims import VERSION, Claim, from_record, to_json
from fastdp.host import files
from fastdp.host.locks import locked
from fastdp.model import Error

_UID = re.compile(r"[0-9A-Za-z][-0-9A-Za-z]{0,99}")  # It goes into file names.


class Store:
    def __init__(self, state_dir: str, driver: str) -> None:
        self.folder = Path(state_dir, "claims", driver)
        self._read: dict[str, tuple[object, Claim]] = {}  # With its file's version, by UID.

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.folder)

    def uids(self) -> list[str]:
        names = (name for name in files.list_folder(self.folder) if name.endswith(".json"))
        return [uid for name in names if _UID.fullmatch(uid := name.removesuffix(".json"))]

    def claims(self) -> tuple[list[Claim], Error | None]:
        """Every claim, and why one is missing or as last read. Only changed records are opened."""
        known, read, failure, folder = self._read, {}, None, str(self.folder)
        for uid in self.uids():
            version, claim = known.get(uid, (None, None))
            try:
                if (latest := files.version(f"{folder}/{uid}.json")) != version:
                    version, claim = latest, self.get(uid)
            except Error as error:
                failure = error
            if claim:
                read[uid] = version, claim
        self._read = read
        return [claim for _, claim in read.values()], failure

    def mounts(self) -> set[str]:
        """What the claims' containers may have mounted. Raises Error if that is not known."""
        claims, failure = self.claims()
        if failure or any(name.endswith(".damaged") for name in files.list_folder(self.folder)):
            raise failure or Error(f"a record in {self.folder} is damaged")
        if any(claim.mounts is None for claim in claims):
            raise Error("a claim's record does not say which it uses")
        return {path for claim in claims for path in claim.mounts or ()}

    def get(self, uid: str) -> Claim | None:
        path = str(self._path(uid))
        exists = os.path.lexists(path)
        return files.read_record(path, VERSION, partial(from_record, uid)) if exists else None

    def touch(self, uid: str) -> None:
        """Notes that the kubelet has just asked for the claim."""
        with contextlib.suppress(OSError):
            os.utime(self._path(uid))

    def touched_at(self, uid: str) -> int:
        return self._path(uid).stat().st_mtime_ns

    def is_damaged(self, uid: str) -> bool:
        return os.path.isfile(f"{self._path(uid)}.damaged")

    def put(self, claim: Claim) -> None:
        files.write_atomically(str(self._path(claim.uid)), to_json(claim))

    def delete(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)
        if self.is_damaged(uid):
            os.unlink(f"{self._path(uid)}.damaged")

    def _path(self, uid: str) -> Path:
        return self.folder / f"{checked_uid(uid)}.json"


def is_prepared(state_dir: str, uid: str) -> bool:
    """Whether any driver has a record of the claim, even a damaged one. Raises OSError."""
    drivers = files.list_folder(top := f"{state_dir}/claims")
    paths = (f"{top}/{each}/{uid}.json{end}" for each in drivers for end in ("", ".damaged"))
    return any(map(files.version, paths))


def checked_uid(uid: str) -> str:
    if not _UID.fullmatch(uid):
        raise Error(f"{uid[:80]!r} is no UID")
    return uid
