"""One process of nvidia-cuda-mps-control, run from the node's driver.

Only its end is noticed, not a hang. We never send `terminate_client`, so a client that is killed
while its kernels run can take the others with it.
"""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence

from fastdp.host import Host, is_the_nodes
from fastdp.kinds.nvidia import files, roots
from fastdp.kinds.nvidia.mps.board import Daemon
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.roots import Root
from fastdp.model import Error
from fastdp.nvml.records import Gpu

_PROGRAM = "nvidia-cuda-mps-control"
_TIMEOUT = 5  # Seconds.
# It ends with us, and it has the same /dev/shm as its clients.
_WRAPPER = (
    *("setpriv", "--pdeathsig=KILL", "unshare", "--mount", "--propagation=slave"),
    *("sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"'),
)
_FOR_CONTAINERS = b"system_u:object_r:container_file_t:s0"


class Control:
    def __init__(self, daemon: Daemon, host: Host, root: Root, gpus: Sequence[Gpu]) -> None:
        """Returns once it listens and has its limits. Raises Error or OSError."""
        self._host, self._gpus, version = host, gpus, str(gpus[0].driver_version)
        self._bound = self._bindings()
        self._program = f"{_link_driver(daemon, host, root, version)}/{_PROGRAM}"
        self._env = _environment(daemon, os.path.dirname(self._program))
        if not os.path.exists(self._program):
            raise Error(f"the driver at {root.on_node or '/'} has no {_PROGRAM}")
        _make_folders(daemon)
        command = [*_WRAPPER, daemon.shm, self._program, "-f", *["-M"] * daemon.multi_user]
        self.process = subprocess.Popen(
            command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            self._wait_until_it_listens(daemon)
            self._set_limits(daemon)
        except (Error, OSError):
            self.stop()
            raise

    def stop(self) -> None:
        """Its servers go too. One that stayed would keep the GPU from the next daemon's."""
        if self.process.poll() is None:
            with contextlib.suppress(Error, OSError):
                self._send(f"quit -t {_TIMEOUT - 2}")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_outdated(self) -> bool:
        """A driver that was loaded again has forgotten the mode, and may have other files."""
        return self._bindings() != self._bound

    def _bindings(self) -> list[object]:
        bound = roots.bindings(self._host)
        return [bound.get(gpu.address or "") for gpu in self._gpus]

    def _wait_until_it_listens(self, daemon: Daemon) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Error):
                self._send("get_server_list")
                return
            time.sleep(0.01)
        if (status := self.process.poll()) is None:
            raise Error(f"{_PROGRAM} does not listen")
        raise Error(f"{_PROGRAM} exits ({status}){', and may lack multiUser' * daemon.multi_user}")

    def _set_limits(self, daemon: Daemon) -> None:
        """It exits with 0 even if it refuses a command, so each value is read back."""
        if daemon.percent:
            self._send(f"set_default_active_thread_percentage {daemon.percent}")
            self._expect("get_default_active_thread_percentage", f"{daemon.percent}.")
        for index, size in enumerate(daemon.mebibytes):
            if size:
                self._send(f"set_default_device_pinned_mem_limit {index} {size}M")
                shown = f"{size}M", f"{size >> 10}G"
                self._expect(f"get_default_device_pinned_mem_limit {index}", *shown)

    def _expect(self, command: str, *starts: str) -> None:
        if not (answer := self._send(command)).startswith(starts):
            raise Error(f"{_PROGRAM} answers {command} with {answer[:100]!r}")

    def _send(self, command: str) -> str:
        try:
            return subprocess.run(
                [self._program],
                input=f"{command}\n",
                env=self._env,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT,
                check=True,
            ).stdout.strip()
        except subprocess.SubprocessError:
            raise Error(f"{_PROGRAM} does not answer {command}") from None


def remove_folders(daemon: Daemon) -> None:
    """What its clients left in shared memory must not reach the next ones."""
    if os.path.ismount(daemon.shm):
        _run("umount", "--lazy", daemon.shm)
    if os.path.exists(daemon.folder):
        shutil.rmtree(daemon.folder)


def _make_folders(daemon: Daemon) -> None:
    """They outlast a restart, since running containers have them mounted."""
    for folder in daemon.pipe, daemon.shm:
        os.makedirs(folder, exist_ok=True)
    for entry in os.scandir(daemon.pipe):  # A client could have left a link to a file of the node.
        (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    if not os.path.ismount(daemon.shm):  # Otherwise its clients could fill the node's /run.
        _run("mount", "-t", "tmpfs", "-o", "nosuid,nodev,noexec", "shm", daemon.shm)
    for folder in (daemon.pipe, daemon.shm) if os.path.isdir("/sys/fs/selinux") else ():
        os.setxattr(folder, "security.selinux", _FOR_CONTAINERS)


def _link_driver(daemon: Daemon, host: Host, root: Root, version: str) -> str:
    """Returns a folder with only the driver's files: the node's libc would not suit our loader."""
    folder = f"{daemon.folder}/driver"
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    links = {
        f"{folder}/{os.path.basename(inside)}": root.local + path.removeprefix(root.on_node)
        for path, inside in (
            (m.host_path, m.container_path) for m in files.of_driver(root, version).mounts
        )
    }
    if not is_the_nodes("/"):  # A pod has only the nodes that the host had when it started.
        dev = roots.dev_folder(host, Options(), root)[0]
        links |= {f"/dev/{name}": f"{dev}/{name}" for name in glob.glob("nvidia*", root_dir=dev)}
    for link, target in links.items():
        if not os.path.lexists(link):
            os.symlink(target, link)
    return folder


def _environment(daemon: Daemon, driver: str) -> dict[str, str]:
    """The limits are here too, for a client that connects before they have been set."""
    sizes = (f"{index}={size}M" for index, size in enumerate(daemon.mebibytes) if size)
    env = {
        "PATH": f"{driver}:{os.defpath}",
        "LD_LIBRARY_PATH": driver,
        "CUDA_VISIBLE_DEVICES": ",".join(daemon.gpus),
        "CUDA_MPS_PIPE_DIRECTORY": daemon.pipe,
        "CUDA_MPS_LOG_DIRECTORY": daemon.folder,
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(daemon.percent or ""),
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(sizes),
    }
    return {name: value for name, value in env.items() if value}


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, errors="replace")
    if done.returncode:
        raise Error(done.stderr.strip().partition("\n")[0])
