"""Saves a socket from a starting kubelet, which deletes every socket but leaves folders alone.

Linking the socket back is much quicker than starting another gRPC server, and pods that start
before we have registered again fail for good.
"""

import contextlib
import os

from fastdp.parsing.names import slug


class SpareSocket:
    """Any step may fail, since a new socket will do as well. Instances share the folder."""

    def __init__(self, directory: str, resource: str) -> None:
        self._folder = os.path.join(directory, f".spare-{slug(resource)}")

    def keep(self, path: str) -> None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder)
            os.link(path, self._link(path))

    def restore(self, path: str) -> bool:
        try:
            os.link(self._link(path), path)
        except OSError:
            return False
        return True

    def remove(self) -> None:
        """This also takes what a killed instance left."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                os.unlink(os.path.join(self._folder, name))
            os.rmdir(self._folder)

    def _link(self, path: str) -> str:
        return os.path.join(self._folder, path.rpartition("-")[2])
