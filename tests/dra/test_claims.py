"""Prepare, Unprepare and the health stream."""

import itertools
import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastdp.api import podresources_pb2
from fastdp.testing import Claim, Kubelet, Refused

from harness import I915, REPO, Node, Queried, fetch, locked, run, until

DRIVER = "gpu.intel.com"
FIRST, SECOND = "0000-03-00-0-0x56a0", "0000-04-00-0-0x56a0"
SHARE = {"shareID": "s", "consumedCapacity": {"millicores": "300", "memory": "3Gi"}}


@pytest.fixture
def gpus(node):
    return [node.tree.plug(), node.tree.plug()]


def connect(node, daemon):
    daemon.wait_for_log("is listening")
    return next(d for d in node.kubelet.drivers(DRIVER) if str(d.endpoint) in daemon.log)


def start(node, api, *flags):
    return connect(node, node.start("--dra", *api.flags, *flags))


def prepare(driver, claim):
    return driver.prepare(claim)[claim.uid]


def resolve(node, outcome):
    """The nodes and variables that a runtime would give, or None if a name is unknown."""
    assert not outcome.error
    try:
        specs = [json.loads(path.read_text()) for path in (node.tree.root / "cdi").glob("*.json")]
        known = {
            f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]
        }
        edits = [known[name] for device in outcome.devices for name in device["cdi_devices"]]
    except (FileNotFoundError, KeyError):
        return None
    nodes = tuple(Path(each["hostPath"]) for edit in edits for each in edit.get("deviceNodes", ()))
    return nodes, dict(each.split("=", 1) for edit in edits for each in edit.get("env", ()))


def leftovers(node):
    found = (path for name in ("cdi", "state") for path in (node.tree.root / name).rglob("*"))
    return [
        path
        for path in found
        if path.is_file() and path.parent.name not in ("allocations-v1", "roster-v1")
    ]


@pytest.mark.parametrize("version", ["v1.DRAPlugin", "v1beta1.DRAPlugin"])
def test_prepare_and_unprepare(tree, api, version):
    with Kubelet(dra_versions=[version]) as kubelet:
        node = Node(tree, kubelet)
        try:
            gpus = [tree.plug(), tree.plug()]
            driver = start(node, api)
            assert driver.version == version
            claim = api.allocate("pair", FIRST, SECOND, request="gpu/big")
            outcome = prepare(driver, claim)
            assert [(d["requests"], d["pool"], d["device"]) for d in outcome.devices] == [
                (["gpu"], "n1", name) for name in (FIRST, SECOND)
            ]
            nodes, env = resolve(node, outcome)
            assert nodes == gpus[0].nodes + gpus[1].nodes
            assert env["FASTDP_RENDER_NODES"] == f"{gpus[0].nodes[1]},{gpus[1].nodes[1]}"
            api.down = True
            assert prepare(driver, claim) == outcome
            for _ in range(2):
                answers = driver.unprepare(claim, Claim("team", "never", "never-uid"))
                assert [each.error for each in answers.values()] == ["", ""]
            assert leftovers(node) == []
        finally:
            node.close()


def test_the_gpus_of_a_request_share_one_folder_of_links(node, api, gpus):
    driver = start(node, api, "--bypath", "links")
    assert not prepare(driver, api.allocate("pair", FIRST, SECOND)).error
    (spec,) = (json.loads(path.read_text()) for path in (node.tree.root / "cdi").glob("*.json"))
    (folder,) = {m["hostPath"] for d in spec["devices"] for m in d["containerEdits"]["mounts"]}
    links = {link.name for gpu in gpus for link in gpu.links}
    assert {link.name for link in Path(folder).iterdir()} == links


def test_each_claim_has_its_own_error(node, api, gpus):
    node.touch("/state/cordon-v1/0000:04:00.0")
    driver = start(node, api)
    waiting = api.allocate("waiting")
    del api.objects["namespaces/team/resourceclaims/waiting"]["status"]
    claims = {
        "": api.allocate("good", FIRST),
        "still held by the claim team/good": api.allocate("second", FIRST),
        "is unhealthy: cordoned": api.allocate("ailing", SECOND),
        "has no device n1/nothing": api.allocate("unknown", "nothing"),
        "has no device n2/": api.allocate("far", FIRST, pool="n2"),
        "has been replaced": api.allocate("old", FIRST)._replace(uid="other"),
        "not allocated": waiting,
        "404": Claim("team", "gone", "gone-uid"),
        "is no UID": Claim("team", "good", "../../x"),
    }
    answers = driver.prepare(*claims.values())
    for message, claim in claims.items():
        assert message in answers[claim.uid].error
        assert bool(message) == bool(answers[claim.uid].error)
    assert len(leftovers(node)) == 3  # the cordon, and the good claim's two
    admin = prepare(driver, api.allocate("admin", FIRST, SECOND, adminAccess=True))
    assert resolve(node, admin)[0] == gpus[0].nodes + gpus[1].nodes
    driver.unprepare(claims[""])
    assert not prepare(driver, claims["still held by the claim team/good"]).error


