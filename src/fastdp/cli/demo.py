"""`fastdp demo`: the real daemon against the kubelet stand-in and a fake tree."""

import signal
import subprocess
import sys
import tempfile
from time import perf_counter

from fastdp.model import Error
from fastdp.runtime.supervisor import STOP_SIGNALS
from fastdp.testing import DeviceList, FakeTree, Kubelet

RESOURCE = "gpu.intel.com/i915"


def run() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    with tempfile.TemporaryDirectory(prefix="fastdp") as root, Kubelet() as kubelet:
        tree = FakeTree(root)
        command = [sys.executable, "-Pm", "fastdp", "--resource", RESOURCE, "--prefix", root]
        command += ["--device-plugin-path", str(kubelet.device_plugin_path)]
        command += ["--kubelet-dir", str(kubelet.root), "--state-dir", f"{root}/state"]
        with tempfile.TemporaryFile("w+") as log:
            try:
                _show(command, log.fileno(), tree, kubelet)
            except TimeoutError as error:
                log.seek(0)
                raise Error(f"{error}; the daemon said: {log.read().strip()}") from None


def _show(command: list[str], log: int, tree: FakeTree, kubelet: Kubelet) -> None:
    def wait_for(healthy: int) -> DeviceList:
        return kubelet.wait_for(RESOURCE, lambda devices: len(devices.healthy) == healthy)

    def listed(what: str, start: float, healthy: int) -> None:
        devices = wait_for(healthy)
        states = (f"{k} {'Healthy' if ok else 'Unhealthy'}" for k, ok in devices.health.items())
        _step(what, devices.received - start, ", ".join(states))

    print(f"Two fake GPUs, a kubelet stand-in, and the real fastdp --resource {RESOURCE}\n")
    tree.plug()
    gpu = tree.plug()
    start = perf_counter()
    with subprocess.Popen(command, stderr=log) as daemon:
        try:
            listed("start the daemon", start, healthy=2)

            start = perf_counter()
            nodes = kubelet.allocate(RESOURCE, ["card0-0"]).nodes
            paths = (node.host_path.removeprefix(str(tree.root)) for node in nodes)
            _step("allocate card0-0", perf_counter() - start, ", ".join(paths))

            start = perf_counter()
            gpu.nodes[0].unlink()
            listed("pull card1", start, healthy=1)

            start = perf_counter()
            gpu.nodes[0].touch()
            listed("return card1", start, healthy=2)

            kubelet.stop()
            start = perf_counter()
            kubelet.start()
            listed("restart the kubelet", start, healthy=2)
        finally:
            start = perf_counter()
            daemon.terminate()
    _step("stop the daemon", perf_counter() - start, f"exit status {daemon.returncode}")
    print("\nEach time is one cold sample. `make bench` gives medians.")


def _step(what: str, seconds: float, result: str) -> None:
    print(f"  {what:<20}{seconds * 1000:8.2f} ms   {result}", flush=True)


def _interrupt(*_: object) -> None:
    raise Error("interrupted")
