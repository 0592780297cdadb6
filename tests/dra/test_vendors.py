"""Each vendor's GPUs have a driver of their own, and every GPU has every key."""

import json
import re

import pytest

from fakes import FIRST, SECOND, opaque
from harness import REPO, Queried, released, until

CHART = "--dra", "--dra-driver=gpu.intel.com"  # As the chart passes them.
AMD = {"driver": "amdgpu", "vendor": 0x1002}


def by_driver(api):
    specs = [each["spec"] for each in api.slices() if each["spec"].get("devices")]
    return {spec["driver"]: [device["name"] for device in spec["devices"]] for spec in specs}


@pytest.mark.parametrize("selects", ["--auto", "one resource"])
def test_a_vendors_name_has_only_that_vendors_gpus(node, api, selects):
    node.tree.plug(), node.tree.plug(**AMD)
    config = node.configure("resources: {name: a.b/c, drm: }")
    flags = ["--auto"] if selects == "--auto" else ["--config", config]
    queried = Queried(node, *CHART, *flags, *api.flags)
    assert by_driver(api) == {"gpu.intel.com": [FIRST], "gpu.amd.com": [SECOND]}
    assert set(queried.metric("kubelet_listening")) == {1}

    claim = api.allocate("both", FIRST, SECOND)
    allocation = api.objects["namespaces/team/resourceclaims/both"]["status"]["allocation"]
    allocation["devices"]["results"][1]["driver"] = "gpu.amd.com"
    for driver in by_driver(api):
        assert len(node.kubelet.wait_for_driver(driver).prepare(claim)[claim.uid].devices) == 1
    specs = "".join(each.read_text() for each in node.tree.root.glob("cdi/*.json"))
    assert len(set(re.findall(r"FASTDP_SHARE_\w+", specs))) == 2
    assert [len(each["claims"]) for each in queried.json("devices")] == [1, 1]


def test_a_name_of_the_operators_own_has_every_gpu(node, api):
    node.tree.plug(), node.tree.plug(**AMD)
    Queried(node, "--dra", "--dra-driver=example.com", "--auto", *api.flags)
    assert by_driver(api) == {"example.com": [FIRST, SECOND]}


@pytest.mark.parametrize("has_intel", [True, False])
def test_a_claim_of_the_last_release_keeps_its_gpu_until_its_pod_ends(node, api, nvidia, has_intel):
    if has_intel:
        node.tree.plug()
    held, free = (nvidia.plug().uuid.lower() for _ in range(2))
    flags = *CHART, "--auto", "--pass-device-specs", *api.flags
    old = node.spawn([*released(), *node.flags(), *flags])
    claim = api.allocate("old", held)
    first = node.kubelet.wait_for_driver("gpu.intel.com").prepare(claim)[claim.uid]
    (spec,) = node.tree.root.glob("cdi/*.json")
    before = json.loads(spec.read_text())

    new = Queried(node, *flags)
    assert "gpu.nvidia.com" not in by_driver(api)
    old.stop()
    intel = {"gpu.intel.com": [FIRST]} if has_intel else {}
    until(lambda: by_driver(api) == {**intel, "gpu.nvidia.com": [free]})
    driver = node.driver_of(new.daemon)
    spec.unlink()
    assert driver.prepare(claim)[claim.uid] == first
    assert json.loads(spec.read_text()) == before
    assert not driver.unprepare(claim)[claim.uid].error
    until(lambda: by_driver(api) == {**intel, "gpu.nvidia.com": [held, free]})


def test_every_gpu_has_every_key_that_the_manual_lists(node, api, nvidia):
    node.tree.plug(), node.tree.plug(**AMD), node.tree.plug("soc.gpu", vendor=None, driver="v3d")
    node.tree.bind_pci("0000:20:00.0", group=1), nvidia.plug()
    kinds = ", ".join(f"{{name: a.b/{kind}, {kind}: }}" for kind in ("drm", "nvidia", "vfio"))
    Queried(node, "--dra", "--config", node.configure(f"resources: [{kinds}]"), *api.flags)
    table = (REPO / "docs/dra.md").read_text().partition("| Attribute |")[2].partition("\n\n")[0]
    rows = (row.split("|")[1] for row in table.splitlines()[2:])
    listed = {key for row in rows for key in re.findall(r"`(\w+)`", row)}
    devices = api.devices().values()
    assert len(devices) == 5
    for device in devices:
        assert {key for key in device["attributes"] if "/" not in key} == listed
        assert device["capacity"].keys() == {"memory", "millicores"}


def test_the_memory_that_the_operator_states_wins(node, api):
    apu = node.tree.plug(**AMD)
    (apu.sysfs / "mem_info_vram_total").write_text(f"{512 << 20}\n")
    config = node.configure("resources: {name: amd.com/gpu, drm: , memory: 96Gi}")
    Queried(node, "--dra", "--config", config, *api.flags)
    assert api.devices()[FIRST]["capacity"]["memory"] == {"value": "96Gi"}


def test_there_is_no_pcie_root_where_kubernetes_defines_none(node, api, nvidia):
    hyper_v = "LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/47505500-0001/pci0001:00"
    node.tree.plug("0001:00:00.0", parents=[hyper_v])
    node.tree.plug(), nvidia.plug(bridge=f"../{hyper_v}")
    Queried(node, "--dra", "--auto", *api.flags)
    key = "resource.kubernetes.io/pcieRoot"
    roots = {
        name: d["attributes"][key] for name, d in api.devices().items() if key in d["attributes"]
    }
    assert (len(api.devices()), roots) == (3, {FIRST: {"string": "pci0000:00"}})


