"""Finds the processes that have a device node open or mapped."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from fastdp.host import Host
from fastdp.host.files import peek
from fastdp.model import Error
from fastdp.runtime.calls import Call

_NAME_LENGTH = 15  # The kernel keeps no more of a program's name.
_PATIENCE = 10.0  # Seconds. A process that is stuck in a driver can block a look at its memory.


class Openers:
    """For one thread at a time."""

    def __init__(self, host: Host) -> None:
        self._host, self._proc = host, f"{host.prefix}/proc"
        self._last: list[str] = []  # Asking these first spares most searches of every process.
        self._search: Call[str | None] | None = None
        self._at = ""  # The process that the search has come to.

    def first(self, nodes: Collection[str], ignored: Iterable[str] = ()) -> str | None:
        """Names one such process, other than this one's children and the `ignored` programs.

        Raises Error if one may be hidden from us.
        """
        try:
            if self._search and not self._search.done():
                raise TimeoutError
            names = {name[:_NAME_LENGTH] for name in ignored}
            self._search = Call(partial(self._first, nodes, names), _PATIENCE)
            return self._search.answer()
        except TimeoutError:
            why = f"a look at process {self._at} hangs"
        except OSError as error:
            why = f"{error.filename}: {error.strerror}"
        raise Error(f"cannot tell who has it open: {why}")

    def _first(self, nodes: Collection[str], ignored: Collection[str]) -> str | None:
        self._check_view()
        wanted: dict[object, str] = {os.path.basename(node): node for node in nodes}
        for node in nodes:
            with contextlib.suppress(FileNotFoundError):
                wanted[_identity(self._host.local_path(node))] = node
        for pid in [*self._last, *filter(str.isdecimal, os.listdir(self._proc))]:
            self._at = pid
            if found := next(filter(None, map(wanted.get, self._devices(pid))), None):
                name, parent = self._describe(pid)
                if name not in ignored and parent != os.getpid():
                    self._last = [pid]
                    return f"{name} (process {pid}) has {found} open"
        return None

    def _check_view(self) -> None:
        is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not self._host.prefix
        if is_in_pod and os.path.samefile("/proc/1/ns/mnt", "/proc/self/ns/mnt"):
            raise Error("cannot tell who has it open: fastdp's pod lacks hostPID")

    def _devices(self, pid: str) -> Iterator[object]:
        """The name and the identity of each node that the process has."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has ended.
            main = f"{self._proc}/{pid}"
            # Once the main thread has exited, only the other threads show what is open.
            threads = [pid] if os.listdir(f"{main}/fd") else os.listdir(f"{main}/task")
            for thread in threads:
                yield from self._of_thread(f"{main}/task/{thread}")

    def _of_thread(self, folder: str) -> Iterator[object]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for link in (f"{folder}/fd/{name}" for name in os.listdir(f"{folder}/fd")):
                with contextlib.suppress(FileNotFoundError):
                    if "/dev/" in (path := os.readlink(link)):
                        yield os.path.basename(path)
                    if path.startswith("/dev/"):  # Any other file may be on a disk that hangs.
                        yield _identity(link)
            with open(f"{folder}/maps", errors="replace") as maps:  # A mapping outlives a close.
                yield from (os.path.basename(line.split()[5]) for line in maps if "/dev/" in line)

    def _describe(self, pid: str) -> tuple[str, int]:
        """Its name and its parent, from a line like `7 (name) S 1`."""
        text = peek(f"{self._proc}/{pid}/stat", 512).decode(errors="replace")
        name, _, rest = text.partition("(")[2].rpartition(") ")
        return name, int(rest.split()[1]) if rest else 0


def _identity(path: str) -> object:
    """A container has nodes of its own for the same device."""
    found = os.stat(path)
    return found.st_rdev if stat.S_ISCHR(found.st_mode) else (found.st_dev, found.st_ino)
