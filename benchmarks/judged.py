"""A plugin with a node to itself, timed by the Go kubelet in judge/."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fastdp.kinds.drm.scanner import SETTLE
from fastdp.observe.control import call_daemons
from fastdp.testing import FakeTree

from harness import FASTDP, REPO, Node
from measure import GPUS, plug
from nvidia_node import GPU, NO_INSTANCE, Nvidia

JUDGE, BASELINE = REPO / "build/go/judge", REPO / "build/go/baseline"
PEER, NVIDIA_PEER = os.environ.get("PEER"), os.environ.get("NVIDIA_PEER")
_AT_KUBELET_PATH = """
mount -t tmpfs none /var/lib && mkdir -p /var/lib/kubelet &&
ln -s "$0" /var/lib/kubelet/device-plugins && exec "$@"
"""


def fastdp(rig, command=FASTDP):
    return [*command, *rig.node.flags(), "--shared-dev-num", rig.shares]


def baseline(rig):
    places = "--prefix", rig.node.tree.root, "--device-plugin-path", rig.device_plugin_path
    return [BASELINE, *places, "--shared-dev-num", rig.shares]


def floor(rig):
    places = rig.node.tree.root, rig.device_plugin_path
    return [sys.executable, Path(__file__).with_name("floor.py"), *places, rig.shares]


def peer(rig):
    paths = [{"path": f"{rig.node.tree.root}/dev/dri/{name}*"} for name in ("card", "renderD")]
    device = json.dumps({"name": "gpu", "groups": [{"paths": paths}]})
    places = "--listen", "127.0.0.1:0", "--plugin-directory", rig.device_plugin_path
    return [PEER, "--device", device, *places]


def fastdp_for_nvidia(rig, command=FASTDP):
    places = *rig.node.flags(), "--nvidia-driver-root", rig.driver.root
    return [*command, *places, "--resource", GPU]


def nvidia_peer(rig):
    """The kubelet's folder is built into it, so it gets a mount namespace."""
    under = "unshare", "-Urm", "sh", "-c", _AT_KUBELET_PATH, rig.device_plugin_path
    library = "env", f"LD_LIBRARY_PATH={rig.driver.folder}"
    return [*under, *library, NVIDIA_PEER, "--device-discovery-strategy=nvml"]


def take_losses(bench, rigs, timers, rounds):
    """Each timer takes GPUs from the rigs, which have started, and each round gives them back."""

    def restore():
        for each in rigs:
            each.restore()
        time.sleep(SETTLE)  # fastdp's scan after an event must not fall in another's sample.

    return bench.take_turns(timers, rounds, after=restore)


class Rig:
    """8 fake GPUs, a judge, and the plugin whose command line `plugin(rig)` gives.

    The methods that time something return seconds.
    """

    def __init__(self, plugin, shares=1):
        self.root = Path(
            tempfile.mkdtemp(prefix="rig", dir="/dev/shm")
        )  # A real /dev is in memory.
        self.device_plugin_path = self.root / "device-plugins"
        self.device_plugin_path.mkdir()
        self.node, self.shares = Node(FakeTree(self.root / "tree"), self), shares
        self._gpus, self._lost = self._make_gpus(), []
        self._command, self.process = plugin(self), None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._judge = self.node.spawn([JUDGE, self.device_plugin_path], **pipes).popen
        self._answer()

    def start(self):
        began = time.monotonic()
        self.process = self.node.spawn(self._command, stdout=subprocess.DEVNULL)
        return self._ask("await", GPUS * self.shares, began)

    def start_and_stop(self):
        seconds = self.start()
        self.process.stop()
        return seconds

    def unplug(self, count=1):
        """The last ones, which a plugin that pairs nodes by order can lose like any other."""
        # The kernel removes the render node first.
        self._lost = [path for gpu in self._gpus[-count:] for path in gpu.nodes[::-1]]
        return self._ask("unplug", (GPUS - count) * self.shares, *self._lost)

    def unplug_all(self):
        return self.unplug(GPUS)

    def restore(self):
        return self._ask("plug", GPUS * self.shares, *self._lost)

    def restore_files(self):
        """Like `restore`, but it does not wait for the plugin."""
        for path in self._lost:
            path.touch()

    def stop_kubelet(self):
        self._ask("stop")

    def start_kubelet(self):
        return self._ask("start", GPUS * self.shares)

    def allocate(self):
        return self._ask("allocate")

    def close(self):
        try:
            self.node.close()
        finally:
            shutil.rmtree(self.root)

    def _make_gpus(self):
        return plug(self.node)

    def _ask(self, *words):
        print(*words, sep="\t", file=self._judge.stdin, flush=True)
        return self._answer()

    def _answer(self):
        line = self._judge.stdout.readline()
        assert line, f"the judge gave up: {self.node.processes[0].log}"
        return float(line)


class NvidiaRig(Rig):
    """Its GPUs are NVIDIA's, on the stand-in library."""

    def __init__(self, plugin, driver_root):
        self._driver_root = driver_root  # /dev/shm may forbid loading a library.
        super().__init__(plugin)

    def xid(self):
        """Each call fails one more GPU."""
        self._lost.append(gpu := self._gpus[len(self._lost)])
        event = f"{gpu.uuid} 79 {NO_INSTANCE} {NO_INSTANCE}".ljust(128)
        return self._ask("write", GPUS - len(self._lost), self.driver.folder / "events", event)

    def restore(self):
        began = time.monotonic()
        while self._lost:
            list(call_daemons(str(self.node.tree.root / "state"), "clear", self._lost.pop().uuid))
        self._ask("await", GPUS, began)

    def restart(self):
        """NVIDIA's plugin has no other way to return a GPU."""
        self.process.stop()
        self._lost.clear()
        self.start()

    def _make_gpus(self):
        self.driver = Nvidia(self.node.tree, self._driver_root)
        return [self.driver.plug() for _ in range(GPUS)]
