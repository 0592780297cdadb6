"""The C scanner, on fake trees."""

import os
import resource
import shutil
import threading

import pytest

from fastdp.host import devscan
from fastdp.host.devscan import Tree


def reader(tree):
    return Tree(f"{tree.root}/sys", f"{tree.root}/dev")


def node_names(card):
    return [node.name for node in card.nodes]


def test_reads_a_card(tree):
    tree.plug("0000:4d:00.0", card=3, render=130, driver="xe", device=0xE20B, numa_node=1)
    (card,) = reader(tree).scan()
    assert card[:-2] == (
        *("card3", "0000:4d:00.0", "/devices/pci0000:00/0000:00:0d.0/0000:4d:00.0"),
        *("xe", 0x8086, 0xE20B, 1, None, False),
    )
    assert card.ancestry == ("pci0000:00", "0000:00:0d.0")
    assert [node[:4] for node in card.nodes] == [
        ("card3", True, True, os.getegid()),
        ("renderD130", True, True, os.getegid()),
    ]
    assert reader(tree).probe("card3") == card


def test_has_no_cap_and_sorts_by_number(tree):
    for number in reversed(range(200)):
        tree.plug(card=number, render=2**20 - 1 - number)
    assert [node_names(card) for card in reader(tree).scan()] == [
        [f"card{number}", f"renderD{2**20 - 1 - number}"] for number in range(200)
    ]


def test_ignores_what_is_no_card(tree):
    gpu = tree.plug()
    drm = tree.root / "sys/class/drm"
    (drm / "version").write_text("drm 1.1.0\n")
    (gpu.sysfs / "drm/controlD64").symlink_to("card0")
    for name in ("card0-DP-1", "card", "card1x", "card" + "1" * 200):
        (drm / name).symlink_to(gpu.sysfs / "drm/card0")
        assert reader(tree).probe(name) is None
    (drm / "card5").symlink_to("../../devices/gone/drm/card5")
    assert [node_names(card) for card in reader(tree).scan()] == [["card0", "renderD128"]]


def test_platform_and_virtual_devices(tree):
    tree.plug("fec00000.v3d", vendor=None, driver="v3d")
    tree.plug("vgem", vendor=None, driver=None)
    tree.plug(driver="ast", render=False)
    tree.plug(driver="intel_vpu", npu=True)
    v3d, vgem, bmc, npu = reader(tree).scan()
    assert (v3d.address, v3d.vendor, v3d.numa_node, v3d.ancestry) == (
        "fec00000.v3d",
        None,
        None,
        (),
    )
    assert all(node.linked for node in v3d.nodes)
    assert vgem.driver is None
    assert node_names(bmc) == ["card2"]
    assert (node_names(npu), npu.folder, npu.missing_nodes) == (["accel0"], "accel", [])


def test_sriov_roles(tree):
    tree.plug(vfs=0)
    tree.plug(pf=tree.plug(vfs=7))
    roles = [(card.vfs, card.is_vf) for card in reader(tree).scan()]
    assert roles == [(0, False), (7, False), (None, True)]


def test_vfs_are_counted_without_a_read_that_can_block(tree):
    pf = tree.plug()
    os.mkfifo(pf.sysfs / "sriov_numvfs")
    for number in (1, 2, 10):  # the kernel removes virtfn0 first
        (pf.sysfs / f"virtfn{number}").symlink_to(f"../0000:03:01.{number % 8}")
    assert [card.vfs for card in reader(tree).scan()] == [3]


@pytest.mark.parametrize(
    ("text", "value"),
    [("2", 2), (" 08\r\n", 8), ("0X1f\n", 31), ("", None), ("1 2", None), ("9" * 99, None)],
)
def test_attribute_values(tree, text, value):
    (tree.plug().sysfs / "numa_node").write_text(text)
    assert reader(tree).scan()[0].numa_node == value


def test_missing_nodes(tree):
    card, _ = tree.plug().nodes
    card.unlink()
    card.mkdir()
    assert reader(tree).scan()[0].missing_nodes == ["card0"]
    shutil.rmtree(tree.root / "dev/dri")
    assert reader(tree).scan()[0].missing_nodes == ["card0", "renderD128"]
    shutil.rmtree(tree.root / "sys/class")
    assert reader(tree).scan() == []


def test_a_tree_of_plain_directories(tree):
    for name in ("card0", "card1"):
        (tree.root / "sys/class/drm" / name / "device/drm" / name).mkdir(parents=True)
    assert [card.address for card in reader(tree).scan()] == ["card0", "card1"]


def test_a_node_made_anew_has_another_birth(tree):
    node = tree.plug().nodes[0]
    birth = reader(tree).scan()[0].nodes[0].birth
    node.chmod(0o600)
    assert reader(tree).scan()[0].nodes[0].birth == birth
    node.with_name("new").touch()
    node.with_name("new").rename(node)
    assert reader(tree).scan()[0].nodes[0].birth != birth


def test_running_out_of_descriptors_is_not_an_empty_node(tree):
    tree.plug()
    scanner, limits = reader(tree), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            scanner.scan()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_leaks_no_descriptors(tree):
    tree.plug()
    shutil.rmtree(tree.plug().sysfs / "drm")
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        reader(tree).scan(), reader(tree).probe("card0"), reader(tree).probe("card1")
    devscan.Waiter().watch(str(tree.root), devscan.ENTRIES)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_waits_without_the_gil():
    waiter = devscan.Waiter()
    threading.Timer(0.05, waiter.wake).start()  # which cannot run if the wait holds the GIL
    assert waiter.wait(20) == (devscan.WOKEN, -1, "")
    assert waiter.wait(0) is None
