"""Each way in which the terms can change under a running pod."""

import json
import os
import shutil
import signal

import pytest

from fastdp import Node
from fastdp.testing import Allocation, Refused

from fakes import FIRST, SECOND
from harness import FASTDP, I915, Queried, fetch, free_port, healthy, listed, released, run, until
from nvidia_node import GPU, SERVE
from pods import PodKubelet

A, B = "a.io/a", "a.io/b"


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.fixture
def gpus(node):
    return [node.tree.plug(), node.tree.plug()]


def config(node, name=A, shares=1, more=""):
    return node.configure(f"resources: {{name: {name}, drm: , shares: {shares}, {more}}}")


def ids(card, shares):
    return [f"{card}-{number}" for number in range(shares)]


def status(node):
    return json.loads(run("status", "--json", *node.flags()).stdout)


def waits_for(node):
    """The pods that each withheld device waits for."""
    withheld = ((d["name"], d["withheld"]) for d in status(node)["devices"] if d["withheld"])
    return {name: [pod["name"] for pod in wait["pods"]] for name, wait in withheld}


def start_ready(node, *flags):
    daemon = node.start(*flags, "--probe-port", port := free_port())
    until(lambda: fetch(port, "/readyz")[0] == 200)
    return daemon


def change(how, node, daemon, *flags):
    """Gives the node new flags or a new config file, in one of the ways that operators do."""
    if how == "crash":
        daemon.stop(signal.SIGKILL)
    new = start_ready(node, *flags)
    daemon.stop()
    return new


@pytest.mark.parametrize("how", ["edit", "update", "crash", "from the last release"])
@pytest.mark.parametrize(
    ("before", "after"),
    [((A, 4), (A, 1)), ((A, 1), (A, 4)), ((A, 2), (B, 2))],
    ids=["fewer shares", "more shares", "a new name"],
)
def test_a_held_gpu_is_withheld_until_its_pod_ends(node, kubelet, gpus, how, before, after):
    (old, old_shares), (new, shares) = before, after
    node.command = released() if how == "from the last release" else FASTDP
    daemon = node.start("--config", path := config(node, *before))
    kubelet.wait_for(old, lambda devices: devices.healthy)
    kubelet.run("job", old, held := f"card0-{old_shares - 1}")
    node.command = FASTDP
    if how == "edit":
        config(node, *after)
    else:
        other = path.with_name("other.yaml")
        other.write_text(f"resources: {{name: {new}, drm: , shares: {shares}}}")
        change(how, node, daemon, "--config", other)

    kubelet.wait_for(new, healthy(*ids("card1", shares), *[held] * (old == new)))
    kubelet.wait_for(old, lambda devices: devices.health.get(held))
    until(lambda: waits_for(node) == {"card0": ["job"]})
    (pod,) = status(node)["devices"][0]["pods"]
    assert (pod["held_as"], pod["share"], pod["on_earlier_terms"]) == (old, 1 / old_shares, True)
    with pytest.raises(Refused, match=r"withheld: it waits for team/job|unknown device"):
        kubelet.allocate(new, ["card0-0" if old_shares > 1 else "card0-1"])

    kubelet.end("job")
    kubelet.wait_for(new, healthy(*ids("card0", shares), *ids("card1", shares)))
    # A name has a second socket if it registered before the old instance's exit showed.
    until(lambda: len({each.name.rpartition("-")[0] for each in node.sockets()}) == 1)


def test_operators_see_what_a_device_waits_for(node, kubelet, api, gpus):
    queried = Queried(node, *api.flags, "--events", "--config", config(node))
    api.add_pod("job"), kubelet.run("job", A, "card0-0")
    config(node, shares=4)
    for about in ("job", "n1"):
        (event,) = until(lambda about=about: api.events(about, "DeviceWithheld"))
        assert (event["type"], "waits for team/job" in event["message"]) == ("Normal", True)
    assert queried.metric("device_withheld") == [1, 0]
    assert (queried.metric("device_healthy"), queried.metric("config_refused")) == ([1, 1], [0])
    assert queried.metric("container_share_ratio", pod="job") == [1]
    text = run("status", *node.flags()).stdout
    assert f"card0 is withheld: it waits for team/job (1 of 1 as {A}) to end." in text
    kubelet.end("job")
    until(lambda: api.events(reason="DeviceOffered"))
    assert queried.metric("device_withheld") == [0, 0]
    assert api.node["status"]["conditions"][0]["status"] == "False"


