"""`fastdp demo`: the real daemon against stand-ins for the cluster, and a fake tree."""

import queue
import signal
import subprocess
import sys
import tempfile
from time import perf_counter

from fastdp.model import Error
from fastdp.runtime.signals import STOP_SIGNALS
from fastdp.testing import DeviceList, FakeGpu, FakeTree, Kubelet
from fastdp.testing.cluster import NODE, Cluster
from fastdp.testing.driver import FakeDriver

RESOURCE = "gpu.intel.com/i915"
_FASTDP = [sys.executable, "-Pm", "fastdp"]
_PATIENCE = 20.0  # Seconds.


def run() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    print("Two fake GPUs, stand-ins for Kubernetes, and the real fastdp --heal evict,repair\n")
    with (
        tempfile.TemporaryDirectory(prefix="fastdp") as root,
        Kubelet() as kubelet,
        Cluster(kubelet, RESOURCE) as cluster,
        tempfile.TemporaryFile("w+") as log,
    ):
        try:
            _Demo(FakeTree(root), kubelet, cluster).show(log.fileno())
        except (TimeoutError, queue.Empty, subprocess.SubprocessError) as error:
            log.seek(0)
            raise Error(f"{error!r}; the daemon said: {log.read().strip()}") from None
    print("\nEach time is one cold sample. `make bench` gives medians.")


class _Demo:
    def __init__(self, tree: FakeTree, kubelet: Kubelet, cluster: Cluster) -> None:
        self._tree, self._kubelet, self._cluster = tree, kubelet, cluster
        self._state = ["--state-dir", f"{tree.root}/state"]

    def show(self, log: int) -> None:
        tree, kubelet = self._tree, self._kubelet
        gpus = tree.plug(), tree.plug()
        (tree.root / "proc").mkdir()
        flags = ["--resource", RESOURCE, "--heal", "evict,repair", "--prefix", tree.root]
        flags += ["--device-plugin-path", kubelet.device_plugin_path, "--kubelet-dir", kubelet.root]
        flags += ["--kubeconfig", self._cluster.kubeconfig, "--hostname-override", NODE]
        command, start = [*_FASTDP, *self._state, *map(str, flags)], perf_counter()
        with FakeDriver(tree, *gpus) as driver, subprocess.Popen(command, stderr=log) as daemon:
            try:
                self._listed("start the daemon", start, healthy=2)
                self._heal(gpus[1], driver)
                kubelet.stop()
                start = perf_counter()
                kubelet.start()
                self._listed("restart the kubelet", start, healthy=2)
            finally:
                start = perf_counter()
                daemon.terminate()
        _step("stop the daemon", perf_counter() - start, f"exit status {daemon.returncode}")

    def _heal(self, gpu: FakeGpu, driver: FakeDriver) -> None:
        start = perf_counter()
        self._run_pod("run a pod", start, "train-1", "card1-0")

        start = perf_counter()
        gpu.nodes[0].unlink()
        self._listed("pull card1", start, healthy=1)
        pod = self._cluster.evicted.get(timeout=_PATIENCE)
        _step("  its pod moves", perf_counter() - start, f"fastdp has evicted {pod}")
        self._run_pod("  and runs again", start, "train-2", "card0-0")

        start = perf_counter()
        gpu.nodes[0].touch()
        self._listed("return card1", start, healthy=2)

        start, command = perf_counter(), [*_FASTDP, *self._state, "repair", "card1"]
        subprocess.run(command, stdout=subprocess.DEVNULL, timeout=_PATIENCE, check=True)
        took = self._wait_for(healthy=2).received - start
        _step("fastdp repair card1", took, f"{', '.join(v for v, _ in driver.calls)}, Healthy")

    def _run_pod(self, what: str, start: float, pod: str, device: str) -> None:
        paths = (p.removeprefix(str(self._tree.root)) for p in self._cluster.run_pod(pod, device))
        _step(what, perf_counter() - start, f"{pod} has {', '.join(paths)}")

    def _listed(self, what: str, start: float, healthy: int) -> None:
        devices = self._wait_for(healthy)
        states = (f"{k} {'Healthy' if ok else 'Unhealthy'}" for k, ok in devices.health.items())
        _step(what, devices.received - start, ", ".join(states))

    def _wait_for(self, healthy: int) -> DeviceList:
        return self._kubelet.wait_for(RESOURCE, lambda devices: len(devices.healthy) == healthy)


def _step(what: str, seconds: float, result: str) -> None:
    print(f"  {what:<20}{seconds * 1000:8.2f} ms   {result}", flush=True)


def _interrupt(*_: object) -> None:
    raise Error("interrupted")
