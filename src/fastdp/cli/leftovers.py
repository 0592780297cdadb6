"""`fastdp leftovers`: the part of an uninstall that only a process on the node can do."""

import json
import re
import shutil
from pathlib import Path

from fastdp.allocations.record import AllocationFiles
from fastdp.host import files, statefile
from fastdp.kinds.nvidia.mps.board import Board
from fastdp.kinds.nvidia.mps.control import remove_folders
from fastdp.kubelet import podresources
from fastdp.kubelet.handover import peers
from fastdp.model import Error
from fastdp.observe.control import call_daemons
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
        _refuse_if_held(kubelet.root, plugins)
        _delete(config)
    print(json.dumps({"plugins": sorted(plugins), "running": is_running}))


def _refuse_if_held(kubelet_root: str, plugins: set[str]) -> None:
    pods = podresources.read(kubelet_root)
    users = [who for each in pods.holders if each.plugin in plugins for who in each.containers]
    users += (who for device, of in pods.claim_users.items() if device[2] in plugins for who in of)
    if users:
        raise Error(f"{users[0].namespace}/{users[0].pod} needs these files in order to restart")


def _delete(config: Config) -> None:
    for daemon in Board(config.state_dir, config.host).running():
        remove_folders(daemon)
    specs = Path(config.specs.directory).glob("fastdp-*.json")
    state = (path for path in Path(config.state_dir).glob("*") if _OURS.fullmatch(path.name))
    for path in (*specs, *state):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
