"""--auto: one command line for every node of a mixed fleet."""

import json
import re

from harness import I915, healthy, run, until
from nvidia_node import GPU

AMD = {"driver": "amdgpu", "vendor": 0x1002}
AUTO = ("--auto", "--health-period", "50ms")


def only_id(gpu):
    return f"{gpu.name}-0"


def test_each_vendor_has_its_usual_name(node, nvidia):
    devices = {
        "gpu.intel.com/i915": only_id(node.tree.plug("0000:01:00.0")),
        "gpu.intel.com/xe": only_id(node.tree.plug("0000:02:00.0", driver="xe")),
        "npu.intel.com/accel": only_id(
            node.tree.plug("0000:03:00.0", driver="intel_vpu", npu=True)
        ),
        "amd.com/gpu": only_id(node.tree.plug("0000:04:00.0", **AMD)),
        "amd.com/npu": only_id(node.tree.plug(driver="amdxdna", vendor=0x1022, npu=True)),
        GPU: nvidia.plug().uuid,
    }
    node.start(*AUTO)
    for resource, device in devices.items():
        node.kubelet.wait_for(resource, healthy(device))


def test_a_node_without_nvml_is_served_in_silence(node):
    gpu = node.tree.plug(**AMD)
    daemon = node.start(*AUTO)
    node.kubelet.wait_for("amd.com/gpu", healthy(only_id(gpu)))
    assert len(node.sockets()) == 1
    assert daemon.stop() == 0
    assert not re.search(r"^[WE]\d|NVML", daemon.log, re.MULTILINE)


def test_gpus_that_come_later_are_served(node, nvidia):
    first = node.tree.plug()
    node.start(*AUTO)
    node.kubelet.wait_for(I915, healthy(only_id(first)))
    node.kubelet.wait_for("amd.com/gpu", healthy(only_id(node.tree.plug(**AMD))))
    node.kubelet.wait_for(GPU, healthy(nvidia.plug().uuid))


def test_an_nvidia_gpu_without_its_library_is_named_and_stops_nothing(node, nvidia):
    nvidia.plug()
    (nvidia.folder / "libnvidia-ml.so.1").unlink()
    gpu = node.tree.plug()
    node.start(*AUTO).wait_for_log("cannot load libnvidia-ml.so.1")
    node.kubelet.wait_for(I915, healthy(only_id(gpu)))


def test_named_resources_choose_first(node):
    one, other = node.tree.plug("0000:01:00.0"), node.tree.plug("0000:02:00.0")
    config = node.configure("resources: {name: a.b/own, drm: {addresses: '0000:01:00.0'}}")
    node.start(*AUTO, "--config", config)
    node.kubelet.wait_for("a.b/own", healthy(only_id(one)))
    node.kubelet.wait_for(I915, healthy(only_id(other)))


def test_a_named_resource_replaces_the_usual_one(node):
    one, _ = node.tree.plug("0000:01:00.0"), node.tree.plug("0000:02:00.0")
    config = node.configure(f"resources: {{name: {I915}, drm: {{addresses: '0000:01:00.0'}}}}")
    node.start(*AUTO, "--config", config)
    node.kubelet.wait_for(I915, healthy(only_id(one)))


def test_nvidias_resource_says_why_it_is_empty_beside_other_gpus(node, nvidia):
    node.tree.plug()
    device = node.touch("/sys/bus/pci/devices/0000:05:00.0/class").parent
    (device / "class").write_text("0x030000\n"), (device / "vendor").write_text("0x10de\n")
    (device / "driver").symlink_to("../../drivers/nouveau")
    result = run("list", "--json", *node.flags(), "--auto", "--resource", GPU)
    assert json.loads(result.stdout)["shortfalls"] == [
        {"resource": GPU, "empty": True, "reasons": ["the GPU at 0000:05:00.0 is bound to nouveau"]}
    ]


def empty_resources(node, *flags):
    found = json.loads(run("list", "--json", *node.flags(), *flags).stdout)["shortfalls"]
    return {each["resource"]: each["reasons"] for each in found}


def test_unusable_gpus_are_named_and_absent_vendors_are_not(node):
    node.tree.plug()
    node.tree.bind_pci("0000:08:00.0", group=1)
    assert empty_resources(node, "--auto") == {}
    node.tree.bind_pci("0000:09:00.0", None, vendor=0x1002)
    node.tree.bind_pci("0000:0a:00.0", "nouveau")
    assert empty_resources(node, "--auto") == {
        "amd.com/gpu": ["the GPU at 0000:09:00.0 has no driver"],
        GPU: ["the GPU at 0000:0a:00.0 is bound to nouveau"],
    }
    node.start(*AUTO).wait_for_log("0000:0a:00.0 is bound to nouveau")


def test_an_intel_resource_does_not_stand_in_for_amds_under_mixed_naming(node):
    node.tree.plug()
    flags = "--resource=amd.com/gpu", f"--resource={I915}", "--resource-naming-strategy=mixed"
    assert list(empty_resources(node, *flags)) == ["amd.com/gpu"]
    node.tree.bind_pci("0000:09:00.0", None, vendor=0x1002)
    assert "the GPU at 0000:09:00.0 has no driver" in empty_resources(node, *flags)["amd.com/gpu"]
    node.tree.partition(node.tree.plug(**AMD), "DPX")
    assert empty_resources(node, *flags) == {}


def test_a_path_gets_a_gpu_only_if_the_usual_resource_excludes_it(node):
    gpu = node.tree.plug()
    flags = "--auto", "--device", "{name: x, groups: {paths: {path: /dev/dri/renderD128}}}"
    assert f"is {I915}, so not squat.ai/x" in empty_resources(node, *flags)["squat.ai/x"][0]
    drm = f"{{driver: i915, exclude: ['{gpu.address}']}}"
    node.start(*flags, "--config", node.configure(f"resources: {{name: {I915}, drm: {drm}}}"))
    node.kubelet.wait_for("squat.ai/x", lambda listing: listing.healthy)
    assert not node.kubelet.wait_for(I915).healthy


def test_under_dra_each_vendor_has_a_driver(node, nvidia, api):
    node.tree.plug("0000:01:00.0")
    node.tree.plug("0000:04:00.0", **AMD)
    nvidia.plug()
    node.start(*AUTO, *api.flags, "--dra")
    drivers = ["gpu.amd.com", "gpu.intel.com", "gpu.nvidia.com"]
    until(lambda: sorted(each["spec"]["driver"] for each in api.slices()) == drivers)
    for each in api.slices():
        driver, (device,) = each["spec"]["driver"], each["spec"]["devices"]
        claim = api.allocate(driver.replace(".", "-"), device["name"], driver=driver)
        assert node.kubelet.wait_for_driver(driver).prepare(claim)
