"""`helm upgrade` through every kind of change, on a node that is never drained."""

import json
import subprocess
import time

from claims import create, nodes, plug, running, slices, unschedulable, wait_until_tidy
from harness import I915, run, until
from updates import KubeletLog

RENAMED = "example.com/gpu"

# The chart's values, and the limits of a pod that takes a whole GPU. None stands for a claim.
STAGES = {
    "four": ({"args": ["--shared-dev-num=4"]}, {I915: 4}),
    "renamed": ({"config": f"resources: {{name: {RENAMED}, drm: , shares: 4}}"}, {RENAMED: 4}),
    "dra": ({"dra": {"enabled": True}}, None),
    "back": ({}, {I915: 1}),
}


def is_offered(cluster, gpu, limits):
    if not limits:
        return gpu.address.replace(":", "-").replace(".", "-") in json.dumps(slices(cluster))
    ((resource, count),) = limits.items()
    listed = cluster.checkpoint()["RegisteredDevices"]
    return f"{gpu.name}-{count - 1}" in listed.get(resource, ())


def restart_kubelet(cluster):
    subprocess.run(["restart-kubelet"], check=True)
    probe = ["kubectl", "exec", "throughout", "--", "true"]
    cluster.until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)


def test_no_upgrade_gives_a_gpu_two_owners_or_harms_a_pod(cluster):
    """Run it with -s to see how soon each freed GPU is on offer."""
    gpus, owners = [plug(cluster) for _ in range(3)], {}

    def started(pod):
        (gpu,) = (each for each in gpus if nodes(each) == running(cluster, pod))
        assert gpu not in owners.values()
        owners[pod] = gpu

    def end(pod):
        assert cluster.undisturbed(pod)
        cluster.kubectl("delete", "pod", pod)
        return owners.pop(pod)

    def runs(pod):
        return cluster.pod(pod)["phase"] != "Pending"

    cluster.install()
    cluster.wait_for(3)
    log, earlier = KubeletLog(), "one"
    for pod in ("throughout", earlier):
        cluster.run_pod(pod), started(pod)

    for stage, (values, limits) in STAGES.items():
        # These two take whatever is offered at any moment of the upgrade. One GPU is free.
        pods = [f"{stage}-{number}" for number in range(2)]
        for pod in pods:
            cluster.create_pod(pod, limits) if limits else create(cluster, "whole", pod)
        cluster.install(**values)
        (first,) = cluster.until(lambda pods=pods: list(filter(runs, pods)))
        (second,) = set(pods) - {first}
        started(first)

        if stage in ("renamed", "back"):
            restart_kubelet(cluster)
        waiting = f"is withheld: it waits for default/{earlier} "
        cluster.until(lambda waiting=waiting: waiting in run("status").stdout)
        cluster.until(lambda second=second: unschedulable(cluster, second))
        assert not is_offered(cluster, owners[earlier], limits)

        ended, gpu = time.monotonic(), end(earlier)
        until(lambda gpu=gpu, limits=limits: is_offered(cluster, gpu, limits), period=0.05)
        print(f"{stage}: on offer {time.monotonic() - ended:.1f} s after its pod was told to stop")
        started(second), end(second)
        cluster.kubectl("delete", "resourceclaim", second, "--ignore-not-found")
        earlier = first

    assert run("cordon", owners["throughout"].name).returncode == 0
    restart_kubelet(cluster)
    assert all(map(cluster.undisturbed, owners))
    assert log.lines("(?i)failed to (un)?prepare|Pod admission denied") == []
    assert slices(cluster) == []
    wait_until_tidy(cluster)