def test_a_claim_keeps_its_gpu_through_new_numbers_and_a_reboot(node, api, gpus):
    claim = api.allocate("c", FIRST)
    outcome = prepare(start(node, api), claim)
    node.tree.unplug(gpus[0])
    until(lambda: resolve(node, outcome) is None)
    assert prepare(node.kubelet.wait_for_driver(DRIVER), claim) == outcome
    gpus[0] = node.tree.plug(gpus[0].address, card=7, render=140)
    assert until(lambda: resolve(node, outcome))[0] == gpus[0].nodes

    node.processes[0].stop(signal.SIGKILL)
    shutil.rmtree(node.tree.root / "cdi")
    for gpu in gpus:
        node.tree.unplug(gpu)
    _, ours = (node.tree.plug(gpu.address) for gpu in reversed(gpus))
    api.down = True
    driver = start(node, api)
    assert resolve(node, outcome)[0] == ours.nodes
    assert prepare(driver, claim) == outcome


DIE_AT = """
import itertools, os, signal, sys
from fastdp.cli import main
steps, fatal, root = itertools.count(1), int(sys.argv.pop(1)), sys.argv.pop(1)
def hook(event, arguments):
    writes = event in ("os.rename", "os.remove") or event == "open" and "x" in (arguments[1] or "")
    if writes and "c-uid" in str(arguments[0]) and next(steps) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main()
"""


def test_killed_at_each_write(node, api, gpus):
    claim, rival = api.allocate("c", FIRST), api.allocate("rival", FIRST)
    for step in itertools.count(1):
        command = [sys.executable, "-c", DIE_AT, step, node.tree.root, *node.flags()]
        doomed = node.spawn([*command, "--dra", *api.flags])
        driver, prepared = connect(node, doomed), False
        try:
            prepared = prepare(driver, claim)
            driver.unprepare(claim)
            break
        except Refused:
            assert doomed.wait() == -signal.SIGKILL
        driver = start(node, api)
        if not prepared:  # the kubelet repeats whichever call failed
            assert resolve(node, prepare(driver, claim))[0] == gpus[0].nodes
        assert "still held" in prepare(driver, rival).error
        assert not driver.unprepare(claim)[claim.uid].error
        assert leftovers(node) == []
        node.processes[-1].stop()
    assert step == 7  # a record and a spec, each created, renamed and removed


def test_two_instances_give_a_gpu_to_one_claim(node, api, gpus):
    drivers = [start(node, api), start(node, api)]
    claims = [api.allocate(f"c{number}", FIRST) for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(prepare, itertools.cycle(drivers), claims))
    assert sum(not each.error for each in outcomes) == 1
    node.processes[0].stop()
    until(lambda: node.kubelet.drivers(DRIVER) == drivers[1:])
    assert not any(each.error for each in drivers[1].unprepare(*claims).values())
    assert leftovers(node) == []


def test_format_1_opens_and_a_damaged_record_is_set_aside(node, api, gpus):
    """The record as released. Later formats must keep this passing."""
    node.touch(f"/state/claims/{DRIVER}/old-uid.json").write_text(
        '{"version": 1, "namespace": "team", "name": "old", "devices": [{"request": "gpu", '
        f'"pool": "n1", "device": "{SECOND}", "admin": false, "share_id": "s", '
        '"millicores": 250, "memory": null}]}'
    )
    damaged = node.touch(f"/state/claims/{DRIVER}/bad-uid.json")
    outcome = prepare(start(node, api), Claim("team", "old", "old-uid"))
    nodes, env = resolve(node, outcome)
    assert (nodes, env["FASTDP_MILLICORES"]) == (gpus[1].nodes, "250")
    assert damaged.with_suffix(".json.damaged").exists()


