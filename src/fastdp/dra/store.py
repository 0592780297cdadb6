"""The claims that are prepared: STATE_DIR/claims/DRIVER/UID.json, shared by every instance."""

import contextlib
import fcntl
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from fastdp.dra.claims import VERSION, Claim, from_record, to_json
from fastdp.host import files
from fastdp.model import Error, Pod
from fastdp.runtime.watchdog import unwatched

_TICK = 2_000_000_000  # Nanoseconds. No file system keeps coarser times.
_UID = re.compile(r"[0-9A-Za-z][-0-9A-Za-z]{0,99}")  # It goes into file names.


class _Index:
    """Claims by UID, and by each of their devices and pods."""

    def __init__(self, uids: Iterable[str], read: Callable[[str], Claim | None]) -> None:
        self.claims: dict[str, Claim] = {}
        self.failure: Error | None = None  # Why a record is missing.
        self._uids: dict[object, set[str]] = {}
        for uid in uids:
            try:
                if claim := read(uid):
                    self.add(claim)
            except Error as failure:
                self.note_unreadable(failure)

    def note_unreadable(self, failure: Error) -> None:
        self.failure = failure

    def add(self, claim: Claim) -> None:
        self.remove(claim.uid)
        self.claims[claim.uid] = claim
        for key in _keys(claim):
            self._uids.setdefault(key, set()).add(claim.uid)

    def remove(self, uid: str) -> None:
        for key in _keys(self.claims.pop(uid)) if uid in self.claims else ():
            self._uids[key].remove(uid)
            if not self._uids[key]:
                del self._uids[key]

    def find(self, keys: Iterable[object]) -> list[Claim]:
        uids = {uid for key in keys for uid in self._uids.get(key, ())}
        return [self.claims[uid] for uid in sorted(uids)]


def _keys(claim: Claim) -> set[object]:
    return {*claim.pods, *(each.device for each in claim.devices)}


class Store:
    """Keeps an index in memory for as long as the folder's time shows no write but its own."""

    def __init__(self, state_dir: str, driver: str) -> None:
        self._index: _Index | None = None
        self._indexed_at: int | None = None
        self.folder = Path(state_dir, "claims", driver)
        try:
            with unwatched():
                self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"--dra needs --state-dir {state_dir}: {error.strerror}") from None

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Excludes our other threads and other instances alike."""
        self.folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.stat(descriptor).st_mtime_ns != self._indexed_at:
                self._index = None
            yield
            self._indexed_at = _backdate(descriptor)
        finally:
            os.close(descriptor)

    def uids(self) -> list[str]:
        return [
            p.stem
            for p in map(Path, files.list_folder(self.folder))
            if p.suffix == ".json" and _UID.fullmatch(p.stem)
        ]

    def holding(self, device: str) -> list[Claim]:
        """Needs the lock. Raises Error if a record cannot be read, since it may hold the device."""
        return self._whole_index().find([device])

    def pods_with(self, devices: Iterable[str]) -> list[Pod]:
        """Those whose claims have any of the devices. Raises Error if that is not known."""
        with self.locked():
            claims = [claim for device in devices for claim in self.holding(device)]
        pods = {Pod(claim.namespace, name) for claim in claims for _, name in claim.pods}
        if claims and not pods:
            raise Error(f"the claim {claims[0].namespace}/{claims[0].name} has it")
        return sorted(pods)

    def sharing_a_pod(self, claim: Claim) -> list[Claim]:
        """Needs the lock."""
        return [each for each in self._indexed().find(claim.pods) if each.uid != claim.uid]

    def readable(self) -> list[Claim]:
        """Leaves out those that cannot be read. The keeper of the specs reports them."""
        with contextlib.suppress(OSError):
            is_current = self.folder.stat().st_mtime_ns == self._indexed_at
            if is_current and (index := self._index) and not index.failure:
                return list(index.claims.values())
        return list(_Index(self.uids(), self.get).claims.values())

    def mounts(self) -> set[str]:
        """What the claims' containers may have mounted. Raises Error if that is not known."""
        with self.locked():
            claims = self._whole_index().claims.values()
            if any(name.endswith(".damaged") for name in files.list_folder(self.folder)):
                raise Error(f"a record in {self.folder} is damaged")
            if any(claim.mounts is None for claim in claims):
                raise Error("a claim's record does not say which it uses")
            return {path for claim in claims for path in claim.mounts or ()}

    def get(self, uid: str) -> Claim | None:
        path = str(self._path(uid))
        exists = os.path.lexists(path)
        try:
            claim = files.read_record(path, VERSION, partial(from_record, uid)) if exists else None
        except Error as failure:
            if index := self._index:
                index.note_unreadable(failure)
            raise
        if (index := self._index) and index.claims.get(uid) != claim:
            self._index = None  # The file was changed in place, which the folder does not show.
        return claim

    def touch(self, uid: str) -> None:
        """Notes that the kubelet has just asked for the claim."""
        with contextlib.suppress(OSError):
            os.utime(self._path(uid))

    def touched_at(self, uid: str) -> int:
        return self._path(uid).stat().st_mtime_ns

    def is_damaged(self, uid: str) -> bool:
        return os.path.isfile(f"{self._path(uid)}.damaged")

    def put(self, claim: Claim) -> None:
        index, self._index = self._index, None  # A write that fails may still have happened.
        files.write_atomically(str(self._path(claim.uid)), to_json(claim))
        if index:
            index.add(claim)
            self._index = index

    def delete(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)
        if index := self._index:
            index.remove(uid)
        if self.is_damaged(uid):
            os.unlink(f"{self._path(uid)}.damaged")

    def _indexed(self) -> _Index:
        index = self._index = self._index or _Index(self.uids(), self.get)
        return index

    def _whole_index(self) -> _Index:
        if (index := self._indexed()).failure:
            self._index = None  # The next attempt may be able to read it.
            raise index.failure
        return index

    def _path(self, uid: str) -> Path:
        return self.folder / f"{checked_uid(uid)}.json"


def _backdate(folder: int) -> int | None:
    """Gives the folder a time that the next write by any release must change, and returns it.

    File times are coarse, so a write in the same tick as ours would otherwise go unseen.
    """
    try:
        if os.stat(folder).st_mtime_ns > (past := time.time_ns() - _TICK):
            past -= random.randrange(1800 * _TICK)  # Two instances must not pick the same time.
            os.utime(folder, ns=(past, past))
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def checked_uid(uid: str) -> str:
    if not _UID.fullmatch(uid):
        raise Error(f"{uid[:80]!r} is no UID")
    return uid
