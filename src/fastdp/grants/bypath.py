"""`--bypath links`: a directory of real by-path symlinks for each set of GPUs handed out.

STATE_DIR/by-path-v1/RESOURCE/HASH holds `cards`, the set's card names, and `links`, which
containers mount. The kubelet replays that mount after a reboot, so the links follow the names.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from fastdp import files, limits
from fastdp.logs import Complaint
from fastdp.model import Error
from fastdp.sources.gpus import Gpu, by_path_links

log = logging.getLogger(__name__)


class LinkFolders:
    def __init__(self, resource: str, state_dir: str) -> None:
        self._root = Path(state_dir, "by-path-v1", limits.slug(resource))
        self._complaint = Complaint(log)
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"--bypath links needs --state-dir {state_dir}: {error.strerror}") from None

    def folder(self, gpus: Sequence[Gpu]) -> str | None:
        """The directory for a container with these GPUs, unless it cannot be made."""
        names = "".join(sorted(f"{gpu.name}\n" for gpu in gpus))
        home = self._root / hashlib.sha256(names.encode()).hexdigest()[:16]
        try:
            files.write_atomically(str(home / "cards"), names)
            _link(home / "links", gpus)
        except OSError as error:
            self._complaint.make(f"cannot make by-path links in {self._root}: {error.strerror}")
            return None
        return str(home / "links")

    def sync(self, gpus: Sequence[Gpu]) -> None:
        try:
            for cards in self._root.glob("*/cards"):
                names = cards.read_text(errors="replace").split()
                _link(cards.with_name("links"), [gpu for gpu in gpus if gpu.name in names])
        except OSError as error:
            self._complaint.make(f"cannot keep by-path links in {self._root}: {error.strerror}")


def _link(folder: Path, gpus: Sequence[Gpu]) -> None:
    """Changes the directory in place, since running containers have it mounted."""
    wanted = {link: f"../{node.name}" for gpu in gpus for link, node in by_path_links(gpu.card)}
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)  # whatever our umask, the pod's user has to read it
    for link in folder.iterdir():
        if link.is_symlink() and os.readlink(link) == wanted.get(link.name):
            del wanted[link.name]
        else:
            link.unlink(missing_ok=True)
    for name, target in wanted.items():
        (folder / name).symlink_to(target)
