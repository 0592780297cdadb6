"""The state directory and the CDI specs, across an update and a rollback.

Release 0.1.0 wrote the files in stored/, in the scenes of the `test_writes_*` tests. The only edit
is that $ROOT stands for the fake tree. Never write them anew with a later release.
"""

import json
import os
import shutil
import subprocess
from datetime import datetime
from pathlib import Path

import pytest

from fastdp import Mount
from fastdp.testing import Claim

from harness import I915, Queried, healthy, run, until

STORED = Path(__file__).with_name("stored")
CORDON, WEDGE = "state/cordon-v1/0000:04:00.0", "state/wedged/0000:03:00.0.json"
LINKS = "state/by-path-v1/i915-bd618a55/2a794de76376f192"
CLAIM = "state/claims/gpu.intel.com/c-uid.json"
GPU_SPEC = "cdi/fastdp-gpu-i915-bd618a55.json"
CLAIM_SPEC = "cdi/fastdp-claim-gpuintel-743864b0_c-uid.json"
NAMES = "0000-03-00-0-0x56a0", "0000-04-00-0-0x56a0"
SHARED = {"requests": ["gpu"], "pool": "n1", "share_id": "s"}
PREPARED = [
    SHARED | {"device": name, "cdi_devices": [f"fastdp/claim-gpuintel-743864b0=c-uid-{index}"]}
    for index, name in enumerate(NAMES)
]


@pytest.fixture(autouse=True)
def gpus(node):
    node.touch("/proc/sys/kernel/random/boot_id").write_text("the-boot\n")
    return [node.tree.plug(), node.tree.plug()]


def load(root, name):
    """A JSON file. A spec's devices and variables become dicts, so that there may be more."""

    def keyed(pairs):
        if "env" in pairs:
            pairs["env"] = dict(each.split("=", 1) for each in pairs["env"])
        if "cdiVersion" in pairs:
            pairs["devices"] = {each["name"]: each for each in pairs["devices"]}
        return pairs

    return json.loads((root / name).read_text().replace(str(root), "$ROOT"), object_hook=keyed)


def links(root):
    return {link.name: os.readlink(link) for link in (root / LINKS / "links").iterdir()}


def restore(node, *names):
    for name in names:
        if (STORED / name).is_dir():
            shutil.copytree(STORED / name, node.tree.root / name, symlinks=True)
        else:
            text = (STORED / name).read_text()
            node.touch(name).write_text(text.replace("$ROOT", str(node.tree.root)))


def identity(gpu):
    """The inode and the birth in nanoseconds of its card node, which Python's stat lacks."""
    text = subprocess.check_output(["stat", "--format", "%i %.9W", gpu.nodes[0]], text=True)
    return [int("".join(filter(str.isdigit, word))) for word in text.split()]


def test_writes_a_cordon(node):
    assert run("cordon", "card1", "--reason", "fan swap", *node.flags()).returncode == 0
    assert (node.tree.root / CORDON).read_bytes() == (STORED / CORDON).read_bytes()


def test_writes_a_wedge(node, uevents, gpus, assert_has):
    node.start(under=uevents.inside)
    node.kubelet.wait_for(I915)
    uevents.about_card("change", gpus[0], "WEDGED=rebind")
    until((node.tree.root / WEDGE).exists)
    record, stored = load(node.tree.root, WEDGE), load(STORED, WEDGE)
    for key in ("reason", "since"):  # The wording and the time are free to differ.
        assert type(record["faults"][0][key]) is type(stored["faults"][0].pop(key))
    assert_has(record, stored | {"node": identity(gpus[0])})
    uevents.about_card("change", gpus[0], "RESET=1")
    uevents.send("change", gpus[0].sysfs, "pci", "ERROR_EVENT=BEGIN_RECOVERY")
    faults = until(lambda: len(found := load(node.tree.root, WEDGE)["faults"]) == 3 and found)
    kinds = {fault["check"]: type(fault["until"]) for fault in faults}
    assert kinds == {"wedge": type(None), "reset": float, "aer": float}


