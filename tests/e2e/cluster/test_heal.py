"""Healing, from the chart and under its RBAC and admission policy. The GPUs' driver is a fake."""

import os
import subprocess

import pytest

from fastdp.testing.driver import FakeDriver

from claims import plug
from rendering import CHART
from workloads import create, gpu_of, running

IGNORE_EVICTIONS = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
}


@pytest.fixture
def cluster(cluster):
    yield cluster
    cluster.kubectl("delete", "jobs,pdb,resourceclaimtemplates", "--all")


@pytest.mark.parametrize("dra", [False, True], ids=["device-plugin", "dra"])
def test_work_moves_to_another_gpu(cluster, dra):
    gpus = [plug(cluster) for _ in range(5)]
    cluster.install(heal={"means": ["evict"]}, dra={"enabled": dra})
    create(cluster, "Deployment", "web", dra), create(cluster, "Deployment", "other", dra)
    create(cluster, "Job", "train", dra, backoffLimit=0, podFailurePolicy=IGNORE_EVICTIONS)
    web, other, train = (running(cluster, app) for app in ("web", "other", "train"))
    cluster.kubectl("create", "pdb", "keep", "--selector=app=web", "--min-available=1")
    cluster.until(lambda: cluster.get("pdb", "keep")["status"].get("currentHealthy") == 1)

    failed = [gpu_of(cluster, pod, gpus) for pod in (web, train)]
    for gpu in failed:
        gpu.nodes[0].unlink()
    assert gpu_of(cluster, running(cluster, "train", besides=train), gpus) not in failed
    assert not cluster.get("job", "train")["status"].get("failed")
    cluster.until(lambda: "disruption budget" in str(cluster.events("GpuEvictionBlocked")))
    assert "deletionTimestamp" not in cluster.get("pod", web)["metadata"]

    cluster.kubectl("delete", "pdb", "keep")
    assert gpu_of(cluster, running(cluster, "web", besides=web), gpus) not in failed
    assert cluster.undisturbed(other)
    assert len(cluster.events("GpuEvicted")) == 2
    cluster.until(lambda: len(cluster.events("DeviceDrained")) == 2)
    turns = cluster.get("-n", "kube-system", "lease", "fastdp-heal")["metadata"]["annotations"]
    assert all(gpu.address in turns["heal.fastdp/turns"] for gpu in failed)


def test_a_repair_sees_the_nodes_processes_with_the_charts_privileges(cluster):
    root, gpus = cluster.tree.root, [plug(cluster), plug(cluster)]
    (root / "proc").symlink_to("/proc")
    values = {
        "heal": {"means": ["repair"]},
        "args": [f"--prefix={root}"],
        "extraVolumes": [{"name": "tree", "hostPath": {"path": str(root)}}],
        "extraVolumeMounts": [{"name": "tree", "mountPath": str(root)}],
    }
    with FakeDriver(cluster.tree, *gpus) as driver:
        cluster.helm("install", "fastdp", CHART, values=values)
        cluster.rollout("status")
        assert (
            "privileged" not in cluster.plugin_pods()[0]["spec"]["containers"][0]["securityContext"]
        )
        cluster.in_plugin("test", "-w", "/sys/bus/pci/drivers_probe")
        # No kernel driver is behind the node, so it can be opened only as a path.
        node = os.open(gpus[0].nodes[1], os.O_PATH)
        with subprocess.Popen(["sleep", "600"], pass_fds=[node], user=65534) as process:
            os.close(node)
            try:
                with pytest.raises(AssertionError, match=rf"sleep \(process {process.pid}\) has"):
                    cluster.in_plugin("fastdp", "repair", "card0")
            finally:
                process.kill()
        assert "passed its check" in cluster.in_plugin("fastdp", "repair", "card0")
        assert [verb for verb, _ in driver.calls] == ["unbind", "bind"]
