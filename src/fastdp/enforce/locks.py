"""Lets only one instance evict a resource's pods, since two overlap during an update."""

import fcntl
import os
from collections.abc import Set
from pathlib import Path

from fastdp.host.files import ensure_folder
from fastdp.model import Error
from fastdp.parsing.names import slug


class Locks:
    """A lock is on STATE_DIR/evict-v1/RESOURCE, and the kernel frees it when its process ends."""

    def __init__(self, state_dir: str) -> None:
        self._folder = Path(state_dir, "evict-v1")
        self._held: dict[str, int] = {}  # A descriptor for each resource.
        try:
            ensure_folder(self._folder)
        except OSError as error:
            why = error.strerror
            raise Error(f"--enforce evict needs --state-dir {state_dir}: {why}") from None

    def take(self, resources: Set[str]) -> set[str]:
        """Returns those that are ours, and lets go of any that are no longer asked for."""
        for resource in self._held.keys() - resources:
            os.close(self._held.pop(resource))
        for resource in resources - self._held.keys():
            (path := self._folder / slug(resource)).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
            else:
                self._held[resource] = descriptor
        return set(self._held)
