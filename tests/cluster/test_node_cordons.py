"""--node-cordons: an annotation on the Node takes a device out of service."""

import signal
import time
from pathlib import Path

from fakes import on_a_disk_that_can_hang
from harness import I915, healthy, listed, refusal, run, until

KEY = "cordon.fastdp/"


def start(node, api, *flags):
    return node.start(*api.flags, "--node-cordons", *flags)


def test_an_annotation_cordons_and_its_removal_restores(node, api):
    node.tree.plug(), node.tree.plug()
    daemon = start(node, api)
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    api.edit_node(annotations={f"{KEY}card0": " fan\nnoise ", "other/card1": "x"})
    node.kubelet.wait_for(I915, healthy("card1-0"))
    daemon.wait_for_log("cordoned by annotation: fan noise")
    api.edit_node(annotations={f"{KEY}0000-04-00.0": ""})
    node.kubelet.wait_for(I915, healthy("card0-0"))
    api.edit_node(annotations={})
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_it_and_the_local_cordon_are_independent(node, api):
    node.tree.plug()
    api.edit_node(annotations={f"{KEY}card0": "far"})
    daemon = start(node, api)
    node.kubelet.wait_for(I915, healthy())
    run("cordon", "card0", *node.flags())
    said = run("uncordon", "card0", *node.flags()).stderr
    assert "stays out of service: cordoned by annotation: far" in said
    run("cordon", "card0", "--reason", "near", *node.flags())
    api.edit_node(annotations={})
    daemon.wait_for_log("is unhealthy: cordoned: near\n")
    assert not any(each.healthy for each in node.kubelet.lists(I915))


def test_it_stays_with_its_gpu_through_a_restart_in_an_outage(node, api):
    gpu = node.tree.plug()
    api.edit_node(annotations={f"{KEY}card0": "ECC"})
    daemon = start(node, api)
    until((node.tree.root / "state/node-v1/cordons.json").exists)
    daemon.stop(signal.SIGKILL)
    node.tree.unplug(gpu)
    node.tree.plug("0000:09:00.0", card=0)
    node.tree.plug(gpu.address, card=1)
    api.down = True
    start(node, api)
    node.kubelet.wait_for(I915, listed({"card0-0": True, "card1-0": False}))
    assert not any(each.health.get("card1-0") for each in node.kubelet.lists(I915))
    api.down = False
    api.edit_node(annotations={})
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_one_made_while_we_were_down_is_in_the_first_list(node, api):
    node.tree.plug()
    daemon = start(node, api)
    until((node.tree.root / "state/node-v1/cordons.json").exists)
    daemon.stop()
    api.edit_node(annotations={f"{KEY}card0": ""})
    api.intercept = lambda *_: time.sleep(0.3)  # A slow server is the input under test.
    earlier = len(node.kubelet.lists(I915))
    start(node, api).wait_for_log("is listening")
    node.kubelet.wait_for(I915, healthy())
    assert not any(each.healthy for each in node.kubelet.lists(I915)[earlier:])


def test_a_name_that_matches_nothing_gets_an_event_and_waits(node, api):
    node.tree.plug()
    api.edit_node(annotations={f"{KEY}card1": "typo"})
    start(node, api)
    (event,) = until(lambda: api.events(reason="CordonMatchesNoDevice"))
    assert f"{KEY}card1 matches no device; there is card0 (0000:03:00.0)" in event["message"]
    node.tree.plug()
    node.kubelet.wait_for(I915, listed({"card0-0": True, "card1-0": False}))


def test_a_path_device_by_the_name_of_its_node(node, api):
    node.touch("/dev/kvm")
    api.edit_node(annotations={f"{KEY}kvm": ""})
    start(
        node, api, "--domain", "a.io", "--device", "{name: kvm, groups: {paths: {path: /dev/kvm}}}"
    )
    assert list(node.kubelet.wait_for("a.io/kvm").health.values()) == [False]


def test_a_damaged_record_and_a_server_that_is_down_stop_nothing(node, api):
    node.tree.plug()
    node.touch("/state/node-v1/cordons.json").write_text('{"version": 1, "cordons": [1]}')
    api.down = True
    start(node, api).wait_for_log("is damaged")
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_a_hung_state_disk_holds_up_no_cordon(node, api):
    node.tree.plug()
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    daemon = start(node, api)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    hang = node.touch("/state.hang")
    api.edit_node(annotations={f"{KEY}card0": ""})
    daemon.wait_for_log("the disk hangs")
    node.kubelet.wait_for(I915, healthy())
    api.edit_node(annotations={f"{KEY}card7": "last"})
    node.kubelet.wait_for(I915, healthy("card0-0"))
    hang.unlink()
    stored = node.tree.root / "state/node-v1/cordons.json"
    until(lambda: stored.exists() and "last" in stored.read_text())


def test_the_kernel_probes_a_silent_connection_to_the_server(node, api):
    def timers():
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        its_files = daemon.open_files()
        return {row[5][:2] for row in rows if f"socket:[{row[9]}]" in its_files}

    daemon = start(node, api)
    until(lambda: timers() == {"02"})  # This is the keepalive timer.


def test_flags_that_cannot_work(node, api):
    assert "NODE_NAME" in refusal(*node.flags(), "--node-cordons")
    assert "--disable-checks" in refusal(*api.flags, "--node-cordons", "--disable-checks", "cordon")
