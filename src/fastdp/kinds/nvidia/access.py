"""Finds out how containers can get at the GPUs, and keeps the CDI spec that gives them."""

import contextlib
import glob
import logging
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic

from fastdp.allocations import cdi
from fastdp.host import is_the_nodes
from fastdp.host.files import list_folder, read_bytes, version
from fastdp.kinds.nvidia import files, roots
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.records import CDI_KIND, CONTROL_NODES, Access, Card, bare
from fastdp.kinds.nvidia.roots import Root
from fastdp.model import ContainerEdits, Error, Mount, Node
from fastdp.runtime.calls import Calls
from fastdp.settings import Config

log = logging.getLogger(__name__)

_FEATURES = {
    "gdrcopy": ["gdrdrv"],
    "gds": ["nvidia-fs*"],
    "mofed": ["infiniband/uverbs*", "infiniband/rdma_cm"],
}
_CHANNELS = "nvidia-caps-imex-channels"
_NEEDED = ("nvidiactl", "nvidia-uvm")
_RETRY = 60.0  # Seconds.
_STATIC_SPECS = "/etc/cdi"
# Where CDI gives the GPUs, this keeps NVIDIA's runtime from adding them again.
_ENV = {"NVIDIA_VISIBLE_DEVICES": "void"}


class Spec:
    """The file stays when we exit: containers that restart meanwhile need it."""

    def __init__(self, directory: str) -> None:
        self._path, self._writer = f"{directory}/fastdp-nvidia.json", cdi.SpecWriter(durable=False)
        self._text: str | None = None
        self._written: tuple[str | None, object] | None = None  # With the file's version.
        self._writes = Calls(2.0)  # The kubelet admits no other pod while it waits for us.

    def replace(self, text: str | None) -> None:
        self._text = text
        self.restore()

    def restore(self) -> None:
        """Thread-safe. Raises Error. A spec that we never wrote may be another instance's."""
        try:
            while (self._text or self._written) and self._text != self._write():
                pass
        except OSError as error:
            raise Error(f"cannot write {self._path}: {error.strerror or error}") from None

    def _write(self) -> str | None:
        def write() -> str | None:
            text = self._text
            if self._written != (text, version(self._path) or "missing"):
                self._writer.write(self._path, text)
                self._written = (text, version(self._path)) if text else None
            return text

        return self._writes.start(None, write).answer()


