"""IOMMU groups for virtual machines, on a fake tree. tests/e2e/kernel has the real kernel."""

import json
from pathlib import Path

import pytest

from fastdp import Node
from fastdp.testing.client import Client

from harness import I915, REPO, Queried, healthy, listed, refusal, run, until
from nvidia_node import injected

VM = "example.com/vm-gpu"
GPU, AUDIO = "0000:03:00.0", "0000:03:00.1"
HDMI = {"device": 0x22BA, "pci_class": 0x040300}


def config(node, selector="{}", more=""):
    return "--config", node.configure(f"resources: [{{name: {VM}, vfio: {selector}}}, {more}]")


def test_the_example_gives_what_kubevirt_expects(node):
    name = "nvidia.com/GH100_H100_SXM5_80GB"
    node.tree.bind_pci(GPU, group=14, numa_node=1)
    node.tree.bind_pci(AUDIO, group=14, **HDMI)
    node.tree.bind_pci("0000:04:00.0", group=7)
    node.tree.bind_pci("0000:05:00.0", group=8, device=0x20B0)
    node.start("--config", REPO / "examples/vfio.yaml", "--shared-dev-num=4")
    assert node.kubelet.wait_for(name, healthy("14", "7")).numa_nodes == {"14": 1}
    given = node.kubelet.allocate(name, ["14", "7"])
    paths = [node.tree.root / "dev/vfio" / each for each in ("vfio", "14", "7")]
    assert given.nodes == [Node(path, permissions="mrw") for path in paths]
    assert given.env == {"PCI_RESOURCE_NVIDIA_COM_GH100_H100_SXM5_80GB": f"{GPU},0000:04:00.0"}


@pytest.mark.parametrize(
    ("selector", "flags", "groups"),
    [
        ("{}", [], [1, 2]),
        ("{vendor: intel}", [], [2]),
        ("{device_ids: [0x1572]}", [], [3]),
        ("{addresses: ['05:00.0', '03:00.1']}", [], [1, 3]),
        ("{device_ids: []}", [], []),
        ("{exclude: ['03:00.1']}", [], [2]),
        ("{exclude: [0x1020]}", [], [1]),
        ("{}", ["--deny-ids=0x2330"], [2]),
        ("{}", ["--allow-ids=0x2330"], [1]),
    ],
)
def test_only_accelerators_are_taken_unless_others_are_named(node, selector, flags, groups):
    node.tree.bind_pci(GPU, group=1)
    node.tree.bind_pci(AUDIO, group=1, **HDMI)
    node.tree.bind_pci("0000:04:00.0", group=2, vendor=0x8086, device=0x1020, pci_class=0x120000)
    node.tree.bind_pci("0000:05:00.0", group=3, vendor=0x8086, device=0x1572, pci_class=0x020000)
    devices = node.listing(*config(node, selector), *flags)
    assert [n for n, each in devices.items() if each["resource"]] == [f"group{g}" for g in groups]


def test_each_unusable_device_says_why(node):
    bind = node.tree.bind_pci
    bind(GPU, group=1), bind(AUDIO, "snd_hda_intel", group=1, **HDMI)
    bind("0000:04:00.0", "nvidia", group=2)
    bind("0000:05:00.0", None)
    bind("0000:06:00.0", group=4), (node.tree.root / "dev/vfio/4").unlink()
    bind("0000:07:00.0", group=5, pci_class=0x020000)
    bind("0000:08:00.0", group=6), bind("0000:08:00.1", "pci-stub", group=6, **HDMI)
    bind("0000:09:00.0", "pcieport", group=6, pci_class=0x060400)
    assert {name: each["skipped"] for name, each in node.listing(*config(node)).items()} == {
        "group1": f"a host driver still holds {AUDIO} (snd_hda_intel), in the same IOMMU group",
        "group2": "0000:04:00.0 is bound to nvidia, not to vfio-pci",
        "0000:05:00.0": "it is in no IOMMU group: turn the IOMMU on",
        "group4": "/dev/vfio/4 is missing",
        "group5": "not a GPU or an accelerator, and no resource names it",
        "group6": None,
    }


def test_an_empty_resource_says_what_is_absent(node):
    node.tree.bind_pci("0000:05:00.0", "i40e", group=3, pci_class=0x020000)
    named = run("list", *node.flags(), *config(node, "{addresses: ['05:00.0', '06:00.0']}")).stdout
    assert "0000:05:00.0 is bound to i40e, not to vfio-pci" in named
    assert "there is no PCI device at 0000:06:00.0" in named
    assert "no GPU or accelerator matches" in run("list", *node.flags(), *config(node)).stdout


def test_under_dra_a_group_is_not_in_the_class_of_gpus(node, api):
    node.tree.bind_pci(GPU, group=1)
    node.start("--dra", *api.flags, *config(node))
    (device,) = until(api.slices)[0]["spec"]["devices"]
    assert device["name"] == "vfio-0000-03-00-0"
    assert device["attributes"]["type"] == {"string": "vfio"}


