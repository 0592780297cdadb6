"""Lets only one instance act on a thing, since two overlap during an update."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Set
from pathlib import Path

from fastdp.host.files import ensure_folder
from fastdp.model import Error, StrPath


@contextlib.contextmanager
def locked(folder: StrPath) -> Iterator[None]:
    """Waits for its turn. It excludes our other threads and other instances alike."""
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Locks:
    """Each lock is on a folder, and the kernel frees it when its process ends."""

    def __init__(self, state_dir: str, folder: str, flag: str) -> None:
        self._folder = Path(state_dir, folder)
        self.held: dict[str, int] = {}  # A descriptor for each name.
        try:
            ensure_folder(self._folder)
        except OSError as error:
            raise Error(f"{flag} needs --state-dir {state_dir}: {error.strerror}") from None

    def take(self, names: Set[str]) -> set[str]:
        """Returns those that are ours, and lets go of any that are no longer asked for."""
        for name in self.held.keys() - names:
            os.close(self.held.pop(name))
        # A full disk can keep only a new folder from being locked, so those come last.
        for name in sorted(names - self.held.keys(), key=lambda n: not (self._folder / n).exists()):
            (path := self._folder / name).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
            else:
                self.held[name] = descriptor
        return set(self.held)
