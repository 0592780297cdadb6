"""A CDI spec for each prepared claim, with its devices' nodes as they are now."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from fastdp.allocations import cdi
from fastdp.allocations.claims import Allotment, Claim
from fastdp.allocations.claimstore import checked_uid
from fastdp.allocations.edits import unselected
from fastdp.allocations.state import NodeState
from fastdp.dra import metadata
from fastdp.host import files
from fastdp.inventory.kind import Item
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import ContainerEdits, Mount, Node, combine, is_lost
from fastdp.parsing import names
from fastdp.settings import Config

_SHARE = re.compile(r"FASTDP_SHARE_\w+=.*,device=([^,]+),nodes=([^,]+)")


class Spec(NamedTuple):
    text: str | None
    kept_mounts: set[str]  # The host paths that a kind must keep for it.
    files: dict[str, str]  # The text of each file of our own that it mounts, by its path.


class Specs:
    def __init__(
        self, driver: str, config: Config, state: NodeState, barred: Callable[[], Set[str]]
    ) -> None:
        """No container may start with the claims whose UIDs `barred` gives."""
        self._driver, self._class = driver, f"claim-{names.slug(driver)}"
        self._editor, self._snapshot, self._barred = state.editor, state.snapshot, barred
        self._lock = threading.Lock()  # Each write is checked against the latest snapshot.
        self._config, self._host = config.specs, config.host
        self._writer, self.folder = cdi.SpecWriter(durable=False), Path(config.specs.directory)
        self.prefix = f"fastdp-{self._class}_"

    def device(self, claim: Claim, index: int) -> str:
        """With the UID in it, since runtimes cache names."""
        return f"fastdp/{self._class}={claim.uid}-{index}"

    def make(
        self, claim: Claim, related: Sequence[Claim], setup: Mapping[int, ContainerEdits]
    ) -> Spec | None:
        """Leaves out a device that is not there: better no container than the wrong GPU.

        None if the config has dropped one of its devices, and the spec as it is still holds.
        """
        snapshot = self._snapshot()
        wanted = [each.device for other in (claim, *related) for each in other.devices]
        items = {name: item for name in wanted if (item := self._item(name, snapshot))}
        is_dropped = any(each.device not in items for each in claim.devices)
        if is_dropped and not (setup or self.may_be_wrong(claim.uid)):
            return None
        if is_dropped:
            items |= {name: item for name, item in unselected(snapshot.placement) if name in wanted}
        reachable = {name: item for name, item in items.items() if snapshot.present([item])}
        edit = self._editor.for_claim
        grants = {
            index: (each, item, edit(item, [item]))
            for index, each in enumerate(claim.devices)
            if (item := reachable.get(each.device))
        }
        edits, kept, mounted = {}, set[str](), {}
        for index, (allotment, item, grant) in grants.items():
            # The runtime does not join values, so each device carries those of its whole request.
            together = [each for each in grants.values() if each[0].request == allotment.request]
            env = _env([(a, g) for a, _, g in together]) | _share_env(claim, index, item)
            near = [other for _, other, _ in together if other.resource == item.resource]
            own = edit(item, near).mounts if near[1:] else grant.mounts
            whole = grant._replace(
                env=env, mounts=self._mounts(item, own, near, reachable.values())
            )
            if self._editor.keeps_mounts(item):
                kept.update(mount.host_path for mount in (*grant.mounts, *own, *whole.mounts))
            if item.unit.hardware.is_for_vms:
                path = f"{self._path(claim.uid).with_suffix('')}.{allotment.request}.metadata"
                mounted[path] = metadata.text(claim, [each[:2] for each in together], self._driver)
                inside = metadata.container_path(claim, allotment.request, self._driver)
                whole = whole._replace(mounts=[*whole.mounts, Mount(path, inside)])
            whole = whole._replace(
                nodes=[real for n in whole.nodes for real in self._real_nodes(n)]
            )
            whole = combine([whole, setup[index]]) if index in setup else whole
            groups = cdi.render_groups(item.unit, self._config)
            edits[f"{claim.uid}-{index}"] = cdi.edits(whole, groups) or _no_edits(claim)
        return Spec(cdi.spec(f"fastdp/{self._class}", edits) if edits else None, kept, mounted)

    def write(self, uid: str, spec: Spec) -> None:
        with self._lock:
            for path, content in spec.files.items():
                self._writer.write(path, content)
                os.chmod(path, 0o644)  # A VM's container does not run as root.
            text = spec.text and self._sound(uid, spec.text)
            self._writer.write(str(self._path(uid)), text)

    def withdraw(self) -> None:
        """Removes each entry that is wrong by now. It needs no record, so no state disk."""
        for uid in list(self.uids()):
            with self._lock, contextlib.suppress(FileNotFoundError):
                text = self._path(uid).read_text(errors="replace")
                if (sound := self._sound(uid, text)) != text:
                    self._writer.write(str(self._path(uid)), sound)

    def _sound(self, uid: str, text: str) -> str | None:
        """The spec without the GPUs whose nodes are no longer theirs. None if nothing is left."""
        snapshot = self._snapshot()

        def is_right(entry: Any) -> bool:
            shares = filter(None, map(_SHARE.match, entry.get("env", ())))
            return all(_still_has(share[1], share[2].split(":"), snapshot) for share in shares)

        try:
            entries = {each["name"]: each["containerEdits"] for each in json.loads(text)["devices"]}
            kept = {name: each for name, each in entries.items() if is_right(each)}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        if not kept or uid in self._barred():
            return None
        return text if kept == entries else cdi.spec(f"fastdp/{self._class}", kept)

    def write_aliases(self, claim: Claim) -> None:
        """These names do nothing. They have a file of their own, which 0.2.0 would not rewrite."""
        edits = {f"{claim.uid}-{number}": _no_edits(claim) for number in range(claim.aliases)}
        if edits:
            text = cdi.spec(f"fastdp/again-{self._class}", edits)
            self._writer.write(self._aliases_path(claim.uid), text)

    def alias(self, claim: Claim, index: int) -> str:
        """The newest extra name of one of its devices."""
        number = claim.aliases - len(claim.devices) + index
        return f"fastdp/again-{self._class}={claim.uid}-{number}"

    def delete(self, uid: str) -> None:
        with self._lock:
            for path in self.folder.glob(f"{self._path(uid).stem}.*.metadata"):
                self._writer.write(str(path), None)
            self._writer.write(str(self._path(uid)), None)
            self._writer.write(self._aliases_path(uid), None)

    def may_be_wrong(self, uid: str) -> bool:
        """For a spec that cannot be made again. A node that is newer may be another GPU's."""
        try:
            written = self._path(uid).stat().st_mtime_ns
            spec = json.loads(self._path(uid).read_bytes())
            return any(
                os.stat(self._host.local_path(self._host.node_path(node["hostPath"]))).st_mtime_ns
                > written
                for device in spec["devices"]
                for node in device["containerEdits"].get("deviceNodes", ())
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return True

    def exists(self, uid: str) -> bool:
        return self._path(uid).exists()

    def uids(self) -> Iterator[str]:
        return (p.stem.removeprefix(self.prefix) for p in self.folder.glob(f"{self.prefix}*.json"))

    def _item(self, name: str, snapshot: Snapshot) -> Item | None:
        """A claim keeps its GPU, although that may have gone to another driver or API since."""
        moved = (item for item in snapshot.placement.items if item.unit.hardware.dra_name == name)
        return snapshot.placement.by_id(self._driver).get(name) or next(moved, None)

    def _mounts(
        self, item: Item, mounts: Sequence[Mount], near: Sequence[Item], reachable: Iterable[Item]
    ) -> list[Mount]:
        """The runtime keeps one mount at each path, and `--bypath links` has one for all the GPUs.

        So that mount is made for every device that a container could have along with this one.
        """
        far = [each for each in reachable if self._editor.go_together(each, item)]
        own = {m for each in near for m in each.device.mounts}
        if all(each in near for each in far) or own.issuperset(mounts):
            return list(mounts)
        joint = {mount.container_path: mount for mount in self._editor.for_claim(item, far).mounts}
        return [m if m in own else joint.get(m.container_path, m) for m in mounts]

    def _real_nodes(self, node: Node) -> Iterator[Node]:
        """A runtime follows no symlink and enters no directory for a CDI spec, so we do."""
        host = self._host
        real = host.real_path(host.node_path(node.host_path))
        if not os.path.isdir(folder := host.local_path(real)):
            yield Node(host.reported_path(real), node.container_path, permissions=node.permissions)
            return
        for name in files.list_folder(folder):
            if not os.path.islink(f"{folder}/{name}"):
                paths = f"{host.reported_path(real)}/{name}", f"{node.container_path}/{name}"
                yield from self._real_nodes(Node(*paths, permissions=node.permissions))

    def _aliases_path(self, uid: str) -> str:
        return f"{self.folder}/fastdp-again-{self._class}_{checked_uid(uid)}.json"

    def _path(self, uid: str) -> Path:
        return self.folder / f"{self.prefix}{checked_uid(uid)}.json"


def _no_edits(claim: Claim) -> cdi.Edits:
    """A runtime ignores the whole file if one device in it has none."""
    return {"env": [f"FASTDP_CLAIM_UID={claim.uid}"]}


def _still_has(device: str, paths: Sequence[str], snapshot: Snapshot) -> bool:
    """False if the GPU is lost or has other nodes, or has gone and left its nodes to another."""
    nodes = {f"/dev/{path.rpartition('/dev/')[2]}" for path in paths}
    if unit := snapshot.placement.by_dra_name.get(device):
        return nodes.issuperset(unit.nodes) and not is_lost(snapshot.faults.get(unit.key, ()))
    return nodes.isdisjoint(snapshot.placement.by_node)


def _share_env(claim: Claim, index: int, item: Item) -> dict[str, str]:
    """Each share has a variable of its own, so no other request or claim can replace it."""
    if not item.unit.hardware.dra_name:
        return {}
    share = claim.devices[index]
    fields = {
        "claim": claim.name,
        "request": share.request,
        "device": share.device,
        "nodes": ":".join(node.container_path for node in item.device.nodes),
        "millicores": share.millicores,
        "memory_bytes": share.memory,
    }
    number = index if share.position is None else share.position
    name = f"FASTDP_SHARE_{claim.uid.upper().replace('-', '_')}_{number}"
    return {name: ",".join(f"{key}={value}" for key, value in fields.items() if value)}


def _env(devices: list[tuple[Allotment, ContainerEdits]]) -> dict[str, str]:
    env = dict(combine([grant for _, grant in devices]).env)
    if all(each.millicores for each, _ in devices):
        env["FASTDP_MILLICORES"] = ",".join(str(each.millicores) for each, _ in devices)
    if all(each.memory for each, _ in devices):
        env["FASTDP_MEMORY_BYTES"] = ",".join(str(each.memory) for each, _ in devices)
    return env