def test_a_stray_or_later_record_leaves_other_claims_true(node, api, gpus):
    driver = start(node, api)
    outcome = prepare(driver, api.allocate("c", FIRST))
    node.touch(f"/state/claims/{DRIVER}/c-uid.bak.json")
    with locked(node.tree.root / "state/claims" / DRIVER):
        node.touch(f"/state/claims/{DRIVER}/a-later-uid.json").write_text('{"version": 2}')
    node.tree.unplug(gpus[0])
    moved = node.tree.plug(gpus[0].address, card=7, render=140)
    until(lambda: (resolve(node, outcome) or [None])[0] == moved.nodes)
    assert "a later release wrote" in prepare(driver, api.allocate("new", SECOND)).error


def test_a_hung_api_server_does_not_hold_up_unprepare(node, api, gpus):
    driver = start(node, api)
    claims = [api.allocate(f"c{number}", FIRST, adminAccess=True) for number in range(20)]
    waiting = []
    until(api.devices)  # By now it knows which version of the API to ask.
    api.intercept = lambda _, path: waiting.append(path) if "resourceclaims" in path else None
    with ThreadPoolExecutor(20) as pool:
        with api.lock:
            calls = [pool.submit(prepare, driver, claim) for claim in claims]
            until(lambda: len(waiting) >= 20)
            assert not driver.unprepare(Claim("team", "old", "old-uid"))["old-uid"].error
        assert [call.result().error for call in calls] == [""] * 20


def test_a_cdi_directory_that_cannot_be_written(node, api, gpus):
    blocker = node.touch("/cdi")
    error = prepare(start(node, api), api.allocate("c", FIRST)).error
    assert error.startswith(f"cannot write {blocker}")
    assert leftovers(node) == []


def test_dummies_and_another_drivers_devices(node, api):
    dummies = "--resource", "a.io/x", "--dummy-devices", REPO / "examples/dummy-devices.json"
    driver = start(node, api, *dummies, "--dra-driver", DRIVER)
    names = [name for name, fault in next(driver.health()).faults.items() if not fault]
    assert resolve(node, prepare(driver, api.allocate("c", *names)))[1] == {
        "DUMMY_DEVICES": "dev_1"
    }
    assert prepare(driver, api.allocate("theirs", "x", driver="b.io")).devices == []


def test_shares_reach_the_container_and_the_operator(node, api, gpus, pod_resources):
    pb = podresources_pb2
    held = pb.DynamicResource(
        claim_name="a",
        claim_resources=[pb.ClaimResource(driver_name="gpu.intel.com", device_name=FIRST)],
    )
    container = pb.ContainerResources(name="main", dynamic_resources=[held])
    pod_resources.pods["p"] = pb.PodResources(name="p", namespace="team", containers=[container])
    queried = Queried(node, "--dra", "--share-mode", *api.flags)
    driver = connect(node, queried.daemon)
    for name in "ab":
        outcome = prepare(driver, api.allocate(name, FIRST, **SHARE))
        env = resolve(node, outcome)[1]
        assert (env["FASTDP_MILLICORES"], env["FASTDP_MEMORY_BYTES"]) == ("300", f"{3 << 30}")
        assert outcome.devices[0]["share_id"] == "s"
    assert "still held" in prepare(driver, api.allocate("whole", FIRST)).error
    assert queried.metric("device_shares_in_use") == [0.6, 0]
    assert queried.metric("claim_memory_bytes", claim="b") == [3 << 30]
    until(lambda: queried.metric("container_share_ratio", pod="p") == [0.3])
    rows = [
        " ".join(row.split())
        for row in run("status", "--query-port", queried.port).stdout.splitlines()
    ]
    assert {"team/b card0 30% 3Gi", "team/p main card0 30% - - 3Gi no claim a"} <= set(rows)


@pytest.mark.parametrize("version", ["v1alpha1", "v1"])
def test_the_health_stream(node, api, gpus, version):
    queried = Queried(node, "--dra", *api.flags)
    lists = connect(node, queried.daemon).health(version)
    assert next(lists).faults == {FIRST: None, SECOND: None}
    node.tree.unplug(gpus[1])
    assert next(e for e in lists if e.faults[SECOND]).faults[SECOND] == "card1 was removed"
    until(lambda: queried.metric("event_to_send_seconds_count", resource=I915) >= [1])
    if version == "v1":
        assert next(lists).faults[SECOND]  # sent again, with no change to cause it
    node.kubelet.stop()
    until(lambda: fetch(queried.port, "/readyz")[0] == 503)
    node.kubelet.start()
    until(lambda: fetch(queried.port, "/readyz")[0] == 200)
