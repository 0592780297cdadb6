"""GPUs coming and going under the real daemon."""

import shutil
from pathlib import Path

import pytest

from harness import I915, healthy, listed, until

XE = "gpu.intel.com/xe"


def test_the_first_list_is_complete(node):
    for index in range(12):
        node.tree.plug(numa_node=index % 3 - 1)
    node.start("--shared-dev-num", 2)
    node.kubelet.wait_for(I915)
    first = node.kubelet.lists(I915)[0]
    assert first.healthy == [f"card{card}-{share}" for card in range(12) for share in range(2)]
    assert first.numa_nodes == {
        f"card{card}-{share}": card % 3 - 1 for card in range(12) for share in range(2) if card % 3
    }


def test_each_change_is_one_message_for_all_shares(node):
    # The first GPU returns only after others went. If it returned at once, a scan could see it
    # before the daemon has read that its nodes were deleted, and it would be lost once more.
    gpus = [node.tree.plug() for _ in range(3)]
    daemon = node.start("--shared-dev-num", 4)
    node.kubelet.wait_for(I915)
    for gpu in gpus:
        node.tree.unplug(gpu)
        node.kubelet.wait_for(I915, lambda devices, gpu=gpu: not devices.health[f"{gpu.name}-0"])
    node.tree.plug()
    node.kubelet.wait_for(I915, lambda devices: devices.healthy)
    daemon.wait_for_log("card0 (0000:03:00.0) is healthy again")
    counts = [(len(each.healthy), len(each.health)) for each in node.kubelet.lists(I915)]
    assert counts == [(12, 12), (8, 12), (4, 12), (0, 12), (4, 12)]
    assert daemon.log.count("is unhealthy: card0 was removed") == 1


def test_a_gpu_that_went_and_returned_while_we_were_busy_is_lost_once(node):
    gpu = node.tree.plug()
    daemon = node.start()
    node.kubelet.wait_for(I915)
    daemon.freeze()
    gpu.nodes[0].unlink()
    gpu.links[0].with_name("other").touch()  # This calls for a scan between the two deletions.
    node.tree.unplug(gpu)
    node.tree.plug(), node.tree.plug(render=140)
    daemon.thaw()
    daemon.wait_for_log("offering card1")
    node.tree.plug()  # Once this one shows, every earlier event has been read.
    daemon.wait_for_log("offering card2")
    assert daemon.log.count("card0 (0000:03:00.0) is unhealthy") == 1


@pytest.mark.parametrize("index", [0, 1], ids=["card", "render"])
def test_believes_the_event_while_sysfs_lags(node, index):
    lost = node.tree.plug().nodes[index]
    node.start()
    node.kubelet.wait_for(I915, healthy("card0-0"))
    lost.unlink()
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    node.tree.plug(render=140)  # its links cause a full scan
    node.kubelet.wait_for(I915, listed({"card0-0": False, "card1-0": True}))
    lost.touch()
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_starts_before_the_driver(node):
    node.start("--resource", I915)
    node.kubelet.wait_for(I915, listed({}))
    gpu = node.tree.plug()
    node.kubelet.wait_for(I915, healthy("card0-0"))

    def mounts():
        return [Path(mount.host_path) for mount in node.kubelet.allocate(I915, ["card0-0"]).mounts]

    until(lambda: mounts() == list(gpu.links))


def test_the_last_gpu_takes_dev_dri_with_it(node):
    gpu = node.tree.plug()
    node.start()
    for _ in range(3):
        node.kubelet.wait_for(I915, healthy("card0-0"))
        node.tree.unplug(gpu)
        assert not (node.tree.root / "dev/dri").exists()
        node.kubelet.wait_for(I915, listed({"card0-0": False}))
        gpu = node.tree.plug()
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_a_gpu_returns_under_another_number(node):
    gpu = node.tree.plug()
    node.start()
    node.kubelet.wait_for(I915)
    node.tree.unplug(gpu)
    gpu = node.tree.plug(gpu.address, card=193, render=192)
    node.kubelet.wait_for(I915, listed({"card193-0": True}))
    nodes = node.kubelet.allocate(I915, ["card193-0"]).nodes
    assert tuple(Path(each.host_path) for each in nodes) == gpu.nodes


