"""A lost GPU stays lost, until it returns or an operator clears it."""

import pytest

from harness import Queried, run, until
from nvidia_node import GPU


def condition(api):
    return next(iter(api.node.get("status", {}).get("conditions", ())), {})


def restart(node, *flags, meanwhile=lambda: None):
    until(lambda: list(node.tree.root.glob("state/roster-v1/*.json")))
    node.processes[-1].stop()
    meanwhile()
    return Queried(node, *flags)


@pytest.mark.parametrize("when", ["while it runs", "at a reboot"])
def test_it_is_missing_everywhere_until_it_returns(node, api, when):
    gpu, _ = node.tree.plug(), node.tree.plug()
    Queried(node, "--events", *api.flags)

    def lose():
        if gpu.nodes[0].exists():
            node.tree.unplug(gpu)
        node.touch("/proc/sys/kernel/random/boot_id").write_text(when)

    until(lambda: len(list(node.tree.root.glob("state/roster-v1/*.json"))) == 2)
    if when == "while it runs":
        lose()
    queried = restart(node, "--events", *api.flags, meanwhile=lose)
    assert queried.metric("device_missing", address=gpu.address) == [1]
    status = run("status", *node.flags()).stdout
    assert f"card0 ({gpu.address}) of gpu.intel.com/i915 is missing" in status
    until(lambda: f"card0 ({gpu.address}): missing" in condition(api).get("message", ""))
    assert condition(api)["status"] == "True"

    node.tree.plug(gpu.address, card=7)
    until(lambda: condition(api)["status"] == "False")
    assert queried.metric("device_missing") == []


@pytest.mark.parametrize("name", ["card0", "03:00.0", "0000-03-00-0-0x56a0"])
@pytest.mark.parametrize("restarts", [False, True])
def test_clear_forgets_it(node, api, name, restarts):
    gpu, _ = node.tree.plug(), node.tree.plug()
    queried = Queried(node, "--events", *api.flags)
    until((node.tree.root / f"state/roster-v1/{gpu.address}.json").exists)
    node.tree.unplug(gpu)
    if restarts:
        queried = restart(node, "--events", *api.flags)
    until(lambda: condition(api).get("status") == "True")
    assert run("clear", "card1", *node.flags()).returncode == 1
    assert "it was missing" in run("clear", name, *node.flags()).stdout
    until(lambda: condition(api)["status"] == "False")
    assert queried.metric("device_missing") == []
    assert restart(node).metric("device_missing") == []
    assert run("clear", name, *node.flags()).returncode == 1


def test_a_gpu_that_was_taken_out_of_the_config_first_is_not_missed(node):
    gpu, _ = node.tree.plug(device=0x56A1), node.tree.plug()
    Queried(node)
    until((record := node.tree.root / f"state/roster-v1/{gpu.address}.json").exists)
    queried = restart(node, "--deny-ids=0x56a1")
    until(lambda: not record.exists())
    node.tree.unplug(gpu)
    until(lambda: not queried.metric("gpu_unserved"))
    assert queried.metric("device_missing") == []


def test_a_new_mig_layout_misses_nothing_and_a_lost_gpu_takes_its_slices(node, nvidia):
    gpu, flags = nvidia.plug(), ("--resource", GPU, "--mig-strategy=mixed", "--health-period=50ms")
    nvidia.plug(), nvidia.divide(gpu, "1g.10gb", "1g.10gb")
    queried = Queried(node, *flags)
    (piece,) = nvidia.divide(gpu, "3g.40gb")
    until((node.tree.root / f"state/roster-v1/{piece}.json").exists)
    assert queried.metric("device_missing") == []
    queried = restart(node, *flags, meanwhile=lambda: nvidia.unbind(gpu))
    assert queried.metric("device_missing") == [1]
    assert run("clear", gpu.uuid, *node.flags()).returncode == 0
    assert queried.metric("device_missing") == []


def test_a_vfio_gpu_is_missed_although_another_takes_its_group_number(node):
    lost, kept = "0000:03:00.0", "0000:04:00.0"
    node.tree.bind_pci(lost, group=7), node.tree.bind_pci(kept, group=8)
    flags = "--config", node.configure("resources: [{name: a.io/a, vfio: }]")
    Queried(node, *flags)
    until(lambda: len(list(node.tree.root.glob("state/roster-v1/*.json"))) == 2)

    def reboot():
        devices = node.tree.root / "sys/bus/pci/devices"
        (devices / lost).unlink(), (devices / kept / "iommu_group").unlink()
        node.tree.bind_pci(kept, group=7)

    assert restart(node, *flags, meanwhile=reboot).metric("device_missing", address=lost) == [1]
