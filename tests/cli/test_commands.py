"""The commands talk to the running daemon with no flag."""

import json
import os
import stat

import pytest

from harness import I915, healthy, run


@pytest.fixture
def fastdp(node):
    """Runs a command as `kubectl exec` would: it has the daemon's variables but not its flags."""
    variables = {**os.environ, "FASTDP_STATE_DIR": str(node.tree.root / "state")}
    return lambda *words: run(*words, env=variables)


def test_status_and_list_show_the_daemons_devices_and_faults(node, fastdp, pod_resources):
    gone, _ = node.tree.plug(), node.tree.plug()
    node.start("--resource", "a.io/gpu", "--driver", "i915")
    node.kubelet.wait_for("a.io/gpu")
    pod_resources.hold("job", "a.io/gpu", "card1-0")
    node.tree.unplug(gone)
    node.kubelet.wait_for("a.io/gpu", healthy("card1-0"))

    text = fastdp("status").stdout
    assert "was removed" in text
    assert "team/job" in text
    _, lost, well = fastdp("list").stdout.splitlines()
    assert "a.io/gpu (" in lost
    assert lost.endswith("was removed)")
    assert well.endswith("a.io/gpu")
    devices = json.loads(fastdp("list", "--json").stdout)["devices"]
    assert [[fault["check"] for fault in each["faults"]] for each in devices] == [["presence"], []]


def test_list_with_flags_shows_what_they_would_do_and_the_faults_too(node):
    node.tree.plug()
    run("cordon", "card0", *node.flags())
    assert node.listing()["card0"]["faults"] is None
    node.start()
    node.kubelet.wait_for(I915)
    card = node.listing("--resource", "a.io/gpu", "--driver", "i915")["card0"]
    assert (card["resource"], card["faults"][0]["check"]) == ("a.io/gpu", "cordon")


def test_cordon_says_what_left_service_and_who_holds_it(node, fastdp, pod_resources):
    node.tree.plug(), node.tree.plug(driver="amdgpu", vendor=0x1002)
    node.start("--shared-dev-num", 2)
    node.kubelet.wait_for(I915)
    pod_resources.hold("one", I915, "card0-0")
    pod_resources.hold("two", I915, "card0-1")
    done = fastdp("cordon", "card0")
    assert (done.returncode, done.stdout) == (0, "cordoned 0000:03:00.0\n")
    assert done.stderr.splitlines() == [
        f"card0 (0000:03:00.0) is out of service in {I915}; held by team/one, team/two",
    ]
    assert fastdp("uncordon", "card0").stderr.endswith(f"is back in service in {I915}\n")
    assert "no device left service, since no daemon offers it" in fastdp("cordon", "card1").stderr


def test_with_no_daemon(node):
    node.tree.plug()
    assert "no running daemon answers" in run("cordon", "card0", *node.flags()).stderr


def test_two_daemons_share_a_state_directory(node, fastdp):
    node.tree.plug(), node.tree.plug(driver="xe")
    for resource in I915, I915, "gpu.intel.com/xe":
        node.start("--resource", resource).wait_for_log("is listening")
    for command in "status", "list":
        devices = json.loads(fastdp(command, "--json").stdout)["devices"]
        assert sorted(each["resource"] for each in devices) == [I915, "gpu.intel.com/xe"]


def test_only_its_owner_may_use_the_socket(node):
    node.tree.plug()
    node.start(umask=0)
    node.kubelet.wait_for(I915)
    (socket,) = node.tree.root.glob("state/control-v1/*")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (socket.parent, socket)] == [0o700, 0o600]