def test_a_uevent_tells_that_the_host_let_go_of_a_member(node, uevents):
    node.tree.bind_pci(GPU, group=1)
    node.tree.bind_pci(AUDIO, "snd_hda_intel", group=1, **HDMI)
    node.start(*config(node), under=uevents.inside).wait_for_log(f"still holds {AUDIO}")
    node.kubelet.wait_for(VM, listed({}))
    uevents.send("bind", node.tree.bind_pci(AUDIO), "pci")
    node.kubelet.wait_for(VM, healthy("1"))
    assert node.kubelet.allocate(VM, ["1"]).env == {"PCI_RESOURCE_EXAMPLE_COM_VM-GPU": GPU}


def test_a_card_moves_between_its_two_resources_and_takes_its_cordon_along(node):
    gpu = node.tree.plug(GPU)
    node.start("--resource", I915, "--enable-monitoring", *config(node))
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.unplug(gpu), node.tree.bind_pci(GPU, group=9)
    node.kubelet.wait_for(VM, healthy("9"))
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    node.kubelet.wait_for("gpu.intel.com/monitoring", listed({"all": False}))

    assert run("cordon", "group9", *node.flags()).returncode == 0
    node.kubelet.wait_for(VM, listed({"9": False}))
    assert run("uncordon", GPU, *node.flags()).returncode == 0
    node.kubelet.wait_for(VM, healthy("9"))

    node.tree.bind_pci(GPU, None), node.tree.plug(GPU)
    node.kubelet.wait_for(VM, listed({"9": False}))
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_a_vf_has_the_health_of_its_pf(node):
    pf = node.tree.plug(GPU, vfs=1)
    node.tree.unplug(node.tree.plug("0000:03:00.1", pf=pf))
    node.tree.bind_pci("0000:03:00.1", group=2)
    node.start(*config(node), "--health-period=10ms")
    node.kubelet.wait_for(VM, healthy("2"))
    (pf.sysfs / "config").write_bytes(b"\xff" * 64)
    node.kubelet.wait_for(VM, listed({"2": False}))


def test_no_path_resource_gets_a_group_too(node):
    node.tree.bind_pci(GPU, group=1)
    paths = "{name: a.io/path, groups: [{paths: [{path: /dev/vfio/1}]}]}"
    devices = node.listing(*config(node, more=paths))
    assert (devices["group1"]["resource"], devices["/dev/vfio/1"]["resource"]) == (VM, None)


@pytest.mark.parametrize(
    ("selector", "error"),
    [
        ("{vendor: }", "'vendor' has no value"),
        ("{driver: xe}", "driver"),
        ("{}, shares: 2", "'shares' does not go with 'vfio'"),
    ],
)
def test_bad_keys(node, selector, error):
    line = refusal(*node.flags(), *config(node, selector))
    assert "config.yaml:1" in line
    assert error in line


def test_a_cordon_on_a_groups_second_gpu_reaches_it_but_leaving_drm_does_not(node):
    second = node.tree.plug("0000:04:00.0")
    node.start("--resource", I915, *config(node))
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.unplug(second)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    # A fake tree sends no uevent, so the bind that makes the group's node comes last.
    node.tree.bind_pci(second.address, None, group=4), node.tree.bind_pci(GPU, group=4)
    node.kubelet.wait_for(VM, healthy("4"))
    assert run("cordon", second.address, *node.flags()).returncode == 0
    node.kubelet.wait_for(VM, listed({"4": False}))
    assert run("uncordon", second.address, *node.flags()).returncode == 0
    node.kubelet.wait_for(VM, healthy("4"))


def test_a_group_has_the_health_of_its_second_members_pf(node):
    pf = node.tree.plug("0000:04:00.0", vfs=1)
    node.tree.unplug(node.tree.plug("0000:04:00.1", pf=pf))
    node.tree.bind_pci(GPU, group=2), node.tree.bind_pci("0000:04:00.1", group=2)
    node.start(*config(node), "--health-period=10ms")
    node.kubelet.wait_for(VM, healthy("2"))
    (pf.sysfs / "config").write_bytes(b"\xff" * 64)
    node.kubelet.wait_for(VM, listed({"2": False}))


