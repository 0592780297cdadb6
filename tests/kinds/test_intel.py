"""What users of Intel's gpu_plugin rely on."""

import pytest

from fastdp import Mount, Node

from harness import I915, healthy, listed


def test_its_operators_arguments(node):
    node.tree.plug()
    flags = (
        "-v 2 -logtostderr=true -enable-monitoring=false -wsl=false -xpumd-endpoint= -allow-ids="
    )
    node.start(*flags.split(), "-shared-dev-num", 2, "-allocation-policy", "none")
    node.kubelet.wait_for(I915, listed({"card0-0": True, "card0-1": True}))
    assert len(node.sockets()) == 1


def test_monitoring_gives_every_accepted_card_that_is_there(node):
    monitoring = "gpu.intel.com/monitoring"
    first, second = node.tree.plug(), node.tree.plug(driver="xe")
    node.tree.plug(device=0x1234), node.tree.plug(vfs=1)
    (second.sysfs / "xe.mei-gscfi.768/mei/mei1").mkdir(parents=True)
    node.start("-enable-monitoring", "-deny-ids", "0x1234")
    node.kubelet.wait_for(monitoring, listed({"all": True}))
    nodes = [Node(path) for path in (*first.nodes, *second.nodes, node.tree.root / "dev/mei1")]
    assert node.kubelet.allocate(monitoring, ["all"]).nodes == nodes

    node.tree.unplug(first)
    node.kubelet.wait_for(I915, healthy())
    assert node.kubelet.allocate(monitoring, ["all"]).nodes == nodes[2:]
    node.tree.unplug(second)
    node.kubelet.wait_for(monitoring, listed({"all": False}))
    node.tree.plug(driver="other"), node.tree.plug(driver="other")  # they take over its numbers
    node.kubelet.wait_for(monitoring, listed({}))


def test_split_monitoring(node):
    node.tree.plug()
    node.start("-enable-monitoring", "-monitoring-mode", "split")
    node.kubelet.wait_for("gpu.intel.com/i915_monitoring", healthy("all"))
    assert not node.kubelet.lists("gpu.intel.com/xe_monitoring")
    xe = node.tree.plug(driver="xe")
    node.kubelet.wait_for("gpu.intel.com/xe_monitoring", healthy("all"))
    got = node.kubelet.allocate("gpu.intel.com/xe_monitoring", ["all"])
    assert got.nodes == [Node(path) for path in xe.nodes]


@pytest.mark.parametrize("mode", ["single", "all", "none"])
def test_by_path_mounts(node, mode):
    node.tree.plug(card=2)
    gpu = node.tree.plug(card=1)
    folder = gpu.links[0].parent
    (folder / f"pci-{gpu.address}-platform-simple-framebuffer.0-card").symlink_to("../card0")
    node.start("-bypath", mode)
    node.kubelet.wait_for(I915)
    expected = {"single": gpu.links, "all": [folder], "none": []}[mode]
    assert node.kubelet.allocate(I915, ["card1-0"]).mounts == [Mount(path) for path in expected]


def test_exits_when_its_mount_is_dead_and_a_gpu_is_back(node, uevents):
    gpu = node.tree.plug()
    seen = node.tree.root / "pod"
    (seen / "dri").mkdir(parents=True)
    mount = f'mount --bind {gpu.nodes[0].parent} {seen}/dri && exec "$@"'
    under = [*uevents.inside, "unshare", "-m", "sh", "-c", mount, "sh"]
    daemon = node.start("--dev-root", seen, under=under)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    uevents.send("bind", node.tree.plug().sysfs, "pci")
    assert daemon.wait() == 1
    assert "is dead, and a GPU is back" in daemon.log
    assert node.sockets() == []
