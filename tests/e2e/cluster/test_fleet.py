"""Seeing and steering a node's devices from kubectl alone."""

import os
from pathlib import Path

from claims import create, nodes, running
from harness import I915

KVM = "example.com/kvm"


def describe(cluster, kind, name):
    return " ".join(cluster.kubectl("describe", kind, name).split())


def test_faults_show_and_annotations_cordon(cluster):
    node, gpu = os.environ["NODE_NAME"], cluster.tree.plug()
    cluster.install(events={"enabled": True}, nodeCordons={"enabled": True})
    cluster.wait_for(1)
    cluster.until(lambda: "DevicesUnhealthy False" in describe(cluster, "node", node))

    cluster.kubectl("annotate", "node", node, "cordon.fastdp/card0=fan", "cordon.fastdp/card9=")
    cluster.wait_for(0, capacity=1)
    assert "(cordoned by annotation: fan)" in cluster.in_plugin("fastdp", "list")
    cluster.until(lambda: "card9 matches no device" in describe(cluster, "node", node))
    cluster.kubectl("annotate", "node", node, "cordon.fastdp/card0-", "cordon.fastdp/card9-")
    cluster.wait_for(1)

    cluster.run_pod("holder")
    assert "default/holder" in cluster.in_plugin("fastdp", "status")
    cluster.tree.unplug(gpu)
    fault = f"card0 (0000:03:00.0) of {I915} is unhealthy"
    cluster.until(lambda: fault in describe(cluster, "node", node))
    cluster.until(lambda: fault in describe(cluster, "pod", "holder"))
    cluster.until(lambda: "DevicesUnhealthy True" in describe(cluster, "node", node))
    assert "Ready True" in describe(cluster, "node", node)

    cluster.tree.plug(gpu.address, card=0)
    cluster.until(lambda: "DeviceRecovered" in describe(cluster, "pod", "holder"))
    cluster.tree.unplug(gpu)
    count = "--field-selector=reason=DeviceUnhealthy,involvedObject.kind=Node"
    cluster.until(lambda: [each["count"] for each in cluster.get("events", count)["items"]] == [2])
    assert "cannot" not in cluster.plugin_log()


def test_one_release_serves_both_apis_and_follows_a_label(cluster):
    node, kvm = os.environ["NODE_NAME"], Path("/dev/lab-kvm")
    gpu = cluster.tree.plug()
    os.mknod(kvm, 0o20666, os.makedev(1, 3))
    vms = {"name": KVM, "groups": [{"paths": [{"path": str(kvm)}]}], "api": "device-plugin"}
    config = {"resources": [{"name": I915, "drm": {}}, vms | {"nodeSelector": {"vms": "yes"}}]}
    cluster.install(dra={"enabled": True}, config=config)
    create(cluster, "whole")
    assert running(cluster, "whole") == nodes(gpu)
    assert KVM not in cluster.get("node", node)["status"]["capacity"]

    cluster.kubectl("label", "node", node, "vms=yes")
    cluster.wait_for(1, resource=KVM)
    cluster.run_pod("vm", {KVM: 1})
    assert cluster.sh("vm", f"ls {kvm}") == str(kvm)
    cluster.kubectl("label", "node", node, "vms-")
    cluster.until(lambda: f"on earlier terms, as {KVM}" in cluster.in_plugin("fastdp", "status"))
    cluster.kubectl("delete", "pod", "vm")
    cluster.wait_for(0, resource=KVM)
    kvm.unlink()