def values(device):
    """Its attributes and capacities. A version is marked with a v."""
    typed = (pair for each in device["attributes"].values() for pair in each.items())
    plain = (f"v{value}" if kind == "version" else value for kind, value in typed)
    capacities = {key: each["value"] for key, each in device["capacity"].items()}
    return dict(zip(device["attributes"], plain, strict=True)) | capacities


def test_nvidias_name_has_the_keys_of_nvidias_driver(node, api, nvidia):
    whole, (piece,) = nvidia.plug(), nvidia.divide(nvidia.plug(), "3g.40gb")
    node.tree.bind_pci("0000:20:00.0", group=1)
    kinds = ", ".join(f"{{name: nvidia.com/{kind}, {kind}: }}" for kind in ("nvidia", "vfio"))
    Queried(node, "--dra", "--config", node.configure(f"resources: [{kinds}]"), *api.flags)
    found = {name: values(device) for name, device in api.devices().items()}
    common = {
        "productName": "NVIDIA H100 80GB HBM3",
        "brand": "Nvidia",
        "addressingMode": "HMM",
        "architecture": "Hopper",
        "cudaComputeCapability": "v9.0.0",
        "driverVersion": "v580.159.4",
        "cudaDriverVersion": "v13.2.0",
    }
    sliced = {"type": "mig", "profile": "3g.40gb", "multiprocessors": "48", "copyEngines": "3"}
    passed = {"type": "vfio", "deviceID": "0x2330", "vendorID": "0x10de", "iommuFDEnabled": False}
    assert found[whole.uuid.lower()].items() >= (common | {"type": "gpu"}).items()
    assert found[piece.lower()].items() >= (common | sliced).items()
    assert found["vfio-0000-20-00-0"].items() >= passed.items()
    assert max(map(len, found.values())) <= 32


@pytest.mark.parametrize("driver", ["gpu.amd.com", "amd.com"])
def test_only_amds_name_has_the_types_of_amds_driver(node, api, driver):
    whole, divided = node.tree.plug(**AMD), node.tree.plug(**AMD)
    node.tree.partition(whole, "SPX"), node.tree.partition(divided, "CPX", "NPS4")
    (whole.sysfs / "product_name").write_text("AMD Instinct MI300X (OAM)\n")
    Queried(node, "--dra", f"--dra-driver={driver}", "--resource=amd.com/gpu", *api.flags)
    first, second = (values(api.devices()[name]) for name in (FIRST, SECOND))
    if driver == "amd.com":
        assert (first["type"], second["type"], first["driverVersion"]) == ("gpu", "gpu", "")
        return
    keys = "type", "partitionProfile", "computeUnits", "simdUnits", "productName", "driverVersion"
    assert [[each[key] for key in keys] for each in (first, second)] == [
        ["amdgpu", "spx_nps1", "304", "1216", "AMD_Instinct_MI300X_OAM", "v0.0.0"],
        ["amdgpu-partition", "cpx_nps4", "38", "152", "", "v0.0.0"],
    ]


def test_mps_is_refused_for_another_vendors_gpu(node, api):
    node.tree.plug()
    driver, claim = node.driver_of(node.start("--dra", *api.flags)), api.allocate("c", FIRST)
    allocation = api.objects["namespaces/team/resourceclaims/c"]["status"]["allocation"]
    allocation["devices"]["config"] = [opaque(driver="gpu.intel.com", sharing={"strategy": "MPS"})]
    assert "MPS needs an NVIDIA GPU" in driver.prepare(claim)[claim.uid].error


def test_opaque_config_is_honoured_or_refused_by_name(node, api, nvidia):
    name, mps = nvidia.plug().uuid.lower(), {"mpsConfig": {"multiUser": True}, "strategy": "MPS"}
    daemon = Queried(node, "--dra", "--resource=nvidia.com/gpu", *api.flags).daemon
    driver = node.driver_of(daemon, "gpu.nvidia.com")

    def error(*configs):
        claim = api.allocate("c", name, driver="gpu.nvidia.com", request="gpu/first")
        allocation = api.objects["namespaces/team/resourceclaims/c"]["status"]["allocation"]
        allocation["devices"]["config"] = configs
        result = driver.prepare(claim)[claim.uid].error
        driver.unprepare(claim)
        return result

    def slicing(interval):
        return opaque(
            sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
        )

    assert not error(opaque())
    assert not error(opaque(sharing=mps), slicing("Default"))
    assert not error(opaque(sharing=mps, driver="a.io"), opaque(sharing=mps, requests=["other"]))
    assert "`fastdp mps` does not run" in error(opaque(sharing=mps, requests=["gpu"]))
    assert "MigDeviceConfig's sharing.strategy: MPS" in error(
        opaque("MigDeviceConfig", sharing=mps)
    )
    for key, value in (
        ("defaultActiveThreadPercentage", 101),
        ("defaultActiveThreadPercentage", "50\nquit"),
        ("defaultPinnedDeviceMemoryLimit", "10Ki"),
        ("defaultPinnedDeviceMemoryLimit", "1e30"),
        ("defaultPinnedDeviceMemoryLimit", "lots"),
        ("defaultPerDevicePinnedMemoryLimit", {"1": "1Gi"}),
        ("multiUser", "yes"),
        ("typo", 1),
    ):
        assert f"mpsConfig.{key}" in error(opaque(sharing=mps | {"mpsConfig": {key: value}}))
    assert "GpuConfig's sharing.timeSlicingConfig.interval: Long" in error(slicing("Long"))
    assert "does not know the opaque ComputeDomainChannelConfig" in error(
        opaque("ComputeDomainChannelConfig")
    )