def test_only_todays_holders_are_waited_for(node, kubelet, gpus):
    node.start("--config", config(node, shares=4))
    kubelet.wait_for(A)
    kubelet.run("job", A, "card0-2")
    config(node, shares=2)
    kubelet.wait_for(A, healthy("card0-2", "card1-0", "card1-1"))
    for each in ("card0-0", "card0-3"):
        with pytest.raises(Refused):
            kubelet.allocate(A, [each])
    assert kubelet.prefer(A, 2, available=["card0-2", "card1-0", "card1-1"]) == ids("card1", 2)


def test_the_pod_that_follows_a_holder_at_once_is_not_rejected(node, kubelet, gpus):
    node.start("--config", config(node))
    kubelet.wait_for(A)
    kubelet.run("job", A, "card0-0")
    config(node, shares=4)
    until(lambda: status(node)["devices"][0]["withheld"] and waits_for(node) == {"card0": ["job"]})
    until(lambda: "just now" not in status(node)["devices"][0]["withheld"]["reason"])
    kubelet.end("job")
    kubelet.run("next", A, "card0-0")
    kubelet.wait_for(A, healthy(*ids("card0", 4), *ids("card1", 4)))
    assert [(p["pod"], p["share"]) for p in status(node)["devices"][0]["pods"]] == [("next", 0.25)]


def test_an_init_container_holds_through_a_kubelet_restart(node, kubelet, gpus):
    node.start("--config", config(node))
    kubelet.wait_for(A)
    pod = kubelet.run("job", A, "card0-0", containers=["init"])
    config(node, B)
    kubelet.wait_for(B, healthy("card1-0"))
    kubelet.restart()
    kubelet.wait_for(A), kubelet.wait_for(B)
    assert waits_for(node) == {"card0": [pod.uid]}  # This asks the kubelet, which has no pods yet.
    assert kubelet.settle() == []
    assert all("card0-0" not in each.healthy for each in kubelet.lists(B))
    kubelet.end("job")
    kubelet.wait_for(B, healthy("card0-0", "card1-0"))


def test_a_cordon_spares_the_holder_through_a_kubelet_restart(node, kubelet, gpus):
    node.start("--config", config(node, shares=2))
    kubelet.wait_for(A)
    kubelet.run("job", A, "card0-1")
    assert run("cordon", "card0", *node.flags()).returncode == 0
    kubelet.restart()
    kubelet.wait_for(A, healthy("card0-1", "card1-0", "card1-1"))
    assert kubelet.settle() == []
    assert all("card0-1" in each.healthy for each in kubelet.lists(A))
    kubelet.end("job")
    kubelet.wait_for(A, healthy("card1-0", "card1-1"))


def test_a_held_id_shows_a_real_fault(node, kubelet, gpus):
    node.start("--config", config(node))
    kubelet.wait_for(A)
    kubelet.run("job", A, "card0-0")
    config(node, B)
    kubelet.wait_for(A, listed({"card0-0": True}))
    node.tree.unplug(gpus[0])
    kubelet.wait_for(A, listed({"card0-0": False}))


