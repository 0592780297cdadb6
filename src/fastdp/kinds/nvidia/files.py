"""The driver's files that a container needs, and the hooks of NVIDIA's toolkit."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fastdp.host import files
from fastdp.kinds.nvidia.roots import LIBRARY_FOLDERS, PROGRAM_FOLDERS, TRIPLET, Root
from fastdp.model import Mount, Node

# Debian's loader looks in the first with no cache, and Red Hat's in the second.
_INSIDE = (f"/usr/lib/{TRIPLET}", "/usr/lib64")
_OWN_VERSION = re.compile(r"/libnvidia-(egl-[^/]+|nvvm70|api)\.so\.[^/]+$")
_PROGRAMS = (
    *("smi", "debugdump", "persistenced", "imex", "imex-ctl"),
    *("cuda-mps-control", "cuda-mps-server"),
)
_LOADERS_FILES = (  # By these, OpenCL, EGL and Vulkan find the libraries.
    "OpenCL/vendors/nvidia.icd",
    "glvnd/egl_vendor.d/*nvidia*.json",
    "egl/egl_external_platform.d/*nvidia*.json",
    "vulkan/*.d/nvidia_*.json",
    "nvidia/nvoptix.bin",
)
_SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
_TOOLS = (
    "/usr/local/nvidia/toolkit/nvidia-cdi-hook",
    "/usr/bin/nvidia-cdi-hook",
    "/usr/bin/nvidia-ctk",
)
_WSL = "/usr/lib/wsl"
_TEGRA_LISTS = "/etc/nvidia-container-runtime/host-files-for-container.d"


class Files(NamedTuple):
    mounts: list[Mount]
    nodes: list[Node]
    folders: list[str]  # Where the container has the libraries.
    lacks: str | None = None


def of_driver(root: Root, version: str) -> Files:
    mounts = list(_as_libraries(root, _libraries(root, version)))
    for name in (f"nvidia-{each}" for each in _PROGRAMS):
        mounts += _first(root, (f"{each}/{name}" for each in PROGRAM_FOLDERS), f"/usr/bin/{name}")
    shared = [f"{top}/{each}" for top in ("/etc", "/usr/share") for each in _LOADERS_FILES]
    for path in _matching(root, *shared, f"/lib/firmware/nvidia/{version}/gsp*.bin"):
        mounts += _first(root, [path], path)
    for name in _SOCKETS:
        mounts += _first(root, (f"/run/{name}", f"/var/run/{name}"), f"/run/{name}")
    has_cuda = any(each.container_path.endswith("/libcuda.so.1") for each in mounts)
    lacks = f"libcuda.so.{version} is missing from the driver at {root.on_node or '/'}"
    return Files(mounts, [], list(_INSIDE), None if has_cuda else lacks)


def wsl_stores(root: Root) -> list[str]:
    """The folders in which Windows shares NVIDIA's driver."""
    return [os.path.dirname(path) for path in _matching(root, f"{_WSL}/drivers/*/libcuda.so.1.1")]


def of_wsl(root: Root) -> Files:
    """The libraries in `lib` only load those in the stores, by their full paths."""
    shims = {os.path.basename(path): path for path in _matching(root, f"{_WSL}/lib/*.so*")}
    mounts = [Mount(root.on_node + store, store) for store in wsl_stores(root)]
    mounts += _as_libraries(root, shims)
    mounts += _first(root, [f"{_WSL}/lib/nvidia-smi"], "/usr/bin/nvidia-smi")
    lacks = None if "libcuda.so.1" in shims else f"libcuda.so.1 is missing from {_WSL}/lib"
    return Files(mounts, [], list(_INSIDE), lacks)


