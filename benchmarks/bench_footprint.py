"""The memory and threads of a daemon that has done its job once, run as the chart runs it."""

import statistics
import time
from pathlib import Path

import psutil
import pytest

from certificates import in_a_pod
from harness import I915, Queried, free_port, until
from measure import GPUS, mebibytes, plug

GRPC_THREADS = ("event_engine", "grpc_global_tim", "lifeguard")  # Those of its C library.
EVERYTHING = (
    *(
        "--dra",
        "--share-mode",
        "--usage",
        "--telemetry",
        "--enforce=evict,compute",
        "--heal=evict,repair",
    ),
    *("--node-report", "--node-labels=a=b", "--delete-rejected-pods"),
)
CONFIG = f"resources: [{{name: {I915}, drm: {{driver: i915}}}}]"


def own_threads(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    count = 0
    for task in tasks:
        try:
            count += (task / "comm").read_text().strip() not in GRPC_THREADS
        except OSError:  # It has just ended.
            continue
    return count


def report(bench, name, daemon, *, memory, threads=None):
    """A child shares the interpreter's code with the daemon, so only its own pages count."""
    time.sleep(0 if bench.quick else 6)  # By now it has polled, and done what it put off.
    counts = []
    for _ in range(1 if bench.quick else 50):
        counts.append(own_threads(daemon))
        time.sleep(0.047)
    children = psutil.Process(daemon.pid).children(recursive=True)
    theirs = sum(each.memory_full_info().uss for each in children) / 2**20
    detail = f"{theirs:.1f} of it in NVML's process" if children else ""
    bench.judge(f"memory, {name}", mebibytes(daemon) + theirs, "MiB", at_most=memory, detail=detail)
    detail = f"{max(counts)} at most"
    bench.judge(
        f"own threads, {name}", statistics.median(counts), "", at_most=threads, detail=detail
    )


def prepare_one(node, api, gpu):
    device = gpu.address.replace(":", "-").replace(".", "-") + "-0x56a0"
    claim = api.allocate("train", device)
    until(api.slices)
    assert not node.kubelet.wait_for_driver("gpu.intel.com").prepare(claim)[claim.uid].error


def test_default(node, bench, pod_resources):
    plug(node)
    daemon = node.start()
    node.kubelet.wait_for(I915)
    node.kubelet.allocate(I915, ["card0-0"])
    report(bench, "default", daemon, memory=35, threads=12)


def test_nvidia(node, bench, pod_resources, nvidia):
    gpus = [nvidia.plug() for _ in range(GPUS)]
    daemon = node.start("--resource=nvidia.com/gpu", "--nvidia-driver-root", nvidia.root)
    node.kubelet.wait_for("nvidia.com/gpu")
    node.kubelet.allocate("nvidia.com/gpu", [gpus[0].uuid])
    report(bench, "NVIDIA GPUs", daemon, memory=None)


@pytest.mark.parametrize("access", ["token", "kubeconfig"])
def test_dra(node, bench, pod_resources, api, tmp_path, access):
    gpus = plug(node)
    if access == "token":
        daemon = node.start("--dra", under=in_a_pod(api, tmp_path / "account"))
    else:
        daemon = node.start("--dra", *api.flags)
    prepare_one(node, api, gpus[0])
    name, target = ("--dra", 45) if access == "token" else ("--dra with --kubeconfig", None)
    report(bench, name, daemon, memory=target)


@pytest.mark.parametrize("vendors", ["Intel", "three vendors"])
def test_everything_on(node, bench, pod_resources, api, nvidia, tmp_path, vendors):
    gpus, flags = plug(node), ["--config", node.configure(CONFIG), "--probe-port", free_port()]
    if vendors != "Intel":
        nvidia.plug(), node.tree.plug(driver="amdgpu", vendor=0x1002), node.touch("/dev/kfd")
        flags += ["--auto", "--nvidia-driver-root", nvidia.root]
    served = Queried(node, *flags, *EVERYTHING, under=in_a_pod(api, tmp_path / "account"))
    prepare_one(node, api, gpus[0])
    until(
        lambda: len({s["spec"]["driver"] for s in api.slices()}) == (1 if vendors == "Intel" else 3)
    )
    served.get("/metrics"), served.get("/devices")
    report(bench, f"everything on, {vendors}", served.daemon, memory=55, threads=35)