@pytest.mark.parametrize("cdi", ["--cdi", "--nocdi"])
def test_a_gpu_that_the_config_drops_stays_its_pods(node, kubelet, gpus, cdi):
    flags = "--config", config(node), "--bypath=links"
    daemon = node.start(*flags, "--cdi")
    kubelet.wait_for(A)
    reply = kubelet.run("job", A, "card0-0").containers["main"].reply
    node.configure(f"resources: {{name: {B}, drm: {{addresses: [04:00.0]}}}}")
    kubelet.wait_for(B, healthy("card1-0"))
    for spec in node.tree.root.glob("cdi/*"):  # A reboot empties that folder.
        spec.unlink()
    change("crash", node, daemon, *flags, cdi)
    kubelet.wait_for(A, healthy("card0-0"))
    specs = [json.loads(each.read_text()) for each in node.tree.root.glob("cdi/*.json")]
    assert set(reply.cdi_devices) <= {
        f"{s['kind']}={d['name']}" for s in specs for d in s["devices"]
    }
    assert len(os.listdir(reply.mounts[0].host_path)) == 2
    (other,) = status(node)["other_holders"]
    assert (other["name"], other["pods"][0]["pod"]) == ("card0", "job")
    node.tree.unplug(gpus[0])
    kubelet.wait_for(A, listed({"card0-0": False}))
    assert "card0 is in no resource, and is unhealthy" in run("status", *node.flags()).stdout


def test_cards_in_two_resources_swap_numbers(node, kubelet, gpus):
    entries = [f"{{name: {n}, drm: {{addresses: [0{bus}:00.0]}}}}" for n, bus in ((A, 3), (B, 4))]
    node.start("--config", node.configure(f"resources: [{', '.join(entries)}]"))
    kubelet.wait_for(A), kubelet.wait_for(B)
    kubelet.run("job", A, "card0-0")
    for gpu in gpus:
        node.tree.unplug(gpu)
    for gpu in reversed(gpus):
        node.tree.plug(gpu.address)
    until(lambda: waits_for(node) == {"card0": ["job"]})
    assert all("card0-0" not in each.healthy for each in kubelet.lists(B))
    kubelet.wait_for(A, healthy("card1-0", "card0-0"))
    kubelet.end("job")
    kubelet.wait_for(A, healthy("card1-0")), kubelet.wait_for(B, healthy("card0-0"))


def test_like_cards_that_swap_numbers_cost_nothing(node, kubelet, gpus):
    daemon = node.start("--shared-dev-num=2")
    kubelet.wait_for(I915)
    kubelet.run("job", I915, "card0-0")
    status(node), daemon.stop()
    for gpu in gpus:
        node.tree.unplug(gpu)
    for gpu in reversed(gpus):
        node.tree.plug(gpu.address)
    start_ready(node, "--shared-dev-num=2")
    kubelet.wait_for(I915)
    assert all(len(each.healthy) == 4 for each in kubelet.lists(I915))
    held = {device["address"]: len(device["pods"]) for device in status(node)["devices"]}
    assert held == {gpus[0].address: 0, gpus[1].address: 1}


@pytest.mark.parametrize(("before", "after", "count"), [("SPX", "CPX", 8), ("CPX", "DPX", 2)])
def test_a_new_partition_mode_waits_for_the_gpus_pods(node, kubelet, before, after, count):
    gpu = node.tree.plug(driver="amdgpu", vendor=0x1002)
    held = f"{node.tree.partition(gpu, before)[-1].name}-0"
    node.start("--resource=amd.com/gpu", "--health-period=50ms")
    kubelet.wait_for("amd.com/gpu", lambda devices: held in devices.healthy)
    kubelet.run("job", "amd.com/gpu", held)
    cards = node.tree.partition(gpu, after)
    until(lambda: waits_for(node) == {card.name: ["job"] for card in cards})
    kubelet.wait_for("amd.com/gpu", healthy(held))
    kubelet.end("job")
    kubelet.wait_for("amd.com/gpu", lambda devices: len(devices.healthy) == count)


