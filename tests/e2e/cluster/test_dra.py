"""DRA with the real scheduler, kubelet and containerd, and fastdp running from the chart."""

import os
import subprocess
from pathlib import Path

from claims import create, delete, nodes, plug, running, slices, unschedulable, wait_until_tidy

CLASS = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceClass",
    "metadata": {"name": "gpu.intel.com"},
    "spec": {},  # Only its taint keeps this class from the padding.
}


def test_the_examples(cluster):
    near = [plug(cluster, device=0x56A1) for _ in range(2)]
    far = plug(cluster, "0000:81:00.0", parents=["pci0000:80"])
    last = plug(cluster, "0000:c1:00.0", parents=["pci0000:c0"], device=0x56A1)
    cluster.install(dra={"enabled": True})
    for example, gpus in (("same-root", near), ("by-model", [far]), ("whole", [last])):
        create(cluster, example)
        assert running(cluster, example) == nodes(*gpus)
    renders = cluster.sh("same-root", "echo $FASTDP_RENDER_NODES")
    assert sorted(renders.split(",")) == nodes(*near)[2:]


def test_fractions_land_two_and_two(cluster):
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(dra={"enabled": True, "shareMode": True}, query={"enabled": True})
    names = [f"part{number}" for number in range(5)]
    landed = []
    for name in names[:4]:
        create(cluster, "fraction", name)
        landed.append(running(cluster, name))
    assert sorted(landed) == [nodes(gpus[0])] * 2 + [nodes(gpus[1])] * 2
    assert cluster.sh("part0", "echo $FASTDP_MILLICORES $FASTDP_MEMORY_BYTES") == f"300 {3 << 30}"
    cluster.until(lambda: "claim part3" in cluster.in_plugin("fastdp", "status"))

    create(cluster, "fraction", "part4")
    cluster.until(lambda: unschedulable(cluster, "part4"))
    delete(cluster, "part1")
    assert running(cluster, "part4") == landed[1]
    assert cluster.plugin_log().count("published") == 1  # the server kept our spelling


def test_no_claim_on_shareable_gpus_crashes_the_scheduler(cluster):
    def run(name, **request):
        create(cluster, "whole", name, **request)
        found = running(cluster, name)
        delete(cluster, name)
        return found

    gpus = [plug(cluster), plug(cluster)]
    classes = {"i915.gpu.intel.com": {"extendedResourceName": "example.com/two"}}
    classes["i915.gpu.intel.com"]["selector"] = "true"
    cluster.install(dra={"enabled": True, "shareMode": True, "classes": classes})
    create(cluster, "same-root")
    assert running(cluster, "same-root") == nodes(*gpus)
    delete(cluster, "same-root")
    assert run("all", allocationMode="All") == nodes(*gpus)
    assert run("most", count=32, capacity={"requests": {"millicores": "10"}}) == nodes(gpus[0])
    cluster.run_pod("two", {"example.com/two": 2})
    assert running(cluster, "two") == nodes(*gpus)
    create(cluster, "whole", "third")
    cluster.until(lambda: unschedulable(cluster, "third"))
    assert "panic" not in Path(os.environ["LAB_LOGS"], "kube-scheduler.log").read_text()
    delete(cluster, "third")
    # 1.34 never frees the claim of an extended resource if it is deleted before its pod.
    cluster.kubectl("delete", "pod", "two")
    cluster.until(lambda: not cluster.get("resourceclaims")["items"])


def test_a_claim_that_spans_two_slices_does_not_crash_the_scheduler(cluster):
    gpus = [plug(cluster, render=1000 + number) for number in range(66)]
    cluster.install(dra={"enabled": True})
    for name, count in ("first", 32), ("second", 31), ("last", 3):
        create(cluster, "whole", name, count=count)
        assert len(running(cluster, name)) == count * len(gpus[0].nodes)


