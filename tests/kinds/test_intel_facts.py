"""The VRAM and models of Intel's cards, from only what i915 and xe really offer."""

import json
import os
import subprocess

import pytest

from harness import REPO, run, until


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_the_driver_is_asked_where_no_file_says(node, tmp_path, driver):
    shim = tmp_path / "ioctls.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", shim, REPO / "tests/intel_ioctls.c"], check=True
    )
    for regions in ("16384", "1024 2048", ""):  # The last is an integrated GPU.
        node.tree.plug(driver=driver).nodes[1].write_text(regions)
    result = run("list", "--json", *node.flags(), env={**os.environ, "LD_PRELOAD": str(shim)})
    assert [each["vram_bytes"] for each in json.loads(result.stdout)["devices"]] == [
        16 << 30,
        3 << 30,
        None,
    ]


def test_xe_is_shared_by_memory_and_an_unknown_size_gets_a_warning(node, api):
    """A pod's own /sys/fs/cgroup is not the root, which alone has dmem.capacity."""
    xe, _ = node.tree.plug(driver="xe"), node.tree.plug()
    capacity = node.touch("/host/cgroup/dmem.capacity")
    capacity.write_text(f"drm/{xe.address}/vram0 {12 << 30}\n")
    daemon = node.start("--dra", "--share-mode", "--cgroup-root", capacity.parent, *api.flags)
    daemon.wait_for_log("published 2 devices")
    sizes = [each["capacity"].get("memory", {}).get("value") for each in api.devices().values()]
    assert sizes == ["12Gi", "0"]
    assert "the VRAM of 0000-04-00-0-0x56a0 is unknown" in daemon.log
    assert daemon.log.count("set `memory:`") == 1
    assert "--set privileged=true" in daemon.log


def test_current_cards_have_their_model_and_intels_series(node, api):
    node.touch("/usr/share/misc/pci.ids").write_text(
        "8086  Intel\n\t56a0  DG2 [Arc A770]\n\t56b3  DG2 [Arc Pro A60]\n"
        "\t56c0  ATS-M [Data Center GPU Flex 170]\n"
    )
    for device in (0x56A0, 0x56B3, 0x56C0, 0xE20B, 0x1234):
        node.tree.plug(device=device)
    node.start("--dra", *api.flags)
    devices = until(api.slices)[0]["spec"]["devices"]
    assert [
        [each["attributes"].get(key, {}).get("string") for key in ("model", "family", "series")]
        for each in devices
    ] == [
        ["A770", "Arc", "Arc A-Series"],
        ["Pro A60", "Arc", "Arc Pro A-Series"],
        ["Flex 170", "Data Center Flex", "Data Center Flex"],
        ["B580", "Arc", "Arc B-Series"],
        ["8086-1234", "Unknown", "Unknown"],
    ]
