"""Faults and cordons reach every kind of device, and whatever sits on the hardware."""

import hashlib
import json
import os
import signal

import pytest

from fastdp.testing import Refused

from harness import I915, Queried, healthy, listed, refusal, run, until

THING = "squat.ai/thing"


def by_path(*globs):
    groups = [{"paths": [{"path": glob} for glob in globs]}]
    return "--device", json.dumps({"name": "thing", "groups": groups})


def path_id(*paths):
    return hashlib.sha1(f"0{''.join(paths)}".encode()).hexdigest()


def command(node, *words):
    result = run(*words, *node.flags())
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("path", ["/dev/dri/renderD128", "/dev/dri", "/dev/my-gpu"])
def test_a_cordon_reaches_a_gpu_offered_by_path(node, path):
    node.tree.plug()
    (node.tree.root / "dev/my-gpu").symlink_to("dri/card0")
    node.start(*by_path(path))
    node.kubelet.wait_for(THING, listed({path_id(path): True}))
    assert command(node, "cordon", "card0", "--reason", "fan") == "cordoned 0000:03:00.0\n"
    node.kubelet.wait_for(THING, listed({path_id(path): False}))
    with pytest.raises(Refused, match=r"cordoned: fan \(on 0000:03:00.0\)"):
        node.kubelet.allocate(THING, [path_id(path)])
    assert node.listing(*by_path(path))[path]["cordon"] == "cordoned: fan (on 0000:03:00.0)"
    command(node, "uncordon", "card0")
    node.kubelet.wait_for(THING, listed({path_id(path): True}))


def test_faults_reach_a_gpu_offered_by_path_and_outlive_the_daemon(node, uevents):
    wedged, silent, _ = (node.tree.plug() for _ in range(3))
    flags = *by_path("/dev/dri/renderD*"), "--health-period", "10ms"
    daemon = node.start(*flags, under=uevents.inside)
    node.kubelet.wait_for(THING)
    uevents.about_card("change", wedged, "WEDGED=rebind")
    (silent.sysfs / "config").write_bytes(b"\xff" * 64)
    node.kubelet.wait_for(THING, healthy(path_id("/dev/dri/renderD130")))
    daemon.stop()
    node.kubelet.restart()
    before = len(node.kubelet.lists(THING))
    node.start(*flags)
    node.kubelet.wait_for(THING)
    assert node.kubelet.lists(THING)[before].healthy == [path_id("/dev/dri/renderD130")]


def test_a_gpu_that_is_plugged_in_is_never_offered_by_path_first(node):
    node.tree.plug()
    node.start("--resource", I915, *by_path("/dev/dri/renderD*"))
    node.kubelet.wait_for(THING)
    for _ in range(30):
        node.tree.plug()
    other = node.tree.plug(driver="xe")
    node.kubelet.wait_for(THING, healthy(path_id(f"/dev/dri/{other.nodes[1].name}")))
    assert len({each for devices in node.kubelet.lists(THING) for each in devices.health}) == 1


def test_what_holds_for_a_pf_holds_for_its_vfs(node, uevents):
    pf = node.tree.plug(vfs=2)
    node.tree.plug(pf=pf), node.tree.plug(pf=pf, driver="xe"), node.tree.plug()
    node.start("--resource", I915, *by_path("/dev/dri/renderD130"), under=uevents.inside)

    def wait_for(vfs):
        node.kubelet.wait_for(I915, listed({"card1-0": vfs, "card3-0": True}))
        node.kubelet.wait_for(THING, listed({path_id("/dev/dri/renderD130"): vfs}))

    wait_for(vfs=True)
    command(node, "cordon", "card0")
    wait_for(vfs=False)
    assert "a cordon on 0000:03:00.0 still applies" in command(node, "uncordon", "card1")
    command(node, "uncordon", "card0")
    wait_for(vfs=True)
    uevents.about_card("change", pf, "WEDGED=rebind")
    wait_for(vfs=False)


def test_a_vfs_cordon_stays_its_own(node):
    pf = node.tree.plug(vfs=2)
    node.tree.plug(pf=pf), node.tree.plug(pf=pf)
    command(node, "cordon", "card1")
    node.start()
    node.kubelet.wait_for(I915, listed({"card1-0": False, "card2-0": True}))


@pytest.mark.parametrize("name", ["dev_1", "0", "card0", ".x", "a b/c%41", "née"])
def test_a_dummy_is_cordoned_by_name_with_no_flags_of_its_own(node, name):
    file = node.touch("/d.json")
    file.write_text(json.dumps([{"name": name}, {"name": "other"}]))
    flags = "--resource", THING, "--dummy-devices", file
    daemon = node.start(*flags)
    node.kubelet.wait_for(THING)
    assert command(node, "cordon", name) == f"cordoned {name}\n"
    node.kubelet.wait_for(THING, healthy("other"))
    daemon.stop(signal.SIGKILL)
    assert node.listing(*flags)[name]["cordon"] == "cordoned"
    assert command(node, "uncordon", name) == f"uncordoned {name}\n"
    assert "no GPU" in refusal("cordon", name, *node.flags())
    assert command(node, "cordon", name, *flags) == f"cordoned {name}\n"
    assert os.listdir(node.tree.root / "state/control-v1") == []


@pytest.mark.parametrize("name", ["/dev/a1+/dev/b1", "/dev/b1", "a1", path_id("/dev/a1/dev/b1")])
def test_ways_to_name_a_path_device(node, name):
    node.touch("/dev/a0", "/dev/a1", "/dev/b0", "/dev/b1")
    node.start(*by_path("/dev/a*", "/dev/b*"))
    node.kubelet.wait_for(THING)
    command(node, "cordon", name)
    node.kubelet.wait_for(THING, healthy(path_id("/dev/a0/dev/b0")))