class Provider:
    """For one thread at a time. Without a `spec`, it only looks."""

    def __init__(self, config: Config, spec: Spec | None) -> None:
        self._host, self._directory, self._spec = config.host, config.specs.directory, spec
        self._retry_at: dict[str, float] = {}  # For each node that could not be made.

    def provide(
        self, cards: Sequence[Card], root: Root, options: Options, *, works: bool
    ) -> Access:
        """Unless the driver `works`, someone may be unloading it, and we must load no module."""
        access = Access(*roots.dev_folder(self._host, options, root))
        node, found = roots.node_root(self._host, root), self._files(cards, root, access)
        has_spec = bool(found and root.is_visible and is_the_nodes(self._directory))
        if has_spec and works and self._spec:
            self._make_nodes(cards, root, access)
        access = access._replace(
            control_nodes=tuple(self._nodes(access, *CONTROL_NODES)),
            features=dict(self._features(root, access)),
            has_spec=has_spec,
            has_runtime=files.has_runtime(node),
        )
        text = None
        if found and has_spec:
            access = access._replace(lacks=dict(self._lacks(cards, found, access)))
            driver = cards[0].gpu.driver_version
            hooks = files.hooks(node, options.nvidia_ctk_path, driver, found.folders)
            text = self._text(cards, found, hooks, access)
        elif node.is_visible and is_the_nodes(self._directory):
            access = access._replace(others_define=self._toolkits_devices(node))
        try:
            if self._spec:
                self._spec.replace(text)
        except Error as error:
            return access._replace(lacks={uuid: str(error) for uuid, _ in _devices(cards)})
        return access

    def _files(self, cards: Sequence[Card], root: Root, access: Access) -> files.Files | None:
        match [card.gpu for card in cards]:
            case [gpu] if gpu.uuid == "tegra":
                return files.of_tegra(root, access.local_dev, access.host_dev)
            case [gpu] if gpu.uuid == "all":
                return files.of_wsl(root)
            case [gpu, *_] if root.library():
                return files.of_driver(root, str(gpu.driver_version))
        return None

    def _text(
        self, cards: Sequence[Card], found: files.Files, hooks: list[list[str]], access: Access
    ) -> str | None:
        drm = {card.gpu.uuid: card.drm_nodes for card in cards}
        devices = {
            uuid: cdi.edits(
                ContainerEdits(self._nodes(access, *nodes, *drm.get(uuid, ())), env=_ENV), ()
            )
            for uuid, nodes in _devices(cards)
            if uuid not in access.lacks
        }
        common = ContainerEdits([*access.control_nodes, *found.nodes], found.mounts)
        return cdi.spec(CDI_KIND, devices, cdi.edits(common, (), hooks)) if devices else None

    def _lacks(
        self, cards: Sequence[Card], found: files.Files, access: Access
    ) -> Iterator[tuple[str, str]]:
        common = _NEEDED if cards[0].gpu.address else ()
        for uuid, nodes in _devices(cards):
            if missing := _missing(access, *common, *nodes):
                advice = "install nvidia-modprobe on the node, or have its boot make the nodes"
                yield uuid, f"{access.host_dev}/{missing[0]} is missing: {advice}"
            elif uuid.startswith("MIG") and not nodes[2:]:
                yield uuid, "/proc/driver/nvidia-caps/mig-minors does not name its nodes"
            elif found.lacks:
                yield uuid, found.lacks

    def _make_nodes(self, cards: Sequence[Card], root: Root, access: Access) -> None:
        """The driver leaves its nodes to the first program that needs them, through this tool."""
        wanted = {"nvidiactl": ["-c", "255"], "nvidia-uvm": ["-u", "-c", "0"]}
        for card in (card for card in cards if card.gpu.address):
            minor = card.gpu.node.removeprefix("nvidia")
            wanted[card.gpu.node] = ["-c", minor]
            for piece in card.slices:
                gi = f"/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{piece.gpu_instance}"
                paths = f"{gi}/access", f"{gi}/ci{piece.compute_instance}/access"
                wanted |= {n: ["-f", p] for n, p in zip(card.nodes(piece)[1:], paths, strict=False)}
        self._retry_at = {name: self._retry_at.get(name, 0) for name in _missing(access, *wanted)}
        tool = cards[0].gpu.address and root.resolve("/usr/bin/nvidia-modprobe")
        for name in [name for name, at in self._retry_at.items() if tool and at <= monotonic()]:
            self._retry_at[name] = monotonic() + _RETRY
            command = [*["chroot", root.local] * bool(root.local), str(tool), *wanted[name]]
            try:
                subprocess.run(command, check=True, timeout=10, capture_output=True)
                log.info("had nvidia-modprobe make %s", name)
            except (OSError, subprocess.SubprocessError) as error:
                log.warning("cannot make %s: %s", name, error)

    def _features(
        self, root: Root, access: Access
    ) -> Iterator[tuple[str, tuple[Node | Mount, ...]]]:
        host = self._host
        # A driver container's /dev lacks the nodes that other drivers made after it had started.
        places = access, Access(host.dev, host.reported_path("/dev"))
        for name, patterns in _FEATURES.items():
            for nodes in filter(None, map(partial(self._matching, patterns), places)):
                paths = ("/run/udev", "/etc/cufile.json") if name == "gds" else ()
                real = {path: root.resolve(path) for path in paths if root.is_visible}
                yield name, (*nodes, *(Mount(root.on_node + r, p) for p, r in real.items() if r))
                break
        for name in list_folder(f"{access.local_dev}/{_CHANNELS}"):
            nodes = self._nodes(access, f"{_CHANNELS}/{name}")
            yield f"imex-{name.removeprefix('channel')}", tuple(nodes)

    def _matching(self, patterns: Sequence[str], access: Access) -> list[Node]:
        found = (n for pattern in patterns for n in glob.glob(pattern, root_dir=access.local_dev))
        return self._nodes(access, *sorted(found))

    def _nodes(self, access: Access, *names: str) -> list[Node]:
        """Those that exist."""
        return [
            Node(f"{access.host_dev}/{name}", self._host.reported_path(f"/dev/{name}"))
            for name in names
            if not _missing(access, name)
        ]

    def _toolkits_devices(self, node: Root) -> frozenset[str]:
        names = set()
        for folder in (self._directory, node.local + _STATIC_SPECS):
            for name in (n for n in list_folder(folder) if n.endswith((".json", ".yaml"))):
                with contextlib.suppress(Error):
                    text = read_bytes(f"{folder}/{name}", 4 << 20).decode(errors="replace")
                    if re.search(r"""\bkind["']?:\s*["']?nvidia\.com/gpu\b""", text):
                        names.update(re.findall(r"""\bname["']?:\s*["']?([-:\w]+)""", text))
        return frozenset(names)


def _devices(cards: Sequence[Card]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each GPU and slice, with its own nodes."""
    for card in cards:
        for piece in (None, *(each for each in card.slices if not each.place)):
            yield (piece or card.gpu).uuid, card.nodes(piece)
        if card.cuts or any(each.place for each in card.slices):
            yield bare(card.gpu), card.nodes(None)


def _missing(access: Access, *names: str) -> list[str]:
    return [name for name in names if not os.path.exists(f"{access.local_dev}/{name}")]
