"""The names of PCI devices, from pci.ids."""

import contextlib
import gzip
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fastdp.host import Host

_PCI_IDS = ("misc/pci.ids", "hwdata/pci.ids", "pci.ids", "misc/pci.ids.gz", "pci.ids.gz")
_NO_USABLE_FILE = (
    FileNotFoundError,
    NotADirectoryError,
    PermissionError,
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
)


def model(host: Host, vendor: int, device: int) -> str | None:
    with contextlib.suppress(OSError):  # A failed read is not cached, so it is tried again.
        return _look_up(host.prefix, vendor, device)
    return None


@cache
def _look_up(prefix: str, vendor: int, device: int) -> str | None:
    for path in (Path(f"{root}/usr/share", name) for root in (prefix, "") for name in _PCI_IDS):
        opener = gzip.open if path.suffix == ".gz" else open
        with contextlib.suppress(*_NO_USABLE_FILE), opener(path, "rb") as lines:
            return _find(lines, b"%04x  " % vendor, b"\t%04x  " % device)
    return None


def _find(lines: Iterable[bytes], vendor: bytes, device: bytes) -> str | None:
    inside = False
    for line in lines:
        if not line.startswith((b"\t", b"#")):
            inside = line.startswith(vendor)
        elif inside and line.startswith(device):
            return line.removeprefix(device).decode(errors="replace").strip()
    return None
