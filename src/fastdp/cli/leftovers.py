"""`fastdp leftovers`: the part of an uninstall that only a process on the node can do."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from fastdp.allocations.record import AllocationFiles
from fastdp.host import files, statefile
from fastdp.kinds.nvidia.mps.board import Board
from fastdp.kinds.nvidia.mps.control import remove_folders
from fastdp.kubelet import podresources
from fastdp.kubelet.handover import peers
from fastdp.model import Container, Error
from fastdp.observe.control import call_daemons
from fastdp.parsing.names import slug
from fastdp.settings import Config

# An operator may keep other things in the same directory.
_OURS = re.compile(
    r"(wedged|claims|(allocations|by-path|control|cordon|evict|heal|mig|mps|node|refused|roster)-v1)"
    r"(\.damaged)?"
)


def run(config: Config, *, delete: bool) -> None:
    """Prints the names under which pods may hold our devices, and whether a daemon runs."""
    kubelet, state_dir = config.kubelet, config.state_dir
    others = peers.offers([kubelet.device_plugin_path, kubelet.registry])
    stored = AllocationFiles(state_dir, statefile.Writer()).load(until=0)
    plugins = {each.terms.plugin for each in stored.every_allocation() if each.is_ours}
    plugins |= {terms.plugin for terms in (*others.offered, *stored.reservations)}
    plugins.update(files.list_folder(f"{state_dir}/claims"))
    is_running = bool(others.serving or list(call_daemons(state_dir, "look_up")))
    if delete and not is_running:
        users = _users(kubelet.root)
        if held := plugins & users.keys():
            who = users[min(held)]
            raise Error(f"{who.namespace}/{who.pod} needs these files in order to restart")
        _delete(config, users.keys())
    print(json.dumps({"plugins": sorted(plugins), "running": is_running}))


def _users(kubelet_root: str) -> dict[str, Container]:
    """For each resource or DRA driver of any plugin, a container that has one of its devices."""
    pods = podresources.read(kubelet_root)
    users = {each.plugin: who for each in pods.holders for who in each.containers}
    return users | {device[2]: who for device, of in pods.claim_users.items() for who in of}


def _is_needed(spec: Path, in_use: Collection[str]) -> bool:
    """Whether a pod of another release, whose daemon is down, may need this spec.

    The name of NVIDIA's spec does not tell its resources, so any device in use keeps that one.
    """
    return any(slug(name) in spec.name or spec.name == "fastdp-nvidia.json" for name in in_use)


def _delete(config: Config, in_use: Collection[str]) -> None:
    for daemon in Board(config.state_dir, config.host).running():
        remove_folders(daemon)
    found = Path(config.specs.directory).glob("fastdp-*.json")
    specs = (path for path in found if not _is_needed(path, in_use))
    state = (path for path in Path(config.state_dir).glob("*") if _OURS.fullmatch(path.name))
    for path in (*specs, *state):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
