"""Reaches the API server through `kubectl proxy`, on a socket that only this user can open.

So every kubeconfig, credential plugin and proxy setting works exactly as it does for kubectl.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Self

from fastdp.model import Error

# It outlasts a Ctrl-C, so that we can tidy up. It ends when our pipe closes, even if we are killed.
_GUARD = """
trap '' INT
(read -r _ <"/dev/fd/$0"; rm -rf "$1"; kill $$) >/dev/null 2>&1 &
shift
exec kubectl "$@"
"""


class Proxy:
    def __init__(self, flags: Sequence[str]) -> None:
        if not shutil.which("kubectl"):
            raise Error("kubectl is not on the PATH")
        self.flags, folder = flags, tempfile.mkdtemp(prefix="fastdp-")
        self._socket, (watched, self._alive) = f"{folder}/api", os.pipe()
        command = ["proxy", f"--unix-socket={self._socket}", "--disable-filter", *flags]
        # A credential plugin may ask the user something, so stdin and stderr stay ours.
        self._process = subprocess.Popen(
            ["sh", "-c", _GUARD, str(watched), folder, *command],
            stdout=subprocess.PIPE,
            pass_fds=[watched],
        )
        os.close(watched)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._alive)
        self._process.wait()

    def socket(self) -> str:
        """Waits until it listens."""
        if not (self._process.stdout and self._process.stdout.readline()):
            raise Error("kubectl cannot use this kubeconfig, for the reason above")
        return self._socket

    def namespace(self) -> str:
        """That of the context."""
        command = ["kubectl", "config", "view", "--minify", "-ojsonpath={..namespace}", *self.flags]
        return subprocess.run(command, capture_output=True, text=True).stdout or "default"
