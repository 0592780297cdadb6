"""`--bypath links`: a directory of real by-path symlinks for each set of GPUs handed out.

STATE_DIR/by-path-v1/RESOURCE/HASH holds `cards`, the set's card names, and `links`, which
containers mount. The kubelet replays that mount after a reboot, so the links follow the names.

Under DRA the set is that of all of a pod's claims, so a container may see dangling links to the
GPUs of the pod's other containers.
"""

import contextlib
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from time import monotonic, sleep

from fastdp.host import files
from fastdp.host.devscan import Card
from fastdp.kinds.drm.units import by_path_links
from fastdp.model import Error
from fastdp.parsing.names import slug
from fastdp.runtime.calls import Pool

_HASH = re.compile(r"[0-9a-f]{16}")
_PAUSE = 0.0002  # Seconds between folders. A stream of quick system calls would keep the GIL.
_WRITE_TIMEOUT = 2.0  # Seconds. The kubelet admits no other pod while it waits for us.


class LinkFolders:
    """Thread-safe. A write that hangs holds up its own folder alone."""

    def __init__(self, state_dir: str) -> None:
        self._root = Path(state_dir, "by-path-v1")
        self._writers = Pool(4, "links")
        self._busy, self._freed = set[Path](), threading.Condition()
        self._unused_since: dict[Path, float] = {}
        self._unwritten: dict[Path, str] = {}  # The card names of folders that `sync` must make.
        try:
            files.ensure_folder(self._root)
        except OSError as error:
            raise Error(f"--bypath links needs --state-dir {state_dir}: {error.strerror}") from None

    def folder(self, resource: str, cards: Sequence[Card]) -> str | None:
        """The directory for a container with these cards, if any of them has links."""
        names = _names(cards)
        return str(self._home(resource, names) / "links") if names else None

    def make(self, resource: str, cards: Sequence[Card]) -> None:
        """Raises Error unless that directory is right by now."""
        if not (names := _names(cards)):
            return
        home = self._home(resource, names)
        self._unwritten[home] = names  # If this fails, `sync` tries again.
        making = self._writers.submit(self._make, home, cards)
        try:
            making.result(_WRITE_TIMEOUT)
        except OSError as error:
            making.cancel()
            raise Error(f"cannot make by-path links in {self._root}: {_why(error)}") from None

    def sync(self, resource: str, gpus: Sequence[Card]) -> None:
        """Raises Error if a folder could not be updated, after doing all the others."""
        failure, by_name = None, {gpu.name: gpu for gpu in gpus}
        unwritten = (home for home in self._unwritten.copy() if home.parent.name == slug(resource))
        for home in {*self._homes(resource), *unwritten}:
            try:
                with self._lock(home):
                    self._write_names(home)
                    if names := _read_names(home / "cards"):
                        _link(home / "links", [by_name[name] for name in names if name in by_name])
            except OSError as error:
                failure = error
            sleep(_PAUSE)
        if failure:
            raise Error(f"by-path links in {self._root}: {_why(failure)}")

    def drop_unused(self, resource: str, mounted: Callable[[], Set[str]], grace: float) -> None:
        """Removes each folder that has been neither mounted nor handed out for `grace` seconds.

        The wait gives the kubelet time to record a reply that it has only just received.
        """
        if not (homes := self._homes(resource)):
            return
        # Only the hash is compared, since an earlier instance may have spelled the rest otherwise.
        now, in_use = monotonic(), {Path(path).parent.name for path in mounted()}
        for home in homes:
            with self._lock(home):
                if home.name in in_use:
                    self._unused_since.pop(home, None)
                elif now - self._unused_since.setdefault(home, monotonic()) > grace:
                    shutil.rmtree(home)
                    del self._unused_since[home]

    def _home(self, resource: str, names: str) -> Path:
        return self._root / slug(resource) / hashlib.sha256(names.encode()).hexdigest()[:16]

    def _make(self, home: Path, cards: Sequence[Card]) -> None:
        with self._lock(home):
            self._unused_since.pop(home, None)
            self._write_names(home)
            _link(home / "links", cards)

    def _write_names(self, home: Path) -> None:
        if names := self._unwritten.get(home):
            files.write_atomically(str(home / "cards"), names)
            self._unwritten.pop(home, None)

    @contextlib.contextmanager
    def _lock(self, home: Path) -> Iterator[None]:
        """It times out, or the kubelet's retries for one container would take every writer."""
        with self._freed:
            if not self._freed.wait_for(lambda: home not in self._busy, _WRITE_TIMEOUT):
                raise TimeoutError
            self._busy.add(home)
        try:
            yield
        finally:
            with self._freed:
                self._busy.remove(home)
                self._freed.notify_all()

    def _homes(self, resource: str) -> list[Path]:
        parent = self._root / slug(resource)
        return [parent / name for name in files.list_folder(parent) if _HASH.fullmatch(name)]


def _why(error: OSError) -> str:
    return error.strerror or "the disk does not answer"


def _names(cards: Sequence[Card]) -> str:
    return "".join(sorted({f"{card.name}\n" for card in cards if not card.is_npu}))


def _read_names(path: Path) -> list[str]:
    text = files.read_attribute(path, 1 << 16) if path.is_file() else b""
    return text.decode(errors="replace").split()


def _link(folder: Path, gpus: Sequence[Card]) -> None:
    """Changes the directory in place, since running containers have it mounted."""
    wanted = {link: f"../{node.name}" for gpu in gpus for link, node in by_path_links(gpu)}
    # A disk that takes no writes must not hold up a folder that is right already.
    if not folder.is_dir():
        folder.unlink(missing_ok=True)
        folder.mkdir()
    if folder.stat().st_mode & 0o777 != 0o755:
        folder.chmod(0o755)  # The pod's user has to read it, whatever our umask is.
    for link in folder.iterdir():  # Wrong links go first, since making new ones may fail.
        if link.is_symlink() and os.readlink(link) == wanted.get(link.name):
            del wanted[link.name]
        else:
            link.unlink(missing_ok=True)
    for name, target in wanted.items():
        (folder / name).symlink_to(target)
