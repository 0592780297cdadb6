"""The Helm chart, and what it lets an operator see."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil

from claims import plug, slices
from harness import I915, fetch
from rendering import CHART, PROMTOOL, released_chart, render

EVERYTHING = {
    "config": f"resources: [{{name: {I915}, drm: {{driver: i915}}, shares: 2, memory: 16Gi}}]",
    "cdi": {"enabled": True},
    "query": {"expose": True},
    "usage": {"enabled": True},
    "nodeLabels": {"enabled": True, "extra": {"rack": "r1"}},
    "deleteRejectedPods": True,
}


def test_a_mixed_fleet_names_no_runtime_and_privilege_is_asked_for(cluster):
    pod = render(auto=True, privileged=True)["DaemonSet"]["spec"]["template"]["spec"]
    assert "runtimeClassName" not in pod
    assert pod["containers"][0]["securityContext"]["privileged"]
    cluster.tree.plug()
    cluster.install(auto=True)
    cluster.wait_for(1, capacity=1)


def test_everything_on(cluster):
    cluster.tree.plug()
    cluster.install(**EVERYTHING, preflight={"enabled": True})
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("train", runAsUser=65534)

    def scrape():
        (pod,) = cluster.plugin_pods()
        return fetch(5678, "/metrics", host=pod["status"]["podIP"])[1]

    def labels():
        return cluster.get("node", os.environ["NODE_NAME"])["metadata"]["labels"]

    cluster.until(lambda: 'namespace="default",pod="train"' in scrape())
    subprocess.run([PROMTOOL, "check", "metrics"], input=scrape(), text=True, check=True)
    assert "default/train" in cluster.in_plugin("fastdp", "status")
    own = {f"{I915}.count": "1", f"{I915}.model": "Arc-A770", f"{I915}.vram": "16384", "rack": "r1"}
    cluster.until(lambda: own.items() <= labels().items())

    # No driver here writes DRM's fdinfo keys, but the sampler's way to a pod's descriptors is real.
    found = cluster.in_plugin("python3", "-c", FIND_PODS)
    assert "'train'" in found

    cluster.install(**EVERYTHING | {"nodeLabels": {"enabled": True}})  # a rolling update
    cluster.tree.plug()
    cluster.wait_for(4, capacity=4)
    cluster.run_pod("after")
    assert cluster.undisturbed("train")
    cluster.until(lambda: labels()[f"{I915}.count"] == "2" and "rack" not in labels())
    assert "some processes are hidden" not in cluster.plugin_log()
    assert "cannot" not in cluster.plugin_log()

    (pod,) = cluster.plugin_pods()
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    tasks = subprocess.check_output(["ctr", "tasks", "list"], text=True)
    resident = psutil.Process(int(re.search(rf"{container} +(\d+)", tasks)[1])).memory_info().rss
    request = pod["spec"]["containers"][0]["resources"]["requests"]["memory"]
    print(f"it has {resident >> 20} MiB, and requests {request}")
    assert resident >> 20 <= int(request.removesuffix("Mi"))


def test_from_the_last_release_and_back(cluster, tmp_path):
    """The steps of docs/deployment.md. Both charts run this tree's image."""
    cluster.tree.plug()
    cluster.install(released_chart(tmp_path), **EVERYTHING)
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("train")

    cluster.helm("upgrade", "fastdp", CHART, "--reuse-values")
    cluster.rollout("status")
    cluster.run_pod("new")

    cluster.helm("rollback", "fastdp")
    cluster.rollout("status")

    # Helm 4's --wait may end before it has seen every object, and then reports a failure.
    cluster.helm("uninstall", "fastdp", "--cascade=foreground")
    cluster.until(lambda: not cluster.get("-n", "kube-system", "daemonsets,pods")["items"])
    cluster.wait_for(0)
    assert cluster.undisturbed("train")


def test_an_old_pod_spec_runs_under_dra_beside_a_second_release(cluster):
    # 1.34 leaves a name to the device plugin for as long as the node's status has it, even at 0.
    subprocess.run(["stop-kubelet"], check=True)
    Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").unlink(missing_ok=True)
    gone = json.dumps({"status": {"capacity": {I915: None}, "allocatable": {I915: None}}})
    cluster.kubectl("patch", "node", os.environ["NODE_NAME"], "--subresource=status", "-p", gone)
    subprocess.run(["start-kubelet"], check=True)

    plug(cluster, driver="xe"), plug(cluster)
    classes = {"i915.gpu.intel.com": {"extendedResourceName": I915}}
    cluster.install(dra={"enabled": True, "classes": classes})
    cluster.until(lambda: slices(cluster))
    pool = {"dra": {"enabled": True}, "nodeSelector": {"pool": "other"}}
    cluster.helm("install", "second", CHART, values=pool)
    cluster.helm("uninstall", "second")
    cluster.helm("upgrade", "fastdp", CHART, "--reuse-values")
    found = {each["metadata"]["name"] for each in cluster.get("deviceclasses")["items"]}
    assert found == {"gpu.intel.com", *classes}

    cluster.run_pod("old")
    assert cluster.sh("old", "echo /dev/dri/card*") == "/dev/dri/card1"
    assert cluster.pod("old")["extendedResourceClaimStatus"]["resourceClaimName"]
    # 1.34 never frees such a claim if it is deleted before its pod, as the clean-up would do.
    cluster.kubectl("delete", "pod", "old")
    cluster.until(lambda: not cluster.get("resourceclaims")["items"])


FIND_PODS = """
import os, psutil
from fastdp.host import Host
from fastdp.observe import usage
sampler = usage.Sampler(Host(), tuple)
for pid in psutil.pids():
    if container := sampler.container_of(pid, sampler.containers()):
        print(container, os.readlink(f"/proc/{pid}/fd/0"))
"""


def test_only_the_rejected_pod_is_deleted(cluster):
    def template(resource):
        container = {
            "name": "c",
            "image": "localhost/busybox:lab",
            "resources": {"limits": {resource: 1}},
        }
        return {"nodeName": os.environ["NODE_NAME"], "containers": [container]}

    def create(name, resource, owners):
        metadata = {"name": name, "ownerReferences": owners}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template(resource)}
        cluster.kubectl("create", "-f-", manifest=pod)

    cluster.tree.plug()
    plugin = cluster.start()
    cluster.wait_for(1, capacity=1)
    other = cluster.start(
        "--resource", "example.com/x", "--dummy-devices", "examples/dummy-devices.json"
    )
    cluster.wait_for(1, resource="example.com/x")
    # As after a reboot: the node still counts the devices, but no plugin is up.
    subprocess.run(["stop-kubelet"], check=True)
    plugin.stop(), other.stop()
    owner = cluster.get("configmap", "kube-root-ca.crt")["metadata"]
    owners = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "name": owner["name"],
            "uid": owner["uid"],
            "controller": True,
        }
    ]
    (
        create("rejected", I915, owners),
        create("bare", I915, []),
        create("other", "example.com/x", owners),
    )
    subprocess.run(["start-kubelet"], check=True)
    for name in ("rejected", "bare", "other"):
        cluster.until(
            lambda name=name: cluster.pod(name).get("reason") == "UnexpectedAdmissionError"
        )

    cluster.install(deleteRejectedPods=True)
    cluster.until(lambda: "deleted the pod default/rejected" in cluster.plugin_log())
    assert {pod["metadata"]["name"] for pod in cluster.get("pods")["items"]} == {"bare", "other"}