def test_a_node_is_cordoned_under_any_of_its_paths(node):
    node.touch("/dev/ttyUSB0")
    (node.tree.root / "dev/zigbee").symlink_to("ttyUSB0")
    node.start(*by_path("/dev/zigbee"))
    node.kubelet.wait_for(THING)
    assert command(node, "cordon", "ttyUSB0") == "cordoned /dev/ttyUSB0\n"
    node.kubelet.wait_for(THING, healthy())


def test_a_cordon_is_lifted_by_the_name_that_it_printed(node):
    node.tree.plug()
    queried, render = Queried(node, *by_path("/dev/dri/renderD*")), "/dev/dri/renderD128"
    assert command(node, "cordon", path_id(render)) == f"cordoned {render}\n"
    assert f"a cordon on {render} still applies" in command(node, "uncordon", "card0")
    assert command(node, "uncordon", render) == f"uncordoned {render}\n"
    assert command(node, "cordon", render) == "cordoned 0000:03:00.0\n"
    until(lambda: queried.metric("device_fault", reason="cordoned (on 0000:03:00.0)") == [1])


def test_two_cordons_neither_evict_nor_repeat_a_series(node, api):
    node.touch("/dev/a", "/dev/b", "/state/cordon-v1/%2Fdev%2Fa", "/state/cordon-v1/%2Fdev%2Fb")
    queried = Queried(node, *by_path("/dev/a", "/dev/b"), "--dra", "--dra-evict", *api.flags)
    assert api.slices()[0]["spec"]["devices"][0]["taints"][0]["effect"] == "NoSchedule"
    assert queried.metric("device_fault") == [1]


def test_a_vf_keeps_its_cdi_entry_when_its_pf_goes(node):
    pf = node.tree.plug(vfs=1)
    node.tree.plug(pf=pf)
    queried = Queried(node, "--cdi")
    node.tree.unplug(pf)
    until(lambda: queried.metric("device_fault", check="parent"))
    node.tree.plug("0000:09:00.0", card=7)
    (spec,) = (node.tree.root / "cdi").glob("*.json")
    until(lambda: "card7" in spec.read_text())
    assert "card1" in spec.read_text()


def test_a_daemon_that_ignores_cordons_says_so(node):
    node.tree.plug()
    node.start("--disable-checks", "cordon")
    node.kubelet.wait_for(I915)
    assert "--disable-checks cordon" in refusal("cordon", "card0", *node.flags())


def test_an_edit_from_one_missing_extra_node_to_another_heals_nothing(node):
    node.tree.plug()
    config = "resources: {{name: a.b/c, drm: , extra: {{devices: /dev/x{}}}}}".format
    daemon = node.start("--config", node.configure(config(0)))
    node.kubelet.wait_for("a.b/c")
    for number in range(1, 6):
        node.configure(config(number))
        daemon.wait_for_log("applied", number)
    assert not any(each.healthy for each in node.kubelet.lists("a.b/c"))


def test_a_gpu_can_be_cordoned_while_the_config_is_broken(node):
    node.tree.plug()
    config = node.configure("resources: [")
    assert command(node, "cordon", "card0", "--config", config) == "cordoned 0000:03:00.0\n"


def test_a_device_is_unhealthy_while_an_extra_node_is_missing(node):
    node.tree.plug(), node.tree.plug()
    config = node.configure(
        """
        resources:
        - {name: a.b/c, drm: {addresses: 03:00.0}, extra: {devices: [/dev/x/uvm, /opt/unseen]}}
        - {name: a.b/d, drm: }
        """
    )
    node.start("--config", config)
    assert node.kubelet.wait_for("a.b/d").healthy == ["card1-0"]
    for _ in range(2):
        node.kubelet.wait_for("a.b/c", listed({"card0-0": False}))
        with pytest.raises(Refused, match="card0-0 is unhealthy: /dev/x/uvm is missing"):
            node.kubelet.allocate("a.b/c", ["card0-0"])
        extra = node.touch("/dev/x/uvm")
        node.kubelet.wait_for("a.b/c", listed({"card0-0": True}))
        extra.unlink()
    assert node.kubelet.lists("a.b/c")[0].healthy == []
    node.configure("resources: [{name: a.b/c, drm: {addresses: 03:00.0}}]")
    node.kubelet.wait_for("a.b/c", listed({"card0-0": True}))


def test_an_extra_node_is_not_judged_from_a_pods_own_dev(node, uevents):
    """Intel's pod mounts only /dev/dri, on a tmpfs."""
    node.touch("/d.json").write_text('[{"name": "a"}]')
    config = node.configure("resources: {name: a.b/c, dummy: d.json, extra: {devices: /dev/kfd}}")
    dev = node.kubelet.root / "dev"
    dev.mkdir()
    # gRPC needs /dev/urandom, and the tree is in /dev/shm.
    script = f"""
        mount -t tmpfs pod {dev} && mkdir {dev}/shm && touch {dev}/urandom &&
        mount --rbind /dev/shm {dev}/shm && mount --bind /dev/urandom {dev}/urandom &&
        mount --rbind {dev} /dev && exec "$@"
    """
    under = [*uevents.inside, "unshare", "-m", "sh", "-c", script, "sh"]
    node.start("--config", config, "--prefix=", under=under)
    assert node.kubelet.wait_for("a.b/c").healthy == ["a"]
