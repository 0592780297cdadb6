"""Reading the files that people and the kernel write, and writing those that programs read."""

import contextlib
import json
import logging
import os
import re
import stat
from collections.abc import Callable
from typing import TypeVar

from fastdp.model import Error, StrPath
from fastdp.runtime.calls import Call

log = logging.getLogger(__name__)

Record = TypeVar("Record")


class Unreadable(Error):
    """A file could not be read, which is no sign that it is damaged."""


class LaterVersion(Unreadable):
    """A later release wrote the record, so there is no telling what it holds."""


def read_bytes(path: str, limit: int) -> bytes:
    """A regular file of at most `limit` bytes."""
    try:
        # Opening a FIFO would otherwise wait for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Error(f"{path}: not a regular file")
            data = file.read(limit + 1)
    except IsADirectoryError:
        raise Error(f"{path}: not a regular file") from None
    except OSError as error:
        raise Unreadable(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise Error(f"{path}: larger than the limit of {limit // 1024} KiB")
    return data


def read_attribute(path: StrPath, size: int) -> bytes:
    """One read of a file in /sys or /proc. Empty if there is no such file; OSError if it fails."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    try:
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)


def peek(path: StrPath, size: int) -> bytes:
    """Like `read_attribute`, but also empty if the read fails. No verdict may rest on it."""
    try:
        return read_attribute(path, size)
    except OSError:
        return b""


def version(path: str) -> object:
    """Changes when anyone replaces, edits or deletes the file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def list_folder(path: StrPath) -> list[str]:
    """Sorted names. Unlike glob, it raises OSError rather than take a failed look for none."""
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def read_record(
    path: str, version: int, parse: Callable[[object], Record], limit: int = 1 << 20
) -> Record | None:
    """A JSON record that fastdp stored, or None if it is damaged. May raise Unreadable.

    `parse` raises ValueError for a damaged record, which is then renamed and kept for people.
    """
    try:
        stored = json.loads(text := read_bytes(path, limit))
        if re.search(rb"\\ud[89ab]", text, re.IGNORECASE):  # Half a letter cannot be sent on.
            json.dumps(stored, ensure_ascii=False).encode(errors="surrogateescape")
        match stored:
            case {"version": int(found)} if found > version:
                raise LaterVersion(f"a later release wrote {path}")
            case {"version": found} if found == version:
                return parse(stored)
    except Unreadable:
        raise
    except (Error, ValueError, RecursionError):
        pass
    set_aside(path)
    return None


def set_aside(path: str) -> None:
    log.warning("%s is damaged: setting it aside as %s.damaged", path, path)
    with contextlib.suppress(OSError):
        os.rename(path, f"{path}.damaged")


def write_atomically(path: str, text: str, *, durable: bool = True) -> None:
    """Readers see the old text or the new; if durable, even after a power cut.

    A file that already has this text is not written.
    """
    data = text.encode()
    with contextlib.suppress(Error):
        if read_bytes(path, len(data)) == data:
            return
    if os.path.isdir(path):  # The rename below cannot replace a folder.
        set_aside(path)
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    temporary = os.path.join(directory, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb") as new:
            new.write(data)
            if durable:
                new.flush()
                os.fsync(new.fileno())
        os.rename(temporary, path)
        if durable:
            _sync(directory)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def ensure_folder(path: StrPath) -> None:
    """Raises OSError if it cannot be made. A disk that hangs is no sign of that."""
    if not os.path.isdir(path):
        with contextlib.suppress(TimeoutError):
            Call(lambda: os.makedirs(path, exist_ok=True), 1).answer()