@pytest.mark.parametrize(("render", "numa_node"), [(128, 0), (140, 0), (128, 1)])
def test_a_gpu_that_returns_under_its_name_is_served_as_it_is_now(node, render, numa_node):
    gpu = node.tree.plug(render=128, numa_node=0, links=False)
    node.start()
    node.kubelet.wait_for(I915)
    node.kubelet.allocate(I915, ["card0-0"])  # The daemon keeps this reply for the next time.
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    gpu = node.tree.plug(gpu.address, render=render, numa_node=numa_node, links=False)
    assert node.kubelet.wait_for(I915, healthy("card0-0")).numa_nodes == {"card0-0": numa_node}
    nodes = node.kubelet.allocate(I915, ["card0-0"]).nodes
    assert tuple(Path(each.host_path) for each in nodes) == gpu.nodes


def test_a_present_gpu_takes_over_a_vanished_ones_id(node):
    gpu = node.tree.plug()
    node.start()
    node.kubelet.wait_for(I915)
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    node.tree.plug("0000:09:00.0", driver="xe")
    node.kubelet.wait_for(XE, listed({"card0-0": True}))
    node.kubelet.wait_for(I915, listed({}))


def test_default_resources_register_once_they_have_a_card(node):
    node.tree.plug(driver="xe")
    node.tree.plug(driver="i915", vendor=0x1002)
    node.start()
    node.kubelet.wait_for(XE, listed({"card0-0": True}))
    assert len(node.sockets()) == 1
    node.tree.plug()
    node.kubelet.wait_for(I915)
    assert node.kubelet.lists(I915)[0].health == {"card2-0": True}


def test_selects_by_driver_for_any_resource(node):
    node.tree.plug()
    node.tree.plug("fec00000.v3d", vendor=None, driver="v3d")
    node.start("--resource", "example.com/pi", "--driver", "v3d")
    node.kubelet.wait_for("example.com/pi", listed({"card1-0": True}))


def test_a_pf_is_withdrawn_when_it_gets_vfs(node):
    pf = node.tree.plug(vfs=0)
    daemon = node.start()
    node.kubelet.wait_for(I915, listed({"card0-0": True}))
    (pf.sysfs / "sriov_numvfs").write_text("2\n")
    node.tree.plug(pf=pf)
    node.tree.plug(pf=pf)
    node.kubelet.wait_for(I915, listed({"card1-0": True, "card2-0": True}))
    assert all(
        len(each.health) == 1 for each in node.kubelet.lists(I915) if "card0-0" in each.health
    )
    daemon.wait_for_log("skipping card0 (0000:03:00.0): PF with 2 VFs")


def test_a_change_lost_in_an_overflow_is_found(node):
    gpu = node.tree.plug()
    daemon = node.start()
    node.kubelet.wait_for(I915)
    daemon.freeze()
    noise = gpu.nodes[0].with_name("renderD999")
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
        noise.touch()
        noise.unlink()
    gpu.nodes[0].unlink()
    daemon.thaw()
    node.kubelet.wait_for(I915, listed({"card0-0": False}))


def test_a_uevent_tells_of_a_gpu_whose_nodes_stay(node, uevents):
    gpu = node.tree.plug()
    node.start(under=uevents.inside)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    shutil.move(gpu.sysfs, node.tree.root / "away")
    uevents.about_card("remove", gpu)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    shutil.move(node.tree.root / "away", gpu.sysfs)
    uevents.send("bind", gpu.sysfs, "pci")
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_polls_without_inotify_and_keeps_trying_it(node, uevents):
    def allow_inotify(count):
        limit = f"echo {count} >/proc/sys/user/max_inotify_instances"  # of the namespace alone
        assert node.spawn([*uevents.inside, "sh", "-c", limit]).wait() == 0

    allow_inotify(0)
    gpu = node.tree.plug()
    daemon = node.start(under=uevents.inside)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.unplug(gpu)
    node.kubelet.restart()
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    assert daemon.log.count("dev/dri (Too many open files): polling every second") == 1
    allow_inotify(100)
    daemon.wait_for_log("inotify works again", 2)
    node.tree.plug()
    node.kubelet.wait_for(I915, healthy("card0-0"))