@pytest.mark.parametrize("order", [1, -1])
def test_a_card_and_its_audio_as_two_resources(node, order):
    for bus in 3, 4:
        node.tree.bind_pci(f"0000:0{bus}:00.0", group=bus)
        node.tree.bind_pci(f"0000:0{bus}:00.1", group=bus, **HDMI)
    resources = [{"name": VM, "vfio": {}}, {"name": "a.io/audio", "vfio": {"device_ids": "22ba"}}]
    node.start("--config", node.configure(json.dumps({"resources": resources[::order]})))
    node.kubelet.wait_for(VM, healthy("3", "4"))
    node.kubelet.wait_for("a.io/audio", healthy(AUDIO, "0000:04:00.1"))
    # The kubelet may give a VM the other card's audio ID, which must lead nowhere.
    card, audio = node.kubelet.allocate(VM, ["4"]), node.kubelet.allocate("a.io/audio", [AUDIO])
    assert (audio.nodes, audio.env) == ([], {})
    assert card.env == {
        "PCI_RESOURCE_EXAMPLE_COM_VM-GPU": "0000:04:00.0",
        "PCI_RESOURCE_A_IO_AUDIO": "0000:04:00.1",
    }
    assert node.kubelet.allocate(VM, ["3"]).nodes[-1].host_path.endswith("/dev/vfio/3")


def test_vgpus_on_vfs_that_stay_with_nvidias_driver(node):
    pf = node.tree.bind_pci(GPU, "nvidia", group=1)
    for group, vgpu_type in (4, 557), (5, 558), (6, 0):
        vf = node.tree.bind_pci(f"0000:03:00.{group}", "nvidia", group=group)
        (vf / "physfn").symlink_to(pf)
        (vf / "nvidia").mkdir(), (vf / "nvidia/current_vgpu_type").write_text(f"{vgpu_type}\n")
    node.touch("/dev/vfio/vfio", "/dev/vfio/4", "/dev/vfio/5")
    flags = config(node, "{vgpu_types: 558}", "{name: a.io/rest, vfio: {vendor: nvidia}}")
    node.start(*flags)
    node.kubelet.wait_for(VM, listed({"5": True}))
    node.kubelet.wait_for("a.io/rest", listed({"4": True}))
    assert node.kubelet.allocate(VM, ["5"]).env == {
        "PCI_RESOURCE_EXAMPLE_COM_VM-GPU": "0000:03:00.5"
    }
    assert node.listing(*flags)["group6"]["skipped"] == "0000:03:00.6 is a VF with no vGPU type"


@pytest.mark.parametrize(
    ("annotation", "folder"),
    [
        (None, "resourceclaims/vm"),
        ("own", "resourceclaimtemplates/own"),
        ("../x", "resourceclaims/vm"),
    ],
)
def test_under_dra_a_vm_finds_its_device(node, api, annotation, folder):
    node.tree.bind_pci(GPU, group=1)
    flags = "--dra", *api.flags, *config(node)
    daemon, claim = (
        Queried(node, *flags).daemon,
        api.allocate("vm", "vfio-0000-03-00-0", driver="example.com"),
    )
    if annotation:
        metadata = api.objects["namespaces/team/resourceclaims/vm"]["metadata"]
        metadata["annotations"] = {"resource.kubernetes.io/pod-claim-name": annotation}
    (device,) = node.driver_of(daemon, "example.com").prepare(claim)[claim.uid].devices
    daemon.stop()
    for each in node.tree.root.glob("cdi/*"):  # As a reboot does.
        each.unlink()
    driver = node.driver_of(Queried(node, *flags).daemon, "example.com")
    until(lambda: list(node.tree.root.glob("cdi/*.json")))

    inside = f"/var/run/kubernetes.io/dra-device-attributes/{folder}/gpu/example.com-metadata.json"
    found = json.loads(Path(injected(node, device["cdi_devices"]).mounts[inside]).read_text())
    assert (found["apiVersion"], found["kind"]) == (
        "metadata.resource.k8s.io/v1alpha1",
        "DeviceMetadata",
    )
    ((name, (listed,)),) = ((each["name"], each["devices"]) for each in found["requests"])
    assert (name, listed["attributes"]["resource.kubernetes.io/pciBusID"]) == (
        "gpu",
        {"string": GPU},
    )
    driver.unprepare(claim)
    assert not list(node.tree.root.glob("cdi/*"))


def test_a_vm_does_not_depend_on_the_card_whose_audio_id_it_got(node, pod_resources):
    for bus in 3, 4:
        node.tree.bind_pci(f"0000:0{bus}:00.0", group=bus)
        node.tree.bind_pci(f"0000:0{bus}:00.1", group=bus, **HDMI)
    pod_resources.hold("vm", "a.io/audio", AUDIO)
    daemon = node.start(*config(node, more="{name: a.io/audio, vfio: {device_ids: 22ba}}"))
    until(lambda: "team/vm" in run("status", *node.flags()).stdout)
    node.tree.bind_pci(GPU, "nvidia"), node.tree.bind_pci(AUDIO, "snd_hda_intel")
    daemon.wait_for_log(f"skipping {AUDIO}")
    node.kubelet.wait_for("a.io/audio", healthy(AUDIO, "0000:04:00.1"))
    Client(next(each for each in node.sockets() if "audio" in each.name)).pre_start([AUDIO])