def test_a_new_mig_layout_or_strategy_waits_for_the_gpus_pods(node, kubelet, nvidia):
    gpu = nvidia.plug()
    small, _ = nvidia.divide(gpu, "1g.10gb", "1g.10gb")
    path = node.configure("flags: {migStrategy: single}")
    node.start(*SERVE, "--config-file", path)
    kubelet.wait_for(GPU, lambda devices: small in devices.healthy)
    kubelet.run("job", GPU, small)
    nvidia.divide(gpu, "3g.40gb", "3g.40gb")
    until(lambda: list(waits_for(node).values()) == [["job"]] * 2)
    node.configure("flags: {migStrategy: none}")
    until(lambda: waits_for(node) == {f"nvidia{gpu.minor}": ["job"]})
    kubelet.wait_for(GPU, healthy(small))
    kubelet.end("job")
    kubelet.wait_for(GPU, healthy(gpu.uuid))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("groups: {paths: {path: /dev/dri}}", "drm: "),
        ("drm: ", "groups: {paths: {path: /dev/dri}}"),
        ("groups: {paths: {path: /dev/dri/card0}}", "groups: {paths: {path: /dev/dri/render*}}"),
        ("groups: {paths: {path: /dev/x}}", "groups: {paths: [{path: /dev/x}, {path: /dev/y}]}"),
        ("dummy: d.json", "dummy: d.json, shares: 2"),
    ],
)
def test_a_device_is_the_same_by_any_of_its_names(node, kubelet, old, new):
    node.tree.plug(), node.touch("/dev/x", "/dev/y", "/d.json").write_text('[{"name": "x"}]')
    daemon = node.start("--config", node.configure(f"resources: {{name: {A}, {old}}}"))
    kubelet.wait_for(A, lambda devices: devices.healthy)
    pod = kubelet.run("job", A)
    node.configure(f"resources: {{name: {B}, {new}}}")
    daemon.wait_for_log("it waits for team/job")
    assert (kubelet.wait_for(B).healthy, kubelet.is_listed(pod)) == ([], True)
    kubelet.end("job")
    kubelet.wait_for(B, lambda devices: devices.healthy)


def test_a_held_path_that_is_unplugged_leaves_the_list(node, kubelet):
    port = node.touch("/dev/ttyUSB0")
    node.start("--device", "{name: tty, groups: {paths: {path: /dev/ttyUSB*}}}")
    kubelet.wait_for("squat.ai/tty", lambda devices: devices.healthy)
    kubelet.run("job", "squat.ai/tty"), status(node)
    port.unlink()
    kubelet.wait_for("squat.ai/tty", listed({}))
    assert status(node)["other_holders"][0]["pods"][0]["pod"] == "job"
    assert kubelet.wait_for("squat.ai/tty").health == {}


def test_from_the_device_plugin_api_to_dra_and_back(node, kubelet, api, gpus):
    daemon = start_ready(node)
    kubelet.wait_for(I915), kubelet.run("plain", I915, "card0-0")
    daemon = change("update", node, daemon, "--dra", *api.flags)
    until(lambda: list(api.devices()) == [SECOND])
    kubelet.wait_for(I915, healthy("card0-0"))
    with pytest.raises(Refused, match="it waits for team/plain"):
        kubelet.run_claim("rival", api.allocate("rival", FIRST))
    kubelet.run_claim("claimed", api.allocate("claimed", SECOND))

    change("update", node, daemon, *api.flags)
    until(lambda: not api.devices() and waits_for(node) == {"card1": ["claimed"]})
    kubelet.wait_for(I915, healthy("card0-0"))
    assert len(list(node.tree.root.glob("cdi/*_claimed-uid.json"))) == 1
    kubelet.end("claimed")
    kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    until(lambda: not kubelet.drivers("gpu.intel.com"))


def test_a_claim_can_end_when_the_new_instance_has_no_api_server(node, kubelet, api, gpus):
    daemon = start_ready(node, "--dra", *api.flags)
    claim = kubelet.run_claim("job", api.allocate("job", FIRST)).claims[0][0]
    driver = node.driver_of(change("crash", node, daemon))
    kubelet.wait_for(I915, healthy("card1-0"))
    assert not driver.prepare(claim)[claim.uid].error
    assert driver.prepare(api.allocate("new", SECOND))["new-uid"].error
    kubelet.end("job")
    kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_a_whole_claim_gets_no_sharers(node, kubelet, api, gpus):
    daemon = start_ready(node, "--dra", *api.flags)
    kubelet.run_claim("job", api.allocate("job", FIRST))
    change("update", node, daemon, "--dra", "--share-mode", *api.flags)
    until(lambda: list(api.devices()) == [SECOND])
    kubelet.end("job")
    until(lambda: list(api.devices()) == [FIRST, SECOND])