def test_opens_a_wedge_and_a_cordon(node, gpus, assert_has):
    restore(node, CORDON)
    record = load(STORED, WEDGE) | {"node": identity(gpus[0])}  # It counts for that node alone.
    node.touch(WEDGE).write_text(json.dumps(record))
    queried = Queried(node)
    assert node.kubelet.wait_for(I915).healthy == []
    (wedge,), (cordon,) = (device["faults"] for device in queried.json("devices"))
    assert_has(wedge, {"check": "wedge", "reason": record["faults"][0]["reason"]})
    assert datetime.fromisoformat(wedge["since"]).timestamp() == int(record["faults"][0]["since"])
    assert_has(cordon, {"check": "cordon", "reason": "cordoned: fan swap"})
    assert run("uncordon", NAMES[1], *node.flags()).returncode == 0
    node.kubelet.wait_for(I915, healthy("card1-0"))


def test_writes_links(node):
    root = node.tree.root
    node.start("--bypath", "links")
    node.kubelet.wait_for(I915)
    got = node.kubelet.allocate(I915, ["card1-0", "card0-0"])
    assert got.mounts == [Mount(root / LINKS / "links", root / "dev/dri/by-path")]
    assert (root / LINKS / "cards").read_bytes() == (STORED / LINKS / "cards").read_bytes()
    assert links(root) == links(STORED)


def test_writes_a_gpu_spec(node, assert_has):
    node.start("--cdi")
    node.kubelet.wait_for(I915)
    got = node.kubelet.allocate(I915, ["card0-0"])
    assert got.cdi_devices == [
        "fastdp/gpu-i915-bd618a55=card0",
        "fastdp/gpu-i915-bd618a55=card0.env",
    ]
    assert_has(load(node.tree.root, GPU_SPEC), load(STORED, GPU_SPEC))


def test_keeps_stored_links_and_a_gpu_spec_true(node, gpus):
    restore(node, LINKS, GPU_SPEC)
    node.tree.unplug(gpus[1])
    node.tree.plug(render=140)
    link = node.tree.root / LINKS / "links/pci-0000:04:00.0-render"
    Queried(node, "--cdi", "--bypath", "links")
    # Readiness does not wait for the links, since their disk may hang.
    until(lambda: link.resolve().name == "renderD140")
    assert links(node.tree.root) == links(STORED) | {link.name: "../renderD140"}
    edits = load(node.tree.root, GPU_SPEC)["devices"]["card1"]["containerEdits"]
    assert edits["deviceNodes"][1]["hostPath"] == "$ROOT/dev/dri/renderD140"


def test_writes_a_claim(node, api, assert_has):
    node.start("--dra", "--share-mode", *api.flags)
    consumed = {"millicores": "300", "memory": "3Gi"}
    claim = api.allocate("c", *NAMES, shareID="s", consumedCapacity=consumed)
    outcome = node.kubelet.wait_for_driver("gpu.intel.com").prepare(claim)["c-uid"]
    assert_has(outcome.devices, PREPARED)
    for name in (CLAIM, CLAIM_SPEC):
        assert_has(load(node.tree.root, name), load(STORED, name))


def test_opens_a_claim(node, api, assert_has):
    restore(node, CLAIM, CLAIM_SPEC)
    queried = Queried(node, "--dra", "--share-mode", *api.flags)
    assert_has(load(node.tree.root, CLAIM_SPEC), load(STORED, CLAIM_SPEC))
    share = {"namespace": "team", "claim": "c", "share": 0.3, "memory_bytes": 3 << 30}
    assert_has(queried.json("devices"), [{"claims": [share | {"device": n}]} for n in NAMES])
    # The API server has no such claim, so the answer can only come from the record.
    driver, claim = node.kubelet.wait_for_driver("gpu.intel.com"), Claim("team", "c", "c-uid")
    (node.tree.root / CLAIM_SPEC).unlink()
    assert_has(driver.prepare(claim)["c-uid"].devices, PREPARED)
    assert_has(load(node.tree.root, CLAIM_SPEC), load(STORED, CLAIM_SPEC))
    assert driver.prepare(api.allocate("rival", NAMES[0]))["rival-uid"].error
    assert not driver.unprepare(claim)["c-uid"].error
    assert not any((node.tree.root / name).exists() for name in (CLAIM, CLAIM_SPEC))
