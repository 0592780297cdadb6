"""Never the wrong GPU, and never green while broken, with the chart's defaults."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from claims import create, nodes, plug, running, slices
from harness import I915, REPO
from pods import Rival
from rendering import CHART

ON = {"enabled": True}
AMD = {"driver": "amdgpu", "vendor": 0x1002}


def swap(cluster, gpus):
    for gpu in gpus:
        cluster.tree.unplug(gpu)
    return [plug(cluster, gpu.address) for gpu in reversed(gpus)][::-1]


def main(cluster, pod):
    return cluster.pod(pod)["containerStatuses"][0]


def has_restarted(cluster, pod):
    container = main(cluster, pod)
    return container["restartCount"] and container["ready"]


def condition(cluster):
    conditions = cluster.get("node", os.environ["NODE_NAME"])["status"]["conditions"]
    return next((each for each in conditions if each["type"] == "DevicesUnhealthy"), {})


@pytest.mark.parametrize("values", [{}, {"cdi": ON}], ids=["plain", "cdi"])
def test_a_container_does_not_restart_on_a_cordoned_card_that_took_its_numbers(cluster, values):
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(**values)
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("pod")
    (other,) = (gpu for gpu in gpus if nodes(gpu) != running(cluster, "pod"))
    cluster.in_plugin("fastdp", "cordon", other.address)
    swap(cluster, gpus)
    cluster.kill("pod")
    cluster.until(lambda: "may be another GPU now" in str(main(cluster, "pod")["state"]))
    cluster.in_plugin("fastdp", "uncordon", other.address)
    cluster.until(lambda: has_restarted(cluster, "pod"))
    assert other.address in cluster.sh("pod", "ls /dev/dri/by-path")


def test_a_claim_follows_its_card_through_a_reboot_and_its_status_updates(cluster):
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(dra=ON)
    create(cluster, "whole", "pod")
    (index,) = (i for i, gpu in enumerate(gpus) if nodes(gpu) == running(cluster, "pod"))
    # A reboot ends the sandbox too, and only then does the kubelet prepare the claim again.
    subprocess.run(["stop-kubelet"], check=True)
    uid = 'labels."io.kubernetes.pod.name"==pod'
    for task in subprocess.check_output(["ctr", "containers", "ls", "-q", uid], text=True).split():
        subprocess.run(
            ["ctr", "tasks", "kill", "-s", "KILL", task]
        )  # It may have ended with its sandbox.
    gpus = swap(cluster, gpus)
    subprocess.run(["start-kubelet"], check=True)
    cluster.until(lambda: has_restarted(cluster, "pod"), timeout=180)
    assert running(cluster, "pod") == nodes(gpus[index])

    def health():
        statuses = main(cluster, "pod").get("allocatedResourcesStatus", [])
        return {each["health"] for status in statuses for each in status.get("resources", ())}

    cluster.tree.unplug(gpus[index])
    cluster.until(lambda: health() == {"Unhealthy"})


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_another_plugin_registers_our_name_and_exits(cluster, mode):
    plug(cluster)
    # The periodic check never comes, so fastdp must notice the rival's socket.
    cluster.install(registration=mode, args=["--allocation-check-period=9m"])
    cluster.wait_for(1, capacity=1)
    Rival(Path("/var/lib/kubelet/device-plugins"), I915, ["card0-0"]).stop()
    cluster.until(lambda: cluster.plugin_log().count("is listening") > 1)
    assert "RegistrationLost" in cluster.in_plugin("fastdp", "status")
    plug(cluster)
    cluster.wait_for(2, capacity=2)
    cluster.run_pod("pod")


def test_a_lost_gpu_outlasts_a_restart_and_an_unserved_one_is_named(cluster):
    lost, _ = plug(cluster), plug(cluster)
    cluster.tree.bind_pci("0000:3b:00.0", "nvidia")
    cluster.install(events=ON)
    assert "pass --resource nvidia.com/gpu" in cluster.in_plugin("fastdp", "status")
    cluster.tree.unplug(lost)
    cluster.until(lambda: condition(cluster).get("status") == "True")

    cluster.install(events=ON, auto=True, query=ON)
    cluster.until(lambda: f"{lost.address}): missing" in condition(cluster)["message"])
    assert "is missing" in cluster.in_plugin("fastdp", "status")
    assert "0000:3b:00.0 is not served" in cluster.plugin_log()
    cluster.in_plugin("fastdp", "clear", lost.address)
    cluster.until(lambda: condition(cluster)["status"] == "False")


def test_a_class_has_one_vendors_gpus(cluster):
    amd, intel = plug(cluster, **AMD), plug(cluster)
    cluster.install(dra=ON, auto=True)
    assert {each["spec"]["driver"] for each in slices(cluster)} == {"gpu.intel.com", "gpu.amd.com"}
    create(cluster, "whole", "intel")
    # The selector reads a key that neither GPU has a value for.
    known = "device.capacity['gpu.amd.com'].memory.compareTo(quantity('0')) >= 0"
    selectors = [{"cel": {"expression": f"device.attributes['gpu.amd.com'].uuid == '' && {known}"}}]
    create(cluster, "whole", "amd", deviceClassName="gpu.amd.com", selectors=selectors)
    assert (running(cluster, "intel"), running(cluster, "amd")) == (nodes(intel), nodes(amd))


def test_a_deployment_with_a_named_claim_makes_no_storm(cluster):
    gpu = plug(cluster)
    cluster.install(dra=ON | {"evict": True}, args=["--health-period=200ms"])
    text = (REPO / "examples/dra/whole.yaml").read_text()
    claim, pod = yaml.safe_load_all(text.replace("image: busybox", "image: localhost/busybox:lab"))
    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": pod["spec"] | {"restartPolicy": "Always"}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
    for manifest in claim, deployment | {"spec": spec}:
        cluster.kubectl("create", "-f-", manifest=manifest)
    cluster.kubectl("rollout", "status", "deployment/web")
    before = cluster.kubectl("get", "pods", "-oname")
    (gpu.sysfs / "config").write_bytes(b"\xff" * 64)
    cluster.until(lambda: len(cluster.events("EvictionBlocked")) == 2)  # The node's and the pod's.
    assert "a ReplicaSet would make pod after pod" in cluster.events("EvictionBlocked")[0]
    assert "NoExecute" not in json.dumps(slices(cluster))
    assert cluster.kubectl("get", "pods", "-oname") == before
    assert "EvictionUnavailable" not in cluster.in_plugin("fastdp", "status")


def test_values_give_a_working_pod_or_fail_the_install(cluster):
    def failure(**values):
        with pytest.raises(AssertionError) as raised:
            cluster.helm("upgrade", "--install", "fastdp", CHART, values=values)
        cluster.kubectl("delete", "jobs", "-n", "kube-system", "--all", "--cascade=foreground")
        return str(raised.value)

    plug(cluster)
    cluster.install(updateStrategy={"rollingUpdate": {"maxUnavailable": 1}})
    cluster.wait_for(1, capacity=1)
    assert "did you mean --shared-dev-num?" in failure(args=["--shared-dev-nun=2"])
    assert "config.yaml:1: unknown key 'drn'" in failure(config="resources: {name: a.b/c, drn: }")
    assert "no RuntimeClass nvidia" in failure(nvidia=ON | {"runtimeClassName": "nvidia"})
    assert cluster.runs_one_pod()
