"""STATE_DIR/heal-v1/cases/GPU.json holds a case. Only the holder of that GPU's lock writes it."""

import contextlib
import time
from collections.abc import Mapping, Set
from typing import Any

from fastdp.heal.case import Case, Entry, Identity, Phase
from fastdp.host import files, statefile
from fastdp.host.locks import Locks
from fastdp.model import CURES, Error
from fastdp.parsing.names import unique_label
from fastdp.runtime.watchdog import unwatched


def file_name(key: str) -> str:
    return unique_label(key, key)


class Store:
    """For one thread at a time, but any may read `cases`."""

    @unwatched()
    def __init__(self, state_dir: str, boot_id: str) -> None:
        self._locks = Locks(state_dir, "heal-v1/locks", "--heal")
        self._folder, self._boot_id = f"{state_dir}/heal-v1/cases", boot_id
        self._files: dict[str, tuple[object, Case]] = {}  # With the version that was read.
        self.cases: Mapping[str, Case] = {}  # By key. Replaced, never changed in place.
        self.problem = ""  # Why the last `take` could not make a lock.
        self._load()

    def take(self, keys: Set[str]) -> set[str]:
        """Locks these GPUs and no others, and reads the files. Returns the GPUs that are ours."""
        try:
            self._locks.take(set(map(file_name, keys)))
            self.problem = ""
        except OSError as error:
            self.problem = f"cannot write {error.filename}: {error.strerror}"
        self._load()
        return {key for key in keys if file_name(key) in self._locks.held}

    def save(self, case: Case, *, forget: bool = False) -> None:
        """It is on the disk when this returns. Raises Error."""
        path = f"{self._folder}/{file_name(case.gpu.key)}.json"
        fields = case._asdict() | {"gpu": case.gpu._asdict(), "boot_id": self._boot_id}
        try:
            statefile.save(path, None if forget else fields)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from None
        self._load()

    def _load(self) -> None:
        known, self._files = self._files, {}
        for name in (each for each in files.list_folder(self._folder) if each.endswith(".json")):
            version = files.version(path := f"{self._folder}/{name}")
            if name in known:  # It stands if the file cannot be read.
                self._files[name] = known[name]
            with contextlib.suppress(files.Unreadable):
                is_new = name not in known or version != known[name][0]
                if is_new and (case := files.read_record(path, statefile.VERSION, self._decode)):
                    self._files[name] = version, case
        self.cases = {case.gpu.key: case for _, case in self._files.values()}

    def _decode(self, record: Any) -> Case:
        try:
            defaults = Case._field_defaults.items()
            plain = {name: type(blank)(record.get(name, blank)) for name, blank in defaults}
            case = Case(Identity(*(str(record["gpu"][name]) for name in Identity._fields)), **plain)
            case = case._replace(
                reach=tuple(map(str, case.reach)),
                doomed=tuple(map(str, case.doomed)),
                strikes=tuple(map(float, case.strikes)),
                history=tuple(Entry(float(t), str(r), str(text)) for t, r, text in case.history),
            )
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError from error
        cures = CURES if case.is_owed or case.is_under_repair else ("", *CURES)
        times = [*case, *case.strikes, *(each.time for each in case.history)]
        if case.cure not in cures or not all(0 <= t < 2**37 for t in times if type(t) is float):
            raise ValueError(record)
        # A reboot does more than any repair, and ends the pods too.
        is_current = case.boot_id == self._boot_id or case.phase == Phase.SERVING
        return case if is_current else case.closed(time.time())
