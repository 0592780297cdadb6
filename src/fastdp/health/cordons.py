"""Cordons: a file STATE_DIR/cordon-v1/ADDRESS takes that GPU out of service. Its text says why."""

import logging
import os

from fastdp import files
from fastdp.config import values
from fastdp.model import Error, Fault

log = logging.getLogger(__name__)

MAX_REASON_BYTES = 4096


class Cordons:
    def __init__(self, state_dir: str) -> None:
        self.folder = os.path.join(state_dir, "cordon-v1")
        self._ignored: set[str] = set()

    def paths(self) -> list[str]:
        """What to watch: the files too, since `echo` makes one before it writes the reason."""
        return [self.folder, *self._files()]

    def read(self) -> dict[str, Fault]:
        """By address."""
        cordons = {}
        for path, address in self._files().items():
            try:
                since = os.lstat(path).st_mtime
            except FileNotFoundError:
                continue
            try:
                reason = " ".join(files.read_text(path, MAX_REASON_BYTES).split())
            except Error:  # the file's being there is what counts
                reason = ""
            cordons[address] = Fault(
                "cordon", f"cordoned: {reason}" if reason else "cordoned", since
            )
        return cordons

    def add(self, address: str, reason: str) -> None:
        files.write_atomically(os.path.join(self.folder, address), f"{reason}\n")

    def remove(self, address: str) -> bool:
        """Returns whether it was cordoned."""
        paths = [path for path, each in self._files().items() if each == address]
        for path in paths:
            os.unlink(path)
        return bool(paths)

    def _files(self) -> dict[str, str]:
        """Each cordon's path and address."""
        try:
            names = sorted(os.listdir(self.folder))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except PermissionError:
            self._ignore(self.folder, "no permission to read it")
            return {}
        found = {}
        for name in names:
            path = os.path.join(self.folder, name)
            try:
                if not name.startswith("."):
                    found[path] = values.address(name.strip())
            except Error as error:
                self._ignore(path, str(error))
        return found

    def _ignore(self, path: str, why: str) -> None:
        if path not in self._ignored:
            self._ignored.add(path)
            log.warning("ignoring %s: %s", path, why)
