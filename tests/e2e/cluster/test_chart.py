"""The Helm chart, and what it lets an operator see."""

import os
import subprocess

import pytest
import yaml

from harness import I915, REPO, fetch

CHART = REPO / "deploy/chart"
PROMTOOL = REPO / "build/prometheus/usr/bin/promtool"
EVERYTHING = {
    "config": f"resources: [{{name: {I915}, drm: {{driver: i915}}, shares: 2, memory: 16Gi}}]",
    "cdi": {"enabled": True},
    "query": {"expose": True},
    "usage": {"enabled": True},
    "nodeLabels": {"enabled": True, "extra": {"rack": "r1"}},
    "deleteRejectedPods": True,
}


def render(cluster, **values):
    documents = yaml.safe_load_all(cluster.helm("template", "fastdp", CHART, values=values))
    return {each["kind"]: each for each in documents}


def test_the_defaults_are_the_plain_manifest(cluster):
    assert render(cluster) == {"DaemonSet": cluster.manifest()}


def test_lint_schema_and_alert_rules(cluster):
    cluster.helm("lint", "--strict", CHART)
    cluster.helm("lint", "--strict", CHART, values=EVERYTHING)
    with pytest.raises(AssertionError, match="enabeld"):
        render(cluster, usage={"enabeld": True})
    with pytest.raises(AssertionError, match=r"need dra\.enabled"):
        render(cluster, dra={"shareMode": True})
    subprocess.run([PROMTOOL, "check", "rules", REPO / "deploy/alerts.yaml"], check=True)


def test_each_feature_adds_only_what_it_needs(cluster):
    for values, paths, rules in [
        ({"cdi": {"enabled": True}}, {"/var/run/cdi"}, []),
        ({"query": {"enabled": True}, "kubeletDir": "/k"}, {"/k/pod-resources"}, []),
        ({"nodeLabels": {"enabled": True}}, set(), ["nodes"]),
        ({"deleteRejectedPods": True}, set(), ["pods"]),
    ]:
        rendered = render(cluster, **values)
        pod = rendered["DaemonSet"]["spec"]["template"]["spec"]
        usual = {"/dev", "/var/lib/kubelet/device-plugins", "/var/lib/fastdp"}
        assert {volume["hostPath"]["path"] for volume in pod["volumes"]} == usual | paths
        granted = rendered.get("ClusterRole", {}).get("rules", [])
        assert [name for rule in granted for name in rule["resources"]] == rules
        assert (pod["automountServiceAccountToken"], "hostPID" in pod) == (bool(rules), False)
        assert len(pod["containers"][0]["ports"]) == 1


def test_everything_on(cluster):
    cluster.tree.plug()
    cluster.install(**EVERYTHING)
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


FIND_PODS = """
import os, psutil
from fastdp.config import Host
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
