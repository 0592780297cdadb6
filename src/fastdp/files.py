"""Reading the files that people and the kernel write, and writing those that programs read."""

import codecs
import contextlib
import os
import stat

from fastdp.model import Error, StrPath


def read_text(path: str, limit: int) -> str:
    """The text of a file of at most `limit` bytes, however an editor saved it."""
    try:
        # Opening a FIFO would otherwise wait for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Error(f"{path}: not a regular file")
            data = file.read(limit + 1)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise Error(f"{path}: larger than the limit of {limit // 1024} KiB")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def peek(path: StrPath, size: int) -> bytes:
    """One read of a file in /sys or /proc. Empty if it is missing or unreadable."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def write_atomically(path: str, text: str, *, durable: bool = True) -> None:
    """Readers see the old text or the new; if durable, even after a power cut.

    An equal file is left alone.
    """
    data = text.encode()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(data) + 1) == data:
            return
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    passing = os.path.join(directory, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(passing, "xb") as new:
            new.write(data)
            if durable:
                new.flush()
                os.fsync(new.fileno())
        os.rename(passing, path)
        if durable:
            _sync(directory)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(passing)
        raise


def _sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
