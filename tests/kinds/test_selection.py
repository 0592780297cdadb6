"""Which cards a resource gets, as `fastdp list` and the kubelet see it."""

import pytest

from fastdp import Node

from harness import I915, REPO, healthy, listed, run


def places(node, *flags):
    return {name: d["resource"] or d["skipped"] for name, d in node.listing(*flags).items()}


def selecting(node, drm):
    return places(node, "--config", node.configure(f"resources: [{{name: a.b/c, drm: {drm}}}]"))


def test_an_igpu_and_an_arc_card_as_two_resources(node):
    node.tree.plug("0000:00:02.0", device=0x9A49)
    node.tree.plug("0000:03:00.0", device=0x56A2)
    node.start("--config", REPO / "examples/gpus.yaml")
    node.kubelet.wait_for("gpu.intel.com/igpu", listed({f"card0-{n}": True for n in range(4)}))
    node.kubelet.wait_for("gpu.intel.com/arc", listed({"card1-0": True}))
    node.kubelet.wait_for("example.com/test", healthy("dev_1"))


def test_six_of_eight_identical_gpus(node):
    addresses = [node.tree.plug().address for _ in range(8)]
    chosen = selecting(node, f"{{addresses: {addresses[:6]}}}")
    assert list(chosen.values()) == ["a.b/c"] * 6 + ["no resource selects it (driver i915)"] * 2
    excluded = selecting(node, f"{{exclude: {addresses[6:]}}}")
    assert list(excluded.values()) == ["a.b/c"] * 6 + ["excluded from a.b/c"] * 2


def test_the_first_resource_to_select_a_card_gets_it(node):
    node.tree.plug(device=1), node.tree.plug(device=2)
    config = node.configure(
        "resources: [{name: a.b/c, drm: {device_ids: 2}}, {name: a.b/d, drm: }]"
    )
    assert places(node, "--config", config) == {"card0": "a.b/d", "card1": "a.b/c"}


def test_a_pf_with_vfs_is_offered_only_when_asked_for(node):
    node.tree.plug(pf=node.tree.plug(vfs=7))
    assert places(node) == {"card0": "PF with 7 VFs", "card1": I915}
    assert [name for name, to in selecting(node, "{sriov: pf}").items() if to == "a.b/c"] == [
        "card0"
    ]
    assert [name for name, to in selecting(node, "{sriov: vf}").items() if to == "a.b/c"] == [
        "card1"
    ]


def test_what_is_no_gpu_is_offered_only_by_name(node):
    node.tree.plug(driver="ast", vendor=0x1A03, render=False)
    node.tree.plug("simple-framebuffer.0", driver="simple-framebuffer", vendor=None, render=False)
    node.tree.plug("vgem", driver=None, vendor=None)
    node.tree.plug("fde60000.gpu", driver="panfrost", vendor=None)
    node.tree.plug(driver="intel_vpu", npu=True)
    assert selecting(node, "{}") == {
        "card0": "no render node: display only (driver ast)",
        "card1": "no render node: display only (driver simple-framebuffer)",
        "card2": "no driver: a virtual device",
        "card3": "a.b/c",
        "accel0": "an NPU, and no resource names it (driver intel_vpu)",
    }
    assert selecting(node, "{driver: ast}")["card0"] == "a.b/c"


@pytest.mark.parametrize("typed", ["0x49c5,0x49c6", " 0X49C5, 49c6,", "'0x49c5'\n0x49c6"])
def test_id_lists_as_people_type_them(node, typed):
    for device in (0x49C5, 0x49C6, 0x49C):
        node.tree.plug(device=device)
    assert list(places(node, "-allow-ids", typed).values()) == [I915, I915, "not in --allow-ids"]
    assert list(places(node, "-deny-ids", typed).values()) == ["in --deny-ids"] * 2 + [I915]


def test_amd_gpus_bring_kfd_where_there_is_one(node):
    gpus = [node.tree.plug(driver="amdgpu", vendor=0x1002) for _ in range(2)]
    node.start("--resource", "amd.com/gpu")
    ids = node.kubelet.wait_for("amd.com/gpu").healthy
    nodes = [Node(path) for gpu in gpus for path in gpu.nodes]
    assert node.kubelet.allocate("amd.com/gpu", ids).nodes == nodes
    kfd = node.touch("/dev/kfd")
    assert node.kubelet.allocate("amd.com/gpu", ids).nodes == [*nodes, Node(kfd)]


def test_npus_come_and_go(node):
    npus = "npu.intel.com/accel"
    node.start("--resource", npus)
    node.kubelet.wait_for(npus, listed({}))
    npu = node.tree.plug(driver="intel_vpu", npu=True)
    node.kubelet.wait_for(npus, healthy("accel0-0"))
    assert node.kubelet.allocate(npus, ["accel0-0"]).nodes == [Node(npu.nodes[0])]
    node.tree.unplug(npu)
    node.kubelet.wait_for(npus, listed({"accel0-0": False}))


def test_vram_is_what_the_kernel_or_the_config_says_and_never_zero(node):
    amd, xe, i915, tiled, zero = (node.tree.plug() for _ in range(5))
    (amd.sysfs / "mem_info_vram_total").write_text(f"{8 << 30}\n")
    node.touch("/sys/fs/cgroup/dmem.capacity").write_text(
        f"drm/{xe.address}/vram0 {1 << 30}\ndrm/{xe.address}/vram1 {2 << 30}\n"
    )
    (i915.sysfs / "drm/card2/lmem_total_bytes").write_text(f"{4 << 30}\n")
    (tiled.sysfs / "tile0").mkdir()
    (tiled.sysfs / "tile0/physical_vram_size_bytes").write_text("0x180000000\n")
    (zero.sysfs / "mem_info_vram_total").write_text("0\n")
    said = [8 << 30, 3 << 30, 4 << 30, 6 << 30]
    assert [each["vram_bytes"] for each in node.listing().values()] == [*said, None]
    config = node.configure("resources: [{name: a.b/c, drm: , memory: 1Gi}]")
    sizes = [each["vram_bytes"] for each in node.listing("--config", config).values()]
    assert sizes == [1 << 30] * 5  # An APU has far more than the VRAM that its driver reports.


def test_the_table(node):
    node.kubelet.stop()
    node.touch("/usr/share/hwdata/pci.ids").write_text(
        "1002  AMD\n\t56a0  Wrong\n8086  Intel\n#\n\t\t56a0 0001  Sub\n\t56a0  DG2 [Arc A770]\n"
    )
    node.give_vram(node.tree.plug(numa_node=0), 16 << 30)
    node.tree.plug(device=0xFFFE, vfs=7)
    assert run("list", *node.flags()).stdout.splitlines() == [
        "NAME   ADDRESS       MODEL           DRIVER  NODES             NUMA  VRAM     RESOURCE",
        f"card0  0000:03:00.0  DG2 [Arc A770]  i915    card0,renderD128  0     16Gi     {I915}",
        "card1  0000:04:00.0  0x8086:0xfffe   i915    card1,renderD129  -     unknown  "
        "skipped: PF with 7 VFs",
    ]
