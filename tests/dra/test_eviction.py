"""`--dra-evict`: which taint a faulted GPU gets."""

import json
import time

import pytest

from fastdp.host.devscan import Tree

from fakes import FIRST, SECOND, published
from harness import Queried, until

EVICT = "--dra", "--dra-evict", "--health-period=50ms"


def effect(api, device):
    return next(iter((published(api) or {}).get(device, {}).get("taints", ())), {}).get("effect")


def evicted(api):
    """Every device that has ever been published with NoExecute."""
    writes = (body for _, path, body in api.writes() if "resourceslices" in path and body)
    devices = (each for body in writes for each in body["spec"].get("devices", ()))
    return {each["name"] for each in devices if "NoExecute" in str(each.get("taints"))}


def test_only_a_fault_that_lasts_evicts(node, api):
    names = [f"0000-0{bus}-00-0-0x56a0" for bus in range(3, 7)]
    dead, cordoned, blipped, replugged = (node.tree.plug() for _ in names)
    node.touch(f"/state/cordon-v1/{cordoned.address}")
    Queried(node, *EVICT, "--health-hold-down=60s", *api.flags)
    (blipped.sysfs / "config").write_bytes(b"\xff" * 64)
    node.tree.unplug(replugged)
    until(lambda: effect(api, names[2]) == effect(api, names[3]) == "NoSchedule")
    (blipped.sysfs / "config").write_bytes(bytes(64))
    node.tree.plug(replugged.address)
    node.tree.unplug(dead)
    until(lambda: effect(api, names[0]) == "NoExecute")
    assert evicted(api) == {names[0]}
    assert [effect(api, name) for name in names[1:]] == ["NoSchedule", "NoSchedule", None]


def test_a_reset_evicts_nobody_while_it_is_under_way(node, api):
    """The reset is stored as a uevent leaves it, since no API server is in their namespace."""
    resetting, dead = node.tree.plug(), node.tree.plug()
    (card, _) = Tree(f"{node.tree.root}/sys", f"{node.tree.root}/dev").scan()
    fault = {"check": "reset", "reason": "resetting", "since": 0, "until": time.monotonic() + 600}
    record = {"version": 1, "boot_id": "b", "node": card.nodes[0].birth, "faults": [fault]}
    node.touch("/proc/sys/kernel/random/boot_id").write_text("b")
    node.touch(f"/state/wedged/{resetting.address}.json").write_text(json.dumps(record))
    Queried(node, *EVICT, *api.flags)
    node.tree.unplug(dead)
    until(lambda: effect(api, SECOND) == "NoExecute")
    assert (effect(api, FIRST), evicted(api)) == ("NoSchedule", {SECOND})


@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_claim_that_would_draw_pod_after_pod_blocks_the_eviction(node, api, is_prepared):
    gpus = node.tree.plug(), node.tree.plug()
    queried = Queried(node, *EVICT, *api.flags)
    driver = node.kubelet.wait_for_driver("gpu.intel.com")
    named, made = api.allocate("named", FIRST), api.allocate("made", SECOND)
    api.objects["namespaces/team/resourceclaims/made"]["metadata"]["ownerReferences"] = [
        {"kind": "Pod", "name": "made"}
    ]
    for pod in ("named", "made"):
        api.add_pod(pod)
        owners = [{"kind": "ReplicaSet", "controller": True}]
        api.objects[f"/api/v1/namespaces/team/pods/{pod}"]["metadata"]["ownerReferences"] = owners
    driver.prepare(made, *[named] * is_prepared)
    for gpu in gpus:
        node.tree.unplug(gpu)
    until(lambda: effect(api, FIRST) == "NoSchedule")
    assert bool(driver.prepare(named)[named.uid].error) != is_prepared
    until(lambda: effect(api, SECOND) == "NoExecute")
    (event,) = until(lambda: api.events("named", "EvictionBlocked"))
    assert "team/named" in event["message"]
    assert "Use a ResourceClaimTemplate" in event["message"]
    assert evicted(api) == {SECOND}

    del api.objects["namespaces/team/resourceclaims/named"]
    until(lambda: api.touch() or effect(api, FIRST) == "NoExecute", period=0.1)
    assert queried.metric("notices") == []


def test_without_the_gate_it_says_so_before_any_fault(node, api):
    node.tree.plug()
    api.dropped = ["taints"]
    queried = Queried(node, *EVICT, *api.flags)
    queried.daemon.wait_for_log("--dra-evict can evict no pod")
    assert queried.metric("notices", reason="EvictionUnavailable") == [1]
    until(lambda: api.events(reason="EvictionUnavailable"))
