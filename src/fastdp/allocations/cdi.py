"""A CDI spec of a resource's GPUs.

The kubelet replays old Allocate replies, but the runtime reads the spec anew for each container.
So a reply that says only "card0" stays right when card0 gets another render node.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from fastdp.host import files
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.unit import Unit
from fastdp.model import ContainerEdits, Device, Node, is_lost
from fastdp.parsing.names import cdi_class
from fastdp.runtime.logs import WarnOnce
from fastdp.settings import Cdi

log = logging.getLogger(__name__)

Edits = dict[str, object]


class NewNode(Node):
    """A character device that the runtime makes by its numbers, since the host may lack it."""

    numbers: tuple[int, int]

    def __init__(self, path: str, major: int, minor: int) -> None:
        super().__init__(path, permissions="rw")
        vars(self).update(numbers=(major, minor))


class SpecWriter:
    """Writes specs so that a failure never leaves an outdated one, which could name another GPU."""

    def __init__(self, *, durable: bool) -> None:
        self._durable = durable
        self._written: dict[str, int] = {}  # A hash of each file's text, by its path.

    def write(self, path: str, text: str | None) -> None:
        """None removes the file, since a spec with no devices is invalid. Raises OSError."""
        if text is None:
            self._written.pop(path, None)
            if os.path.exists(path):
                os.unlink(path)
            return
        try:
            files.write_atomically(path, text, durable=self._durable)
        except OSError:
            if self._written.get(path) != hash(text):
                self.write(path, None)
            raise
        self._written[path] = hash(text)


class CdiSpec:
    """The file stays when we exit: containers that restart meanwhile need it."""

    def __init__(self, resource: str, snapshot: Callable[[], Snapshot], config: Cdi) -> None:
        name = cdi_class(resource)
        self._resource, self._snapshot, self._config = resource, snapshot, config
        self._kind, self._path = f"fastdp/{name}", f"{config.directory}/fastdp-{name}.json"
        self._writer, self._problem = SpecWriter(durable=True), WarnOnce(log)
        self._lock = threading.Lock()  # Whoever writes the file last has read the latest state.
        self._written: tuple[Snapshot, object] | None = None  # From what, and the file's version.

    def sync(self) -> bool:
        """Returns whether the file is now up to date. If nothing has changed, it costs one stat."""
        with self._lock:
            snapshot, (earlier, version) = self._snapshot(), self._written or (None, None)
            try:
                is_current = earlier and snapshot.offers_the_same_as(earlier)
                if not is_current or version != files.version(self._path):
                    self._written, devices = None, dict(self._devices(snapshot))
                    self._writer.write(self._path, spec(self._kind, devices) if devices else None)
                    self._written = snapshot, files.version(self._path)
            except OSError as error:
                self._problem.warn(
                    f"cannot write {self._path} ({error.strerror}): "
                    "giving plain device nodes instead"
                )
                return False
            self._problem.clear()
            return True

    def edits(self, items: Sequence[Item], plain: ContainerEdits) -> ContainerEdits:
        """Replaces the nodes and mounts of plain edits with names from the spec."""
        names = [item.unit.name for item in items]
        # The runtime does not join values, so only a lone GPU's variables can come from the spec.
        if len(items) == 1 and items[0].device.env:
            names.append(f"{names[0]}.env")
        ours = [f"{self._kind}={name}" for name in names]
        return plain._replace(nodes=(), mounts=(), cdi_devices=(*ours, *plain.cdi_devices))

    def _devices(self, snapshot: Snapshot) -> Iterator[tuple[str, Edits]]:
        """The resource's GPUs, and those that its pods still hold under the same names."""
        held = {
            (t.device, t.key)
            for _, t, *_ in snapshot.every_allocation()
            if t.plugin == self._resource
        }
        for entry in snapshot.placement.entries:
            unit = entry.unit
            is_own = isinstance(entry, Item) and entry.terms.plugin == self._resource
            is_there = entry.kind.is_hardware and not is_lost(snapshot.faults.get(unit.key, ()))
            if is_there and (is_own or (unit.name, unit.key) in held):
                paths = map(entry.kind.config.host.reported_path, unit.nodes)
                device = (
                    entry.device
                    if isinstance(entry, Item)
                    else Device("", nodes=[*map(Node, paths)])
                )
                nodes = edits(
                    ContainerEdits(device.nodes, device.mounts), render_groups(unit, self._config)
                )
                yield unit.name, nodes
                if device.env or not is_own:  # A reply may name it, and no entry may be empty.
                    yield f"{unit.name}.env", edits(ContainerEdits(env=device.env), []) or nodes


def spec(kind: str, devices: Mapping[str, Edits], common: Edits | None = None) -> str:
    """A container gets `common` once, with any of the devices."""
    # A runtime ignores a file whose version it does not know, so claim the lowest that fits.
    version = "0.7.0" if any("additionalGids" in each for each in devices.values()) else "0.5.0"
    listed = [{"name": name, "containerEdits": each} for name, each in devices.items()]
    whole: Edits = {"cdiVersion": version, "kind": kind, "devices": listed}
    return json.dumps(whole | {"containerEdits": common} if common else whole) + "\n"


def edits(
    grant: ContainerEdits, groups: Sequence[int], hooks: Sequence[Sequence[str]] = ()
) -> Edits:
    """`hooks` are commands that the runtime runs on the host, before the container starts."""
    parts = {
        "deviceNodes": list(map(_node, grant.nodes)),
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": ["bind", "ro" if mount.read_only else "rw"],
            }
            for mount in grant.mounts
        ],
        "env": [f"{key}={value}" for key, value in grant.env.items() if key],
        "additionalGids": list(groups),
        "hooks": [{"hookName": "createContainer", "path": each[0], "args": each} for each in hooks],
    }
    return {key: value for key, value in parts.items() if value}


def render_groups(unit: Unit, config: Cdi) -> list[int]:
    return [unit.hardware.group] if config.render_group and unit.hardware.group else []


def _node(node: Node) -> Edits:
    source: Edits = {"hostPath": node.host_path}
    if isinstance(node, NewNode):
        source = {"type": "c", "major": node.numbers[0], "minor": node.numbers[1]}
    return {"path": node.container_path, **source, "permissions": _rwm(node.permissions)}


def _rwm(permissions: str) -> str:
    """A runtime ignores a whole spec for one other letter, or one variable with no name."""
    return "".join(letter for letter in permissions if letter in "rwm")