def of_tegra(root: Root, local_dev: str, host_dev: str) -> Files:
    """JetPack lists what a container needs, in lines like `lib, /usr/lib/libcuda.so.1.1`."""
    mounts, nodes = list[Mount](), list[Node]()
    for name in _matching(root, f"{_TEGRA_LISTS}/*.csv"):
        text = Path(root.local + name).read_text(errors="replace")
        for sort, path in re.findall(r"^\s*(dev|lib|sym|dir)\s*,\s*(/\S+)", text, re.MULTILINE):
            if sort == "dev":
                found = glob.glob(path.removeprefix("/dev/"), root_dir=local_dev)
                real = (n for n in sorted(found) if _is_node(f"{local_dev}/{n}"))
                nodes += [Node(f"{host_dev}/{each}", f"/dev/{each}") for each in real]
            else:
                mounts += [m for each in _matching(root, path) for m in _first(root, [each], each)]
    paths = [each.container_path for each in mounts]
    folders = sorted({os.path.dirname(path) for path in paths if ".so" in os.path.basename(path)})
    has_cuda = nodes and any("/libcuda.so" in path for path in paths)
    lacks = None if has_cuda else f"{_TEGRA_LISTS} does not list the GPU's nodes and libcuda"
    return Files(mounts, nodes, folders, lacks)


def has_runtime(node: Root) -> bool | None:
    if not node.is_visible:
        return None
    folders = "/usr/local/nvidia/toolkit", "/usr/bin", "/usr/local/bin"
    return any(node.resolve(f"{folder}/nvidia-container-runtime") for folder in folders)


def hooks(node: Root, named: str, version: str | None, folders: Iterable[str]) -> list[list[str]]:
    """The commands to run for a new container, if the node has NVIDIA's toolkit.

    They fill the loader's cache, and prefer an image's own libcuda where that is newer.
    """
    tool = next((path for path in (named, *_TOOLS) if path and node.resolve(path)), None)
    if not (tool and node.is_visible):
        return []
    program = node.local + str(node.resolve(f"{tool}.real") or node.resolve(tool))
    wanted = {
        "enable-cuda-compat": [f"--host-driver-version={version}"] if version else None,
        "update-ldcache": [f"--folder={folder}" for folder in folders],
        "disable-device-node-modification": [] if version else None,
    }
    known = _known_hooks(program, files.version(program), *wanted)
    command = [tool, "hook"] if tool.endswith("nvidia-ctk") else [tool]
    return [[*command, name, *more] for name in known if (more := wanted[name]) is not None]


@lru_cache(maxsize=1)
def _known_hooks(program: str, _version: object, *names: str) -> list[str]:
    """Before 1.18 the toolkit fails the container for a hook that it lacks. We cannot run it."""
    content = Path(program).read_bytes()
    return [name for name in names if name.encode() in content]


def _libraries(root: Root, version: str) -> dict[str, str]:
    """Each name under which the node has one of the driver's libraries, and the file behind it."""
    found: dict[str, str] = {}
    for folder in LIBRARY_FOLDERS:
        if found and folder == "/usr/lib":  # Beside a lib64, it holds those for 32 bits.
            break
        real = root.resolve(folder)
        for part in ("", "vdpau/", "gbm/") if real else ():
            for name in files.list_folder(f"{root.local}{real}/{part}"):
                path = re.search("nv|cuda", name) and root.resolve(f"{real}/{part}{name}")
                if path and (path.endswith(f".so.{version}") or _OWN_VERSION.search(path)):
                    found.setdefault(part + name, path)
    if cuda := found.get(f"libcuda.so.{version}"):
        return found | {"libcuda.so.1": cuda, "libcuda.so": cuda}
    return found


def _as_libraries(root: Root, libraries: dict[str, str]) -> Iterator[Mount]:
    """A mount under each name takes the place of the links, which only a hook could make."""
    for name, path in sorted(libraries.items()):
        for folder in _INSIDE:
            yield from _first(root, [path], f"{folder}/{name}")


def _matching(root: Root, *patterns: str) -> Iterator[str]:
    for pattern in patterns:
        yield from (
            f"/{path}" for path in sorted(glob.glob(pattern[1:], root_dir=f"{root.local}/"))
        )


def _first(root: Root, paths: Iterable[str], inside: str) -> list[Mount]:
    """The runtime would follow a link from the node's root, and not from the driver's."""
    real = next(filter(None, map(root.resolve, paths)), None)
    return [Mount(root.on_node + real, inside)] if real else []


def _is_node(path: str) -> bool:
    return not (os.path.islink(path) or os.path.isdir(path))
