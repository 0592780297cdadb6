"""The kernel's dmem controller, and the cgroups that the kubelet makes for pods."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fastdp.host.files import list_folder, read_attribute
from fastdp.model import Error
from fastdp.parsing import values

_REGION = re.compile(r"^(\w+/(\S+)/(?:vram\d*|vidmem)) (\d+)$", re.MULTILINE)
# The kubelet's cgroupfs driver makes podUID. Its systemd driver makes a slice, with _ for each -.
_POD = re.compile(r"pod(.+)|.*kubepods(?:-burstable|-besteffort)?-pod(.+)\.slice")
_QOS_CLASSES = ("burstable", "besteffort")  # Guaranteed pods sit beside these two.
_MAX_BYTES = 1 << 16


class Cgroups:
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def regions(self) -> dict[str, dict[str, int]]:
        """The size of each region of VRAM, by its GPU's address and its name."""
        found: dict[str, dict[str, int]] = {}
        for name, address, size in _REGION.findall(_read(self._root / "dmem.capacity")):
            with contextlib.suppress(Error):
                if int(size):
                    found.setdefault(values.address(address), {})[name] = int(size)
        return found

    def pod_parents(self) -> list[Path]:
        """The cgroups in which pods appear. A kubelet with a `cgroupRoot` has them a level down."""
        roots = [self._root / name for name in list_folder(self._root)]
        tops = [self._root / "kubepods", self._root / "kubepods.slice"]
        tops += (
            root / name for root in roots for name in ("kubepods", f"{root.stem}-kubepods.slice")
        )
        tops = [top for top in tops if top.is_dir()]
        return [
            *tops,
            *(path for top in tops for qos in _QOS_CLASSES for path in top.glob(f"*{qos}*")),
        ]

    def pods(self) -> dict[str, Path]:
        """Each pod's cgroup, by its UID."""
        return {
            found[1] or found[2].replace("_", "-"): parent / name
            for parent in self.pod_parents()
            for name in os.listdir(parent)
            if (found := _POD.fullmatch(name))
        }

    def limits(self, pod: Path) -> dict[str, int]:
        return {name: int(size) for name, size in _limits(pod).items() if size.isdecimal()}

    def set_limits(self, pod: Path, limits: Mapping[str, int | None]) -> None:
        """Writes the regions that differ; None lifts a limit. Raises Error unless all now hold."""
        wanted = {name: "max" if size is None else str(size) for name, size in limits.items()}
        try:
            if not (pod / "dmem.max").exists():
                self._enable_for(pod)
            # The kernel takes one region in each write.
            for name, value in sorted(wanted.items() - _limits(pod).items()):
                _write(pod / "dmem.max", f"{name} {value}")
            if not wanted.items() <= _limits(pod).items():
                # Some kernels accept a limit below the present use, and then do not apply it.
                raise Error("the kernel did not take the limit; the pod may already use more")
        except OSError as error:
            file = Path(error.filename or "dmem.max").name
            raise Error(f"cannot write {file}: {error.strerror}") from None

    def _enable_for(self, pod: Path) -> None:
        """A cgroup has a controller only if every cgroup above it passes that down."""
        for ancestor in reversed(pod.relative_to(self._root).parents):
            control = self._root / ancestor / "cgroup.subtree_control"
            if "dmem" not in _read(control).split():
                _write(control, "+dmem")


def _limits(pod: Path) -> dict[str, str]:
    return dict(re.findall(r"^(\S+) (\S+)$", _read(pod / "dmem.max"), re.MULTILINE))


def _read(path: Path) -> str:
    return read_attribute(path, _MAX_BYTES).decode(errors="replace")


def _write(path: Path, line: str) -> None:
    """Never creates the file, so a directory that is not a cgroup cannot pass for one."""
    # Without O_NONBLOCK, a limit below the present use waits for the GPU to give memory back.
    # With it, Linux 7.3 takes nothing away, and grants no more until the pod is under the limit.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    try:
        os.write(descriptor, f"{line}\n".encode())
    finally:
        os.close(descriptor)
