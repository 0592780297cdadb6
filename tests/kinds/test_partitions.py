"""AMD's compute partitions, and amdgpu's failed resets, on a fake tree."""

import json
import os
import shutil
import subprocess

import pytest

from fastdp import Node
from fastdp.host import Host
from fastdp.host.devscan import Tree
from fastdp.kinds.drm.usage import Meter
from fastdp.model import Container

from harness import I915, REPO, healthy, listed, refusal, run, until

AMD = "amd.com/gpu"
SERVE = "--resource", AMD, "--health-period=20ms", "--health-hold-down=20ms"
# Without these rights, root is refused a file whose mode is 0.
POWERLESS = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


def mi300x(tree, mode="CPX", memory_mode="NPS1", *, address=None, numa_node=0, hive=0):
    gpu = tree.plug(address, driver="amdgpu", vendor=0x1002, device=0x74A1, numa_node=numa_node)
    return tree.partition(gpu, mode, memory_mode, hive=hive)


def ids(*cards):
    return [f"{card.name}-0" for card in cards]


def close_kfd(tree):
    """As the kernel does for a reader whose device cgroup allows no GPU."""
    for path in tree.root.glob("sys/class/kfd/kfd/topology/nodes/[1-9]*/**/properties"):
        path.chmod(0)


def test_eight_gpus_in_cpx_mode_are_64_devices(node):
    gpus = [mi300x(node.tree, numa_node=number // 4) for number in range(8)]
    node.start(*SERVE)
    node.kubelet.wait_for(AMD)
    first = node.kubelet.lists(AMD)[0]
    assert len(first.healthy) == 64
    assert first.numa_nodes == {i: n // 4 for n, cards in enumerate(gpus) for i in ids(*cards)}
    card = gpus[5][3]
    given = node.kubelet.allocate(AMD, ids(card))
    assert given.nodes == [*map(Node, card.nodes), Node(node.tree.root / "dev/kfd")]
    assert [mount.host_path for mount in given.mounts] == list(map(str, card.links))


def test_each_has_its_own_memory_and_spares_are_never_offered(node):
    mi300x(node.tree, "DPX"), mi300x(node.tree, "SPX")
    text = "resources: [{name: a.io/x, drm: {addresses: [amdgpu_xcp_1]}}, {name: a.io/y, drm: {}}]"
    devices = node.listing("--config", node.configure(text))
    offered = {name: each["vram_bytes"] >> 30 for name, each in devices.items() if each["resource"]}
    assert offered == {"card0": 96, "card1": 96, "card8": 192}
    assert (devices["card1"]["driver"], devices["card1"]["device_id"]) == ("amdgpu", "0x74a1")
    assert devices["card2"]["skipped"] == "a spare partition, which the GPU's mode does not use"


def test_the_example_selects_partitions_by_their_gpu(node):
    notebooks, others = mi300x(node.tree, address="0000:05:00.0"), mi300x(node.tree, "DPX")
    node.start("--config", REPO / "examples/amd-partitions.yaml")
    node.kubelet.wait_for("amd.com/notebook", healthy(*ids(*notebooks)))
    node.kubelet.wait_for(AMD, healthy(*ids(*others)))


def test_the_health_and_cordon_of_a_gpu_reach_its_partitions(node):
    first, second = mi300x(node.tree, "DPX"), mi300x(node.tree, "DPX")
    node.start(*SERVE)
    for device, left in (first[0].address, second), (first[1].name, [first[0], *second]):
        assert run("cordon", device, *node.flags()).returncode == 0
        node.kubelet.wait_for(AMD, healthy(*ids(*left)))
        assert run("uncordon", device, *node.flags()).returncode == 0
    (second[0].sysfs / "config").write_bytes(b"\xff" * 64)
    node.kubelet.wait_for(AMD, healthy(*ids(*first)))
    node.tree.unplug(first[0])
    node.kubelet.wait_for(AMD, listed(dict.fromkeys(ids(*first, *second), False)))


def test_changes_of_mode_and_a_late_driver_are_followed(node):
    node.start(*SERVE)
    node.kubelet.wait_for(AMD)
    gpu, *_ = mi300x(node.tree, "SPX")
    for mode in ("CPX", "DPX", "SPX"):
        live = node.tree.partition(gpu, mode)
        node.kubelet.wait_for(AMD, listed(dict.fromkeys(ids(*live), True)))
    node.tree.unplug(gpu)
    node.kubelet.wait_for(AMD, healthy())
    node.kubelet.wait_for(AMD, healthy(*ids(*mi300x(node.tree, "QPX", "NPS4"))))


def test_mixed_naming_has_a_resource_for_each_mode(node):
    whole, eighths = mi300x(node.tree, "SPX"), mi300x(node.tree, "CPX", "NPS4")
    radeon = node.tree.plug(driver="amdgpu", vendor=0x1002)
    node.start("-resource_naming_strategy=mixed", "--health-period=20ms")
    node.kubelet.wait_for("amd.com/spx_nps1", healthy(*ids(*whole)))
    node.kubelet.wait_for("amd.com/cpx_nps4", healthy(*ids(*eighths)))
    node.kubelet.wait_for(AMD, healthy(*ids(radeon)))
    halves = node.tree.partition(whole[0], "DPX")
    node.kubelet.wait_for("amd.com/dpx_nps1", healthy(*ids(*halves)))
    until(lambda: not node.kubelet.lists("amd.com/spx_nps1")[-1].health)


def test_single_naming_offers_nothing_while_modes_differ(node):
    whole, halves = mi300x(node.tree, "SPX"), mi300x(node.tree, "DPX")
    daemon = node.start(*SERVE, "--resource-naming-strategy=single")
    daemon.wait_for_log("the GPUs' modes differ (dpx_nps1, spx_nps1)")
    node.kubelet.wait_for(AMD, listed({}))
    node.kubelet.wait_for(AMD, healthy(*ids(*halves, *node.tree.partition(whole[0], "DPX"))))
    assert "expected one of single, mixed" in refusal("-resource_naming_strategy=both")


def test_partitions_of_one_gpu_are_preferred_and_then_xgmi_neighbours(node):
    a, b, c = (mi300x(node.tree, "QPX", numa_node=n, hive=h) for n, h in [(0, 1), (0, 2), (1, 1)])
    node.start(*SERVE)
    node.kubelet.wait_for(AMD)

    def prefer(size, *cards):
        return sorted(node.kubelet.prefer(AMD, size, available=ids(*cards)))

    assert prefer(3, *a[:2], *b[:2], *c[:3]) == sorted(ids(*c[:3]))
    assert prefer(2, *a, *b[:2]) == sorted(ids(*b[:2]))  # This leaves a whole GPU.
    assert prefer(8, *a, *b, *c) == sorted(ids(*a, *c))


def test_under_dra_partitions_are_named_after_their_gpu(node, api):
    mi300x(node.tree, "DPX", address="0000:05:00.0", numa_node=1)
    node.start(*SERVE, "--dra", *api.flags)
    first, second = until(api.slices)[0]["spec"]["devices"]
    assert (first["name"], second["name"]) == ("0000-05-00-0-0x74a1", "0000-05-00-0-0x74a1-1")
    assert first["attributes"] == second["attributes"]
    assert second["attributes"]["partitionMode"] == {"string": "dpx_nps1"}
    assert second["capacity"]["memory"] == {"value": "96Gi"}


def test_usage_goes_to_the_partition_and_not_to_its_gpu(node):
    card = mi300x(node.tree, "DPX")[1]
    node.touch("/proc/7/fdinfo/3").write_text(
        "drm-driver:\tamdgpu\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\n"
    )
    (node.tree.root / "proc/7/fd").mkdir()
    (node.tree.root / "proc/7/fd/3").symlink_to(card.nodes[1])
    host = Host(str(node.tree.root))
    (use,) = Meter(host, Tree(host.sys, host.dev).scan).read([(7, Container("a", "b", "c"))])
    assert use.address == card.address


@pytest.mark.parametrize(("mode", "warnings"), [("CPX", 1), ("SPX", 0)])
def test_a_closed_topology_is_reported_once_and_nothing_is_guessed(node, mode, warnings):
    gpus = [mi300x(node.tree, mode)[0] for _ in range(2)]
    close_kfd(node.tree)
    daemon = node.start(*SERVE, under=POWERLESS)
    node.kubelet.wait_for(AMD, listed(dict.fromkeys(ids(*gpus), True)))
    command = [*POWERLESS, *node.command, "list", "--json", *node.flags(), *SERVE]
    first, second, *_ = json.loads(subprocess.check_output(command))["devices"]
    assert first["vram_bytes"] == (None if warnings else 192 << 30)
    assert ("topology is closed" if warnings else "a spare") in second["skipped"]
    daemon.stop()
    assert daemon.log.count("--set privileged=true") == warnings


def test_a_mode_that_cannot_be_read_holds_up_no_event_and_changes_nothing(node):
    cards, intel = mi300x(node.tree, "DPX"), node.tree.plug()
    node.start(*SERVE, "--resource", I915)
    node.kubelet.wait_for(AMD, healthy(*ids(*cards)))
    os.mkfifo(pipe := node.tree.root / "pipe")
    with open(pipe, "r+b", buffering=0):  # Reads of it now block.
        mode = pipe.rename(cards[0].sysfs / "current_compute_partition")
        until(lambda: str(mode) in node.processes[0].open_files())
        node.tree.unplug(intel)
        node.kubelet.wait_for(I915, healthy())
    assert all(each.healthy == ids(*cards) for each in node.kubelet.lists(AMD))


def test_a_gpu_whose_sensors_stop_answering_is_unhealthy_until_they_answer(node):
    cards = mi300x(node.tree, "DPX")
    (sensor := cards[0].sysfs / "gpu_busy_percent").write_text("0\n")
    (cards[0].sysfs / "config").write_bytes(b"\xff" * 64)
    daemon = node.start(*SERVE, under=POWERLESS)
    node.kubelet.wait_for(AMD, healthy())  # So a poll has ended, and has read the sensor.
    (cards[0].sysfs / "config").unlink()
    node.kubelet.wait_for(AMD, healthy(*ids(*cards)))
    sensor.chmod(0)
    node.kubelet.wait_for(AMD, healthy())
    daemon.wait_for_log("a reset is on, or has failed")
    sensor.chmod(0o444)
    node.kubelet.wait_for(AMD, healthy(*ids(*cards)))


def test_an_empty_resource_names_its_mode_and_no_spare_card(node):
    mi300x(node.tree, "DPX")
    config = node.configure("resources: {name: a.io/x, drm: {driver: xe}}")
    lines = run("list", *node.flags(), "--config", config).stdout.splitlines()
    assert "a.io/x has no devices: no card has the driver xe" in lines
    mixed = "--resource-naming-strategy=mixed", "--deny-ids=0x74a1"
    assert "0x1002 and no partition mode" in run("list", *node.flags(), *mixed).stdout


@pytest.mark.parametrize(("mode", "warnings"), [("DPX", 1), ("SPX", 0)])
def test_an_absent_topology_is_reported_once(node, mode, warnings):
    gpu = mi300x(node.tree, mode)[0]
    shutil.rmtree(node.tree.root / "sys/class/kfd")
    daemon = node.start(*SERVE)
    node.kubelet.wait_for(AMD, healthy(*ids(gpu)))
    reason = node.listing(*SERVE)["card1"]["skipped"]
    assert ("topology is absent" if warnings else "a spare") in reason
    daemon.stop()
    assert daemon.log.count("topology lists no GPU") == warnings


def test_a_partitions_cordon_stays_with_its_gpu_when_gpus_bind_in_another_order(node):
    addresses = "0000:05:00.0", "0000:06:00.0"
    first, second = (mi300x(node.tree, "DPX", address=each) for each in addresses)
    assert run("cordon", first[1].name, *node.flags()).stdout == "cordoned 0000:05:00.0-1\n"
    node.tree.unplug(first[0]), node.tree.unplug(second[0])
    second, first = (mi300x(node.tree, "DPX", address=each) for each in reversed(addresses))
    node.start(*SERVE)
    node.kubelet.wait_for(AMD, healthy(*ids(first[0], *second)))
    assert run("uncordon", "0000:05:00.0-1", *node.flags()).returncode == 0
    node.kubelet.wait_for(AMD, healthy(*ids(*first, *second)))
    # A file that another tool named after the card still counts.
    (node.tree.root / "state/cordon-v1" / second[1].address).touch()
    node.kubelet.wait_for(AMD, healthy(*ids(*first, second[0])))