@pytest.mark.parametrize("predecessor", ["this release", "the last release"])
@pytest.mark.parametrize("flags", [[f"--resource={B}", "--driver=i915"], ["--shared-dev-num=4"]])
def test_an_update_that_stalls_offers_each_gpu_once(node, kubelet, gpus, predecessor, flags):
    node.command = released() if predecessor == "the last release" else FASTDP
    old = start_ready(node)
    kubelet.wait_for(I915)
    node.command = FASTDP
    new = start_ready(node, *flags)
    new.wait_for_log("another instance of fastdp offers it", 2)
    kubelet.run("job", I915, "card1-0")
    assert (kubelet.healthy(I915), kubelet.healthy(B)) == (["card0-0", "card1-0"], [])
    old.stop()
    name = B if len(flags) > 1 else I915
    kubelet.wait_for(
        name, lambda devices: "card0-0" in devices.healthy and not kubelet.free(name)[4:]
    )
    until(lambda: waits_for(node) == {"card1": ["job"]})
    kubelet.wait_for(I915, lambda devices: "card1-0" in devices.healthy)


@pytest.mark.parametrize("predecessor", ["this release", "the last release"])
def test_an_update_from_dra_that_stalls_offers_each_gpu_once(node, kubelet, api, gpus, predecessor):
    node.command = released() if predecessor == "the last release" else FASTDP
    old = start_ready(node, "--dra", *api.flags)
    node.command = FASTDP
    start_ready(node, *api.flags).wait_for_log("another instance of fastdp offers it", 2)
    assert (kubelet.healthy(I915), len(api.devices())) == ([], 2)
    old.stop()
    kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    until(lambda: api.devices() == {})


@pytest.mark.parametrize(
    ("resource", "held", "listed_ids", "is_shared"),
    [
        (I915, "card0-1", ids("card0", 2), True),
        (I915, "card0-0", ids("card0", 1), False),
        (I915, "card0-1", [], False),
        (I915, "0000:03:00.0", ["0000:03:00.0"], False),
        ("other.io/gpu", "7", ["7"], False),
    ],
    ids=["the same terms", "whole", "no list", "other IDs", "another name"],
)
def test_a_swap_from_another_plugin(node, kubelet, gpus, resource, held, listed_ids, is_shared):
    reply = Allocation([Node(each) for each in gpus[0].nodes], [], {}, [])
    kubelet.inherit("job", resource, [held], reply, listed_ids)
    node.start("--shared-dev-num=2")
    own = ids("card0", 2) if is_shared else [held] * (resource == I915)
    kubelet.wait_for(I915, healthy(*own, *ids("card1", 2)))
    assert [pod["pod"] for pod in status(node)["devices"][0]["pods"]] == ["job"]
    kubelet.end("job")
    kubelet.wait_for(I915, healthy(*ids("card0", 2), *ids("card1", 2)))
    assert resource == I915 or kubelet.lists(resource) == []


def test_a_swap_from_another_plugin_straight_to_dra(node, kubelet, api, gpus):
    reply = Allocation([Node(each) for each in gpus[0].nodes], [], {}, [])
    kubelet.inherit("job", "other.io/gpu", ["7"], reply, ["7"])
    node.start("--dra", *api.flags)
    until(lambda: list(api.devices()) == [SECOND])
    kubelet.end("job")
    until(lambda: list(api.devices()) == [FIRST, SECOND])
    until(lambda: len(node.sockets()) == 1)


def test_pods_of_unrelated_plugins_and_of_monitoring_withhold_nothing(node, kubelet, gpus):
    every = Allocation([Node(each) for gpu in gpus for each in gpu.nodes], [], {}, [])
    kubelet.inherit("watcher", "gpu.intel.com/monitoring", ["all"], every, ["all"])
    kvm = Allocation([Node(node.touch("/dev/kvm"))], [], {}, [])
    kubelet.inherit("vm", "devices.kubevirt.io/kvm", ["kvm0"], kvm, ["kvm0"])
    node.start("--resource", I915, "--device", "{name: kvm, groups: {paths: {path: /dev/kvm}}}")
    assert len(kubelet.wait_for(I915).healthy) == 2
    assert len(kubelet.wait_for("squat.ai/kvm").healthy) == 1


