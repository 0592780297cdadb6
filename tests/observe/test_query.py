"""/metrics, /devices, /graph and `fastdp status`."""

import json
import subprocess
from datetime import datetime

import pytest

from fastdp.testing import Refused

from harness import FASTDP, I915, Queried, free_port, healthy, refusal, run, until

SWITCH = ("pci0000:00", "0000:00:01.0", "0000:01:00.0")


@pytest.fixture
def queried(node, pod_resources):
    node.tree.plug(numa_node=0, parents=(*SWITCH, "0000:02:00.0"))
    node.tree.plug("0000:81:00.0", numa_node=1, parents=("pci0000:80", "0000:80:01.0"))
    node.tree.plug("0000:04:00.0", numa_node=0, parents=(*SWITCH, "0000:02:01.0"))
    pod_resources.hold("train", I915, "card0-0", "card0-3", "card2-1")
    pod_resources.hold("other", "example.com/nic", "card0-1")
    queried = Queried(node, "--shared-dev-num", 4)
    until(lambda: queried.json("devices")[0]["pods"])
    return queried


def test_who_holds_what(node, queried, pod_resources):
    card0 = queried.json("devices")[0]
    assert card0["pods"] == [
        {
            "namespace": "team",
            "pod": "train",
            "container": "main",
            "held_as": I915,
            "on_earlier_terms": False,
            "ids": ["card0-0", "card0-3"],
            "share": 0.5,
            "memory_limit_bytes": None,
            "enforced_by": [],
            "enforcement_notes": [],
        }
    ]
    assert queried.metric("device_shares_in_use") == [2, 0, 1]
    assert queried.metric("container_share_ratio", pod="train", device="card2") == [0.25]

    del pod_resources.pods["train"]
    pod_resources.hold("serve", I915, "card1-0")
    calls = pod_resources.calls
    for _ in range(50):
        node.kubelet.allocate(I915, ["card1-0"])
    until(lambda: queried.metric("container_share_ratio", pod="serve"))
    assert "train" not in queried.get("/metrics")
    assert pod_resources.calls - calls < 10


def test_what_is_unknown_is_not_zero(node):
    node.tree.plug()
    queried = Queried(node)
    assert queried.json("devices")[0]["shares_in_use"] is None
    assert queried.metric("device_shares_in_use") == []
    assert "? of 1 free" in queried.get("/graph")


def test_faults_and_counters(node, queried):
    reason = 'fan "B" \\ née {x}'
    assert run("cordon", "card1", "--reason", reason, *node.flags()).returncode == 0
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == 8)
    node.kubelet.allocate(I915, ["card0-0"])
    for refused in ("card1-0", "card9-0"):
        with pytest.raises(Refused):
            node.kubelet.allocate(I915, [refused])

    (fault,) = queried.json("devices")[1]["faults"]
    assert abs(datetime.fromisoformat(fault["since"]).timestamp() - datetime.now().timestamp()) < 60
    assert queried.metric("device_healthy") == [1, 0, 1]
    assert queried.metric("device_fault", check="cordon", reason=f"cordoned: {reason}") == [1]
    until(lambda: queried.metric("health_transitions_total", to="unhealthy") == [0, 1, 0])
    until(lambda: queried.metric("event_to_send_seconds_count", resource=I915) == [1])
    assert queried.metric("allocations_total", resource=I915) == [1]
    assert queried.metric("refusals_total", resource=I915) == [1, 1, 0, 0]
    node.kubelet.restart()
    until(lambda: queried.metric("registrations_total", resource=I915) == [2])


def test_the_graph_and_the_closest_gpus(node, queried):
    assert queried.get("/graph").splitlines() == [
        "NUMA 0",
        "└─ pci0000:00",
        "   └─ 0000:00:01.0",
        "      └─ 0000:01:00.0",
        "         ├─ 0000:02:00.0",
        f"         │  └─ 0000:03:00.0 card0 ({I915}): 2 of 4 free",
        "         └─ 0000:02:01.0",
        f"            └─ 0000:04:00.0 card2 ({I915}): 3 of 4 free",
        "NUMA 1",
        "└─ pci0000:80",
        "   └─ 0000:80:01.0",
        f"      └─ 0000:81:00.0 card1 ({I915}): 4 of 4 free",
    ]
    assert node.kubelet.prefer(I915, 2) == ["card0-0", "card2-0"]


def test_status(node, queried):
    node.touch("/state/cordon-v1/0000:81:00.0").write_text("fan\x1b[2J")
    until(lambda: "fan" in queried.get("/devices"))
    text = run("status", "--query-port", queried.port).stdout
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert any(f"{I915} 0/4 Unhealthy: cordoned: fan\\x1b[2J (since 20" in row for row in rows)
    assert "team/train main card0 50% - - - no" in rows
    assert queried.get("/graph") in text
    as_json = json.loads(run("status", "--json", "--query-port", queried.port).stdout)
    assert as_json["devices"] == queried.json("devices")


def test_status_watches(node):
    gpu = node.tree.plug()
    queried = Queried(node)
    command = [*FASTDP, "status", "--watch", "--json", "--query-port", queried.port]
    lines = node.spawn(command, stdout=subprocess.PIPE).popen.stdout
    assert json.loads(lines.readline())["devices"][0]["healthy"]
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, healthy())
    until(lambda: not json.loads(lines.readline())["devices"][0]["healthy"])
    queried.daemon.stop()
    until(lambda: "no fastdp answers" in json.loads(lines.readline()).get("error", ""))


def test_status_says_what_it_needs():
    assert "it needs --query-port" in refusal("status", "--query-port", free_port())
