"""A CDI spec for each prepared claim, with its devices' nodes as they are now."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdp.allocations import cdi
from fastdp.dra.claims import Allotment, Claim
from fastdp.dra.pool import Entry
from fastdp.dra.store import checked_uid
from fastdp.host import Host, files
from fastdp.inventory.kind import Item
from fastdp.model import ContainerEdits, Mount, Node, combine, is_lost
from fastdp.parsing import names
from fastdp.settings import Cdi


class Spec(NamedTuple):
    text: str | None
    kept_mounts: set[str]  # The host paths that a kind must keep for it.


class Specs:
    def __init__(self, driver: str, config: Cdi, host: Host) -> None:
        self._class, self._config = f"claim-{names.slug(driver)}", config
        self._host, self._writer = host, cdi.SpecWriter(durable=False)
        self.folder = Path(config.directory)
        self.prefix = f"fastdp-{self._class}_"

    def device(self, claim: Claim, index: int) -> str:
        """With the UID in it, since runtimes cache names."""
        return f"fastdp/{self._class}={claim.uid}-{index}"

    def make(self, claim: Claim, entries: Mapping[str, Entry], related: Sequence[Claim]) -> Spec:
        """Leaves out a device that is not there: better no container than the wrong GPU."""
        reachable = {
            each.device: entry
            for other in (claim, *related)
            for each in other.devices
            if (entry := entries.get(each.device)) and not is_lost(entry.faults)
        }
        grants = {
            index: (each, entry, entry.offer.editor.grant([entry.item]))
            for index, each in enumerate(claim.devices)
            if (entry := reachable.get(each.device))
        }
        edits, kept = {}, set[str]()
        for index, (allotment, entry, grant) in grants.items():
            # The runtime does not join values, so each device carries those of its whole request.
            together = [each for each in grants.values() if each[0].request == allotment.request]
            env = _env([(a, g) for a, _, g in together]) | _share_env(claim, index, entry)
            near = [e.item for _, e, _ in together if e.offer is entry.offer]
            own = entry.offer.editor.grant(near).mounts if near[1:] else grant.mounts
            whole = grant._replace(env=env, mounts=_mounts(entry, own, near, reachable.values()))
            if entry.offer.editor.keeps_mounts:
                kept.update(mount.host_path for mount in (*grant.mounts, *own, *whole.mounts))
            whole = whole._replace(
                nodes=[real for n in whole.nodes for real in self._real_nodes(n)]
            )
            groups = cdi.render_groups(entry.item.unit, self._config)
            # A runtime ignores the whole file if one device in it has no edits.
            at_least: cdi.Edits = {"env": [f"FASTDP_CLAIM_UID={claim.uid}"]}
            edits[f"{claim.uid}-{index}"] = cdi.edits(whole, groups) or at_least
        return Spec(cdi.spec(f"fastdp/{self._class}", edits) if edits else None, kept)

    def write(self, uid: str, spec: Spec) -> None:
        self._writer.write(str(self._path(uid)), spec.text)

    def delete(self, uid: str) -> None:
        self._writer.write(str(self._path(uid)), None)

    def may_be_wrong(self, uid: str) -> bool:
        """For a spec whose record is damaged. A node that is newer may be another GPU's."""
        try:
            written, spec = (
                self._path(uid).stat().st_mtime_ns,
                json.loads(self._path(uid).read_bytes()),
            )
            return any(
                os.stat(self._host.local_path(self._host.node_path(node["hostPath"]))).st_mtime_ns
                > written
                for device in spec["devices"]
                for node in device["containerEdits"].get("deviceNodes", ())
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return True

    def uids(self) -> Iterator[str]:
        return (p.stem.removeprefix(self.prefix) for p in self.folder.glob(f"{self.prefix}*.json"))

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

    def _path(self, uid: str) -> Path:
        return self.folder / f"{self.prefix}{checked_uid(uid)}.json"


def _mounts(
    entry: Entry, mounts: Sequence[Mount], near: Sequence[Item], reachable: Iterable[Entry]
) -> list[Mount]:
    """The runtime keeps one mount at each path, and `--bypath links` has one for all the GPUs.

    So that mount is made for every device that a container could have along with this one.
    """
    editor = entry.offer.editor
    far = [each.item for each in reachable if editor.can_grant(each.item)]
    own = {m for item in near for m in item.device.mounts}
    if all(item in near for item in far) or own.issuperset(mounts):
        return list(mounts)
    joint = {mount.container_path: mount for mount in editor.grant(far).mounts}
    return [m if m in own else joint.get(m.container_path, m) for m in mounts]


def _share_env(claim: Claim, index: int, entry: Entry) -> dict[str, str]:
    """Each share has a variable of its own, so no other request or claim can replace it."""
    if not entry.item.unit.hardware.dra_name:
        return {}
    share = claim.devices[index]
    fields = {
        "claim": claim.name,
        "request": share.request,
        "device": share.device,
        "nodes": ":".join(node.container_path for node in entry.item.device.nodes),
        "millicores": share.millicores,
        "memory_bytes": share.memory,
    }
    name = f"FASTDP_SHARE_{claim.uid.upper().replace('-', '_')}_{index}"
    return {name: ",".join(f"{key}={value}" for key, value in fields.items() if value)}


def _env(devices: list[tuple[Allotment, ContainerEdits]]) -> dict[str, str]:
    env = dict(combine([grant for _, grant in devices]).env)
    if all(each.millicores for each, _ in devices):
        env["FASTDP_MILLICORES"] = ",".join(str(each.millicores) for each, _ in devices)
    if all(each.memory for each, _ in devices):
        env["FASTDP_MEMORY_BYTES"] = ",".join(str(each.memory) for each, _ in devices)
    return env
