"""STATE_DIR/mps-v1. The daemon writes `wanted/NAME.json`, and `fastdp mps` `running/NAME.json`.

That process can be many releases older than the daemon, so add only optional fields.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from fastdp.host import Host, boot_id, files, statefile
from fastdp.kinds.nvidia.records import BOARD

T = TypeVar("T")


class Daemon(NamedTuple):
    """A control daemon, with the limits that it puts on each of its clients."""

    gpus: tuple[str, ...]  # UUIDs.
    percent: int | None
    mebibytes: tuple[int | None, ...]  # For each GPU.
    multi_user: bool
    root: str  # The host's folder for all of them.

    @property
    def name(self) -> str:
        """Other limits make it another daemon. It is short, as a socket's path must be."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]

    @property
    def folder(self) -> str:
        return f"{self.root}/fastdp-{self.name}"

    @property
    def pipe(self) -> str:
        return f"{self.folder}/pipe"

    @property
    def shm(self) -> str:
        return f"{self.folder}/shm"


class Running(NamedTuple):
    daemon: Daemon
    driver_root: str
    modes: Mapping[str, int] = {}  # The compute mode to give back to each GPU.
    is_ready: bool = False  # It listens, and has its limits.
    problem: str = ""


class Board:
    def __init__(self, state_dir: str, host: Host) -> None:
        self.folder, self._boot_id = f"{state_dir}/{BOARD}", boot_id(host)
        self.wanted_in, self.running_in = f"{self.folder}/wanted", f"{self.folder}/running"

    def wanted(self) -> dict[Daemon, str]:
        """Each with the setting that says where the driver is."""
        return dict(_load(self.wanted_in, lambda r: (_daemon(r), str(r["driver_root"]))))

    def want(self, daemon: Daemon, driver_root: str | None) -> None:
        """None takes it back."""
        fields = None if driver_root is None else {**daemon._asdict(), "driver_root": driver_root}
        statefile.save(self.path(self.wanted_in, daemon), fields)

    def running(self) -> dict[Daemon, Running]:
        def decode(record: dict[str, Any]) -> Running:
            blank = Running(_daemon(record), str(record["driver_root"]))
            if record["boot_id"] != self._boot_id:  # A reboot has undone it all.
                return blank
            modes = {str(uuid): int(mode) for uuid, mode in record["modes"].items()}
            return Running(*blank[:2], modes, bool(record["ready"]), str(record["problem"]))

        return {each.daemon: each for each in _load(self.running_in, decode)}

    def post(self, running: Running) -> None:
        daemon, root, modes, is_ready, problem = running
        fields = {"boot_id": self._boot_id, "modes": modes, "ready": is_ready, "problem": problem}
        fields |= {**daemon._asdict(), "driver_root": root}
        statefile.save(self.path(self.running_in, daemon), fields)

    def forget(self, daemon: Daemon) -> None:
        statefile.save(self.path(self.running_in, daemon), None)

    def is_tended(self) -> bool:
        """Whether `fastdp mps` runs. It locks the folder once what it has posted is true."""
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def path(self, folder: str, daemon: Daemon) -> str:
        return f"{folder}/{daemon.name}.json"


def _load(folder: str, decode: Callable[[dict[str, Any]], T]) -> list[T]:
    names = (name for name in files.list_folder(folder) if name.endswith(".json"))
    return [each for name in names if (each := statefile.load(f"{folder}/{name}", decode))]


def _daemon(record: dict[str, Any]) -> Daemon:
    percent, *mebibytes = (n and int(n) for n in (record["percent"], *record["mebibytes"]))
    gpus, multi_user = tuple(map(str, record["gpus"])), bool(record["multi_user"])
    return Daemon(gpus, percent, tuple(mebibytes), multi_user, str(record["root"]))