def test_unreadable_records_serve_a_first_start_and_hold_up_a_change(node, kubelet, gpus):
    kubelet.keeps_checkpoint = False
    kubelet.checkpoint.write_text("{}")
    daemon = node.start("--config", path := config(node))
    kubelet.wait_for(A, healthy("card0-0", "card1-0"))
    config(node, shares=2)
    kubelet.wait_for(A, healthy())
    daemon.wait_for_log("kubelet_internal_checkpoint: not in the format that fastdp knows")
    daemon.stop()
    node.start("--config", path).wait_for_log("a pod may have it on its earlier terms")
    assert kubelet.wait_for(A).healthy == []
    kubelet.keeps_checkpoint = True
    kubelet.restart()
    kubelet.wait_for(A, healthy(*ids("card0", 2), *ids("card1", 2)))


@pytest.mark.parametrize("text", ["{", '{"version": 1}', '{"version": 1, "offered": [{}]}'])
def test_a_damaged_record_is_set_aside_and_frees_nothing(node, kubelet, gpus, text):
    daemon = start_ready(node)
    kubelet.wait_for(I915), kubelet.run("job", I915, "card0-0")
    daemon.stop()
    (record,) = node.tree.root.glob("state/allocations-v1/*.json")
    record.write_text(text)
    node.start("--shared-dev-num=2").wait_for_log("is damaged")
    kubelet.wait_for(I915, healthy("card0-0", "card1-0", "card1-1"))


def test_two_daemons_with_their_own_gpus_leave_each_other_alone(node, kubelet, gpus):
    def start(name, gpu):
        path = node.tree.root / f"{gpu.name}.yaml"
        path.write_text(f"resources: {{name: {name}, drm: {{addresses: ['{gpu.address}']}}}}")
        return start_ready(node, "--config", path)

    start(A, gpus[0]), kubelet.wait_for(A, healthy("card0-0"))
    kubelet.run("job", A, "card0-0"), status(node)
    start(B, gpus[1])
    assert {d["name"]: len(d["pods"]) for d in status(node)["devices"]} == {"card0": 1, "card1": 0}
    assert (status(node)["other_holders"], len(node.sockets())) == ([], 2)
    assert (kubelet.healthy(A), kubelet.wait_for(B).healthy) == (["card0-0"], ["card1-0"])


def test_a_failed_reading_keeps_an_init_containers_share(node, kubelet, gpus):
    node.start("--config", config(node))
    kubelet.wait_for(A), kubelet.run("job", A, "card0-0", containers=["init"])
    config(node, shares=4)
    kubelet.wait_for(A, healthy("card0-0", *ids("card1", 4)))
    kubelet.keeps_checkpoint = False
    kubelet.checkpoint.write_text("{}")
    assert [pod["share"] for pod in status(node)["devices"][0]["pods"]] == [1]
    assert waits_for(node).keys() == {"card0"}


def test_a_gpu_that_returns_with_other_numbers_has_left_its_pod(node, kubelet):
    gpu = node.tree.plug()
    node.start("--shared-dev-num=2")
    kubelet.wait_for(I915), kubelet.run("job", I915, "card0-0")
    node.tree.unplug(gpu)
    kubelet.wait_for(I915, lambda devices: not devices.healthy)
    node.tree.plug(gpu.address, card=1, render=129)
    kubelet.wait_for(I915, healthy(*ids("card1", 2)))
    assert [each["pods"][0]["pod"] for each in status(node)["other_holders"]] == ["job"]


