"""`kubectl fastdp get` beside `kubectl get nodes`, on a real API server with 40,000 GPUs."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from fastdp.cluster.api import Api
from fastdp.cluster.condition import HEARTBEAT

from apiserver import RealApiServer, programs
from harness import I915, until
from measure import timed

KEY, PODS = "report.fastdp/v1", "/api/v1/namespaces/kube-system/pods"


def a_real_report(node, pod_resources, api, flags):
    """That of a daemon with 8 GPUs, of which pods hold 6."""
    for number in range(8):
        node.give_vram(node.tree.plug(), 16 << 30)
        if number < 6:
            pod_resources.hold(f"train-7d9f8c6b54-x2k4{number}", I915, f"card{number}-0")
    daemon = node.start("--node-report", *flags)

    def report():
        return api.get("/api/v1/nodes/n1")["metadata"].get("annotations", {}).get(KEY, "")

    text = until(lambda: (text := report()).count("holders") == 6 and text, period=0.2)
    daemon.stop()
    api.send("DELETE", "/api/v1/nodes/n1")
    return json.loads(text)


def add_node(api, number):
    """With about as much as a cloud's kubelet writes, and with fastdp's pod."""
    name = f"gpu-{number:04}"
    labels = {f"example.com/label-{n}": f"value-of-label-{n}" for n in range(20)}
    amounts = {"cpu": "96", "memory": "1000Gi", "pods": "110", I915: "8"}
    kinds = "MemoryPressure", "DiskPressure", "PIDPressure", "Ready"
    said = {"reason": "KubeletHasSufficient", "message": "the kubelet has enough of this"}
    status = {
        "capacity": amounts,
        "conditions": [{"type": each, "status": str(each == "Ready"), **said} for each in kinds],
        "images": [
            {"names": [f"example.com/image-{n}@sha256:{n:064}", f"example.com/image-{n}:1.0"]}
            for n in range(25)
        ],
    }
    api.send(
        "POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status}
    )
    container = {"name": "fastdp", "image": "example.com/fastdp"}
    metadata = {"name": name, "labels": {"fastdp/node-report": "true"}}
    pod = {"metadata": metadata, "spec": {"nodeName": name, "containers": [container]}}
    pod = api.send("POST", PODS, pod)
    container |= {"imageID": "", "ready": True, "restartCount": 0, "state": {"running": {}}}
    pod["status"] |= {"phase": "Running", "containerStatuses": [container]}
    api.send("PUT", f"{PODS}/{name}/status", pod)


def renew(api, report, number):
    """The calls of one heartbeat: a look, the write, and the look that its own watch causes."""
    name = f"gpu-{number:04}"
    report = report | {"time": int(time.time()), "pod": f"kube-system/{name}"}
    annotations = {KEY: json.dumps(report, separators=(",", ":"))}
    condition = {"type": "DevicesUnhealthy", "status": "False", "reason": "DevicesHealthy"}
    body = {"apiVersion": "v1", "kind": "Node", "status": {"conditions": [condition]}}
    body["metadata"] = {"name": name, "annotations": annotations}
    api.get(f"/api/v1/nodes/{name}")
    api.send(
        "PATCH", f"/api/v1/nodes/{name}/status", body, fieldManager="fastdp-report", force="true"
    )
    api.get(f"/api/v1/nodes/{name}")
    return len(annotations[KEY])


@pytest.mark.timeout(1200)
def test_get_on_a_large_fleet(node, pod_resources, bench, tmp_path):
    server, numbers = RealApiServer(node, tmp_path), range(20 if bench.quick else 5000)
    api, processes = Api(str(server.flags[1])), [psutil.Process(p.pid) for p in node.processes]
    report = a_real_report(node, pod_resources, api, server.flags)
    api.send("POST", PODS.replace("pods", "serviceaccounts"), {"metadata": {"name": "default"}})
    path = os.pathsep.join(map(str, [programs(), Path(sys.executable).parent, os.defpath]))
    env = {"PATH": path, "KUBECONFIG": server.flags[1], "HOME": tmp_path}

    def kubectl(*words):
        return subprocess.run(["kubectl", *words], env=env, capture_output=True, check=True).stdout

    def seconds_of_cpu():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def lists():
        pattern = (
            rb'^apiserver_request_total{.*resource="(?:nodes|pods)".*verb="(?:LIST|GET)".*} (.*)'
        )
        return sum(map(float, re.findall(pattern, server.call("GET", "/metrics"), re.MULTILINE)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(add_node, api), numbers))
        without = statistics.median(timed(kubectl, "get", "nodes")() for _ in range(5))
        start = seconds_of_cpu()
        size = max(pool.map(partial(renew, api, report), numbers))
        cores = (seconds_of_cpu() - start) / HEARTBEAT
    before, summary = lists(), kubectl("fastdp", "get").decode().splitlines()[-1]
    assert f"{8 * len(numbers):,} healthy" in summary
    bench.judge("Calls of `kubectl fastdp get`", lists() - before, "calls", at_most=10)

    medians = bench.compare(
        timed(kubectl, "fastdp", "get"), timed(kubectl, "get", "nodes"), 9, 0, 1
    )
    bench.ratio("kubectl fastdp get / kubectl get nodes", medians, at_most=2)
    bench.ratio("The same / before any node had a report", (medians[0], without), at_most=2)
    bench.judge("A report of 8 GPUs", size, "bytes")
    bench.judge("The API server and etcd, for the heartbeats", cores, "cores")