def test_a_new_gpu_costs_one_write_and_is_scheduled(cluster):
    def versions():
        return {each["metadata"]["resourceVersion"] for each in slices(cluster)}

    (cluster.tree.root / "usr/share/misc").mkdir(parents=True)
    (cluster.tree.root / "usr/share/misc/pci.ids").write_text(
        "8086  Intel\n\t56a0  DG2 [Arc A770]\n"
    )
    for _ in range(32):
        plug(cluster, device=0x56A1)
    cluster.start("--dra", "--share-mode", "--kubeconfig", os.environ["KUBECONFIG"])
    cluster.kubectl("apply", "-f-", manifest=CLASS)
    before = cluster.until(lambda: len(versions()) == 2 and versions())
    create(cluster, "fraction")
    running(cluster, "fraction")
    new = plug(cluster)
    create(cluster, "by-model")
    running(cluster, "by-model")
    assert cluster.sh("by-model", "echo $FASTDP_RENDER_NODES") == str(new.nodes[1])
    assert len(versions() - before) == 1
    cluster.kubectl("delete", "-f-", manifest=CLASS)


def test_a_faulted_gpu_gets_no_pods_and_comes_back(cluster):
    gpu = plug(cluster)
    flags = ["--health-period=200ms", "--health-hold-down=1s"]
    cluster.install(dra={"enabled": True, "shareMode": True}, args=flags)
    create(cluster, "fraction", "holder")
    running(cluster, "holder")

    def shown():
        (container,) = cluster.pod("holder")["containerStatuses"]
        statuses = container.get("allocatedResourcesStatus", [])
        return [each["health"] for status in statuses for each in status.get("resources", ())]

    (gpu.sysfs / "config").write_bytes(b"\xff" * 64)
    cluster.until(lambda: shown() == ["Unhealthy"])
    cluster.until(lambda: slices(cluster)[0]["spec"]["devices"][-1].get("taints"))
    create(cluster, "fraction", "late")
    cluster.until(lambda: unschedulable(cluster, "late"))
    (gpu.sysfs / "config").write_bytes(bytes(64))
    cluster.until(lambda: shown() == ["Healthy"])
    assert running(cluster, "late") == nodes(gpu)
    assert cluster.undisturbed("holder")


def test_eviction_spares_a_cordoned_gpu_and_takes_a_faulted_ones_pod(cluster):
    cordoned, faulted = plug(cluster), plug(cluster)
    cluster.install(dra={"enabled": True, "evict": True}, args=["--health-period=200ms"])
    pods = {}
    for name in ("one", "other"):
        create(cluster, "whole", name)
        pods[tuple(running(cluster, name))] = name

    cluster.in_plugin("fastdp", "cordon", cordoned.address)
    cluster.until(lambda: slices(cluster)[0]["spec"]["devices"][0].get("taints"))
    (faulted.sysfs / "config").write_bytes(b"\xff" * 64)
    spared = pods[tuple(nodes(cordoned))]
    cluster.until(lambda: cluster.kubectl("get", "pods", "-oname").split() == [f"pod/{spared}"])
    assert cluster.undisturbed(spared)


def test_restarts_and_a_rolling_update_leave_nothing_behind(cluster):
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(dra={"enabled": True})
    create(cluster, "whole", "before")
    first = running(cluster, "before")

    old = {each["metadata"]["uid"] for each in slices(cluster)}
    subprocess.run(["restart-kubelet"], check=True)
    cluster.until(lambda: {each["metadata"]["uid"] for each in slices(cluster)} - old)
    cluster.kubectl("delete", "-n", "kube-system", "pods", "--all")
    cluster.rollout("status")
    cluster.rollout("restart")

    create(cluster, "whole", "after")
    assert sorted(first + running(cluster, "after")) == nodes(*gpus)
    assert cluster.undisturbed("before")
    delete(cluster, "before"), delete(cluster, "after")
    wait_until_tidy(cluster)
