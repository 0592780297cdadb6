"""Cordons: the file STATE_DIR/cordon-v1/NAME takes a device out of service. Its text says why.

NAME is a GPU's bus address, or the percent-encoded name of any other device or of a device node.
A later line that is just `drain.fastdp` asks for the device's pods to be evicted too.
A file whose name starts with a dot is ignored, so that a tool can write one and rename it.
"""

import contextlib
import errno
import logging
import os
from urllib.parse import quote, unquote

from fastdp.host import files
from fastdp.model import Error, Fault
from fastdp.parsing import values

log = logging.getLogger(__name__)

MAX_REASON_BYTES = 4096
_DRAIN = "drain.fastdp"
_MAX_BYTES = MAX_REASON_BYTES + len(f"{_DRAIN}\n")


def cordon_fault(reason: str, since: float, *, drains: bool, how: str = "") -> Fault:
    state, reason = (
        ("cordoned for a drain" if drains else "cordoned") + how,
        " ".join(reason.split()),
    )
    text = f"{state}: {reason}" if reason else state
    return Fault("cordon", text, since, loses_work=False, drains=drains)


class Cordons:
    def __init__(self, state_dir: str) -> None:
        self.folder = os.path.join(state_dir, "cordon-v1")
        self._ignored: set[str] = set()

    def paths(self) -> list[str]:
        """What to watch. That includes each file, since `echo` makes it before it writes to it."""
        return [self.folder, *self._files()]

    def read(self) -> dict[str, Fault]:
        """By address or name."""
        cordons = {}
        for path, name in self._files().items():
            try:
                since = os.lstat(path).st_mtime
            except FileNotFoundError:
                continue
            try:
                text = files.read_bytes(path, _MAX_BYTES).decode("utf-8-sig")
            except (Error, UnicodeError):  # The file cordons the device whatever it holds.
                text = ""
            first, *later = (line.strip() for line in text.splitlines() or [""])
            reason = " ".join([first, *(line for line in later if line != _DRAIN)])
            cordons[name] = cordon_fault(reason, since, drains=_DRAIN in later)
        return cordons

    def make_folder(self) -> None:
        """The daemon does this early, since a folder needs a block and an empty file does not."""
        if not os.path.isdir(self.folder):
            os.makedirs(self.folder)

    def add(self, name: str, reason: str, *, drains: bool = False) -> bool:
        """Returns whether the disk had room for the reason. A drain cannot do without."""
        path = os.path.join(self.folder, _file_name(name))
        try:
            files.write_atomically(path, f"{reason}\n" + f"{_DRAIN}\n" * drains)
        except OSError as error:
            if drains or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            os.close(os.open(path, os.O_CREAT, 0o644))
            return False
        return True

    def remove(self, name: str) -> bool:
        """Returns whether it was cordoned."""
        paths = [path for path, each in self._files().items() if each == name]
        for path in paths:
            os.unlink(path)
        return bool(paths)

    def _files(self) -> dict[str, str]:
        """Each cordon's path, and the address or name that it stands for."""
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
                    found[path] = unquote(values.address(name.strip()))
            except Error as error:
                self._ignore(path, str(error))
        return found

    def _ignore(self, path: str, why: str) -> None:
        if path not in self._ignored:
            self._ignored.add(path)
            log.warning("ignoring %s: %s", path, why)


def _file_name(name: str) -> str:
    plain = quote(name, safe=":+@,=")
    with contextlib.suppress(Error):
        if values.address(plain) == plain and not plain.startswith("."):
            return plain
    # A name like "0" or "card0" would be taken for a mistyped address, so all of it is encoded.
    return "".join(f"%{byte:02X}" for byte in name.encode())