def test_a_dead_gpu_whose_node_stays_is_not_healthy_after_a_restart(node, kubelet, nvidia):
    gpu, other = nvidia.plug(), nvidia.plug()
    daemon = node.start(*SERVE)
    kubelet.wait_for(GPU, healthy(gpu.uuid, other.uuid)), kubelet.run("job", GPU, gpu.uuid)
    until(lambda: any("job" in p.read_text() for p in node.tree.root.glob("state/alloc*/*.json")))
    nvidia.unbind(gpu)
    daemon.stop()
    start_ready(node, *SERVE), status(node)
    assert kubelet.wait_for(GPU).healthy == [other.uuid]


def test_the_vfs_of_a_held_pf_wait_for_its_pod(node, kubelet):
    pf = node.tree.plug(vfs=0)
    node.start()
    kubelet.wait_for(I915), kubelet.run("job", I915, "card0-0")
    (pf.sysfs / "sriov_numvfs").write_text("1\n")
    node.tree.plug("0000:03:00.1", pf=pf)
    until(lambda: waits_for(node) == {"card1": ["job"]})
    assert not any("card1-0" in each.health for each in kubelet.lists(I915))
    kubelet.end("job")
    kubelet.wait_for(I915, healthy("card1-0"))


def test_a_path_that_was_shared_stays_so_when_the_holders_resource_goes(node, kubelet):
    def configure(*names):
        entry = "{{name: {}, groups: {{count: 2, paths: {{path: /dev/kvm}}}}}}"
        return node.configure(f"resources: [{', '.join(map(entry.format, names))}]")

    node.touch("/dev/kvm")
    daemon = node.start("--config", configure(A, B))
    kubelet.wait_for(A), kubelet.wait_for(B), kubelet.run("job", A)
    configure(B)
    daemon.wait_for_log("applied")
    assert (waits_for(node), len(kubelet.free(B))) == ({}, 2)


def test_an_earlier_name_is_served_although_our_own_record_is_gone(node, kubelet, gpus):
    daemon = node.start("--config", config(node))
    kubelet.wait_for(A), kubelet.run("job", A, "card0-0")
    daemon.stop()
    shutil.rmtree(node.tree.root / "state")
    start_ready(node, "--config", config(node, B))
    kubelet.wait_for(A, healthy("card0-0")), kubelet.wait_for(B, healthy("card1-0"))


def test_an_earlier_driver_stays_for_a_claim_that_it_refused(node, kubelet, api, gpus):
    daemon = start_ready(node, "--dra", *api.flags)
    kubelet.run_claim("job", api.allocate("job", FIRST))
    daemon.stop()
    start_ready(node).wait_for_log("gpu.intel.com: registered")
    late = api.allocate("late", SECOND)
    assert kubelet.wait_for_driver("gpu.intel.com").prepare(late)[late.uid].error
    kubelet.end("job")
    kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    assert not kubelet.wait_for_driver("gpu.intel.com").unprepare(late)[late.uid].error
    until(lambda: status(node) and not kubelet.drivers("gpu.intel.com"))


def test_a_claim_whose_gpu_the_config_drops_gets_its_spec_after_a_reboot(node, kubelet, api, gpus):
    flags = "--dra", *api.flags, "--config", config(node, I915)
    daemon = start_ready(node, *flags)
    kubelet.run_claim("job", api.allocate("job", FIRST))
    daemon.stop()
    shutil.rmtree(node.tree.root / "cdi")
    node.configure(f"resources: {{name: {I915}, drm: {{addresses: [04:00.0]}}}}")
    start_ready(node, *flags)
    (spec,) = node.tree.root.glob("cdi/*job-uid.json")
    (device,) = json.loads(spec.read_text())["devices"]
    nodes = [each["hostPath"] for each in device["containerEdits"]["deviceNodes"]]
    assert nodes == list(map(str, gpus[0].nodes))


def test_a_new_gpu_that_two_daemons_select_ends_up_with_the_older(node, kubelet):
    for name in (A, B):
        path = node.touch(f"/{name}.yaml")
        path.write_text(f"resources: {{name: {name}, drm: }}")
        newer = start_ready(node, "--config", path, "--allocation-check-period=60m")
    node.tree.plug()
    newer.wait_for_log("another instance of fastdp offers it")
    until(lambda: (kubelet.healthy(A), kubelet.healthy(B)) == (["card0-0"], []))
