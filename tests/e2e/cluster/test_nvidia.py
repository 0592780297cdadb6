"""The chart on an NVIDIA node that has runc alone.

The driver's files are Debian's real ones, apart from NVML, which needs a GPU.
"""

import ctypes
import inspect
import json
import os
import re
from pathlib import Path

import psutil
import pynvml
import pytest

from fastdp.nvml.client import Nvml
from fastdp.nvml.records import Failure

import claims
from harness import REPO
from nvidia_lab import CURRENT, PACKAGES, request, run_pod
from nvidia_node import GPU, SERVE, library
from rendering import render, render_all

ON = {"enabled": True}
FAST = ["--health-period=200ms", "--health-hold-down=1s"]
PROGRAM = """
import ctypes, errno, glob, json, os, subprocess
def opens(path):
    try:
        os.open(path, os.O_RDWR)
    except OSError as error:
        return error.errno == errno.ENXIO  # The node is allowed, and has no driver here.
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(json.dumps({
    "cuda": version.value // 1000,
    "nvml": hasattr(ctypes.CDLL("libnvidia-ml.so.1"), "nvmlShutdown"),
    "smi": b"System Management Interface" in subprocess.run(["nvidia-smi", "-h"], stdout=-1).stdout,
    "nodes": {path: opens(path) for path in glob.glob("/dev/nvidia*")},
    "visible": os.environ["NVIDIA_VISIBLE_DEVICES"],
}))
"""


@pytest.mark.parametrize("root", ["/", "/run/nvidia/driver"], ids=["host", "container"])
@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_a_pod_loads_the_driver_and_has_only_its_own_gpus(cluster, install_driver, api, root):
    driver = install_driver(root) if root == "/" else None
    if not driver:  # The operator's driver may come up long after the plugin.
        cluster.tree.plug()
        cluster.install(auto=True, dra={"enabled": api == "dra"}, args=FAST)
        driver = install_driver(root)
    gpus = [driver.plug(f"NVIDIA {name}") for name in ("A100", "L4", "A100")]
    if root == "/":
        cluster.install(nvidia=ON | {"driverRoot": "/"}, dra={"enabled": api == "dra"})
    if api == "dra":
        cluster.until(lambda: str(claims.slices(cluster)).count("NVIDIA A100") == 4)
        wanted = (
            "a.productName == 'NVIDIA A100' && a.driverVersion.isGreaterThan(semver('530.0.0'))"
        )
        run_pod(cluster, "pod", requests=[request("one", wanted), request("two", wanted)])
    else:
        cluster.wait_for(3, resource=GPU)
        cluster.in_plugin("fastdp", "cordon", gpus[1].uuid)
        cluster.wait_for(2, capacity=3, resource=GPU)
        run_pod(cluster, "pod", limits={GPU: 2})

    seen = json.loads(cluster.kubectl("exec", "pod", "--", "python3", "-c", PROGRAM))
    names = gpus[0].node.name, gpus[2].node.name, "nvidiactl", "nvidia-uvm"
    nodes = {f"/dev/{name}": True for name in names}
    assert seen == {"cuda": 12, "nvml": True, "smi": True, "nodes": nodes, "visible": "void"}


def test_named_configs_an_xid_and_the_reset(cluster, install_driver):
    driver = install_driver("/")
    gpu = driver.plug()
    (driver.dev / "nvidia-uvm").unlink()
    modprobe = Path("/usr/bin/nvidia-modprobe")  # The real one would load a kernel module.
    modprobe.write_text('#!/bin/sh\n[ "$*" = "-u -c 0" ] && mknod /dev/nvidia-uvm c 195 250\n')
    modprobe.chmod(0o755)
    slicing = "sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {}}}]}}}}"
    configs = {"two": slicing.format(2), "five": slicing.format(5)}
    cluster.install(config={"map": configs, "default": "two"}, args=FAST, preflight=ON)
    cluster.wait_for(2, capacity=2, resource=GPU)
    label = "label", "node", os.environ["NODE_NAME"]
    cluster.kubectl(*label, "nvidia.com/device-plugin.config=five")
    try:
        cluster.wait_for(5, capacity=5, resource=GPU)
    finally:
        cluster.kubectl(*label, "nvidia.com/device-plugin.config-")
    cluster.wait_for(2, capacity=2, resource=GPU)
    cluster.run_pod("pod", {GPU: 1})

    def health():
        (container,) = cluster.pod("pod")["containerStatuses"]
        statuses = container.get("allocatedResourcesStatus", [])
        return [each["health"] for status in statuses for each in status["resources"]]

    cluster.until(lambda: health() == ["Healthy"])
    driver.xid(gpu, 95)
    driver.change(gpu, recovery=1)
    cluster.until(lambda: health() == ["Unhealthy"])
    cluster.wait_for(0, capacity=2, resource=GPU)
    cluster.until(lambda: "could not be contained (the driver wanted" in cluster.plugin_log())

    cluster.in_plugin("fastdp", "pause")
    driver.change(gpu, recovery=0)
    cluster.in_plugin("fastdp", "resume")
    cluster.until(lambda: health() == ["Healthy"])
    cluster.wait_for(2, capacity=2, resource=GPU)
    assert cluster.undisturbed("pod")


def test_no_capability_takes_the_place_of_privileged(cluster, install_driver):
    install_driver(root := "/run/nvidia/driver").plug()
    nvidia = {"hostAccess": False, "driverRoot": root}
    cluster.tree.plug()
    everything = {"capabilities": {"add": ["ALL"]}, "allowPrivilegeEscalation": True}
    cluster.install(auto=True, nvidia=nvidia, securityContext=everything)
    cluster.until(lambda: "the pod must be privileged or have NVIDIA's" in cluster.plugin_log())


def test_a_pod_that_cannot_see_the_node_leaves_the_work_to_nvidias_runtime(cluster, install_driver):
    """The privilege stands in for that runtime, which would let fastdp open the GPUs."""
    gpu = install_driver(root := "/run/nvidia/driver").plug()
    cluster.install(nvidia=ON | {"hostAccess": False, "driverRoot": root}, privileged=True)
    cluster.wait_for(1, resource=GPU)
    cluster.run_pod("pod", {GPU: 1})
    assert cluster.sh("pod", "echo $NVIDIA_VISIBLE_DEVICES /dev/nv*") == f"{gpu.uuid} /dev/nv*"


def test_claims_for_the_vendors_drivers_select_slices_and_partitions(cluster, install_driver):
    driver = install_driver("/run/nvidia/driver")
    driver.divide(driver.plug(), "1g.10gb", "3g.40gb")
    cards = cluster.tree.partition(cluster.tree.plug(driver="amdgpu", vendor=0x1002), "DPX")
    cluster.install(auto=True, dra=ON | {"shareMode": True})
    large = "a.architecture == 'Hopper' && c.multiprocessors.isGreaterThan(quantity('16'))"
    half = "a.type == 'amdgpu-partition' && c.computeUnits.compareTo(quantity('152')) == 0"
    share = {"capacity": {"requests": {"millicores": "500"}}}
    requests = [request(name, large, "mig.nvidia.com", **share) for name in ("one", "two")]
    run_pod(cluster, "pod", requests=[*requests, request("amd", half, *["gpu.amd.com"] * 2)])
    assert cluster.sh("pod", "ls /dev/nvidia-caps").split() == ["nvidia-cap156", "nvidia-cap157"]
    assert len({card.name for card in cards} & set(cluster.sh("pod", "ls /dev/dri").split())) == 1
    # The server has stored the slices as they were sent, so none is written again and again.
    assert cluster.plugin_log().count("gpu.nvidia.com: published") == 1


@pytest.mark.parametrize(
    ("values", "privileged", "added"),
    [
        ({"migStrategy": "mixed"}, True, None),
        ({"runtimeClassName": "nvidia"}, None, None),
        ({"runtimeClassName": "nvidia", "migStrategy": "mixed"}, None, ["SYS_ADMIN"]),
        ({"hostAccess": False, "deviceListStrategy": "volume-mounts"}, None, ["SYS_ADMIN"]),
    ],
)
def test_the_rights_of_each_way_to_nvml(cluster, values, privileged, added):
    daemonset = render(nvidia=ON | values)["DaemonSet"]
    cluster.kubectl("apply", "--dry-run=server", "-f-", manifest=daemonset)
    pod = daemonset["spec"]["template"]["spec"]
    security = pod["containers"][0]["securityContext"]
    assert (security.get("privileged"), security["capabilities"].get("add")) == (privileged, added)
    assert any(each["hostPath"]["path"] == "/" for each in pod["volumes"]) == bool(privileged)


def test_the_values_of_nvidias_chart_become_its_variables():
    values = {"deviceListStrategy": ["envvar", "cdi-cri"], "compatWithCPUManager": True}
    values |= {"failOnInitError": False, "gdsEnabled": None, "nvidiaDriverRoot": "/opt"}
    (container,) = render(nvidia=ON | values)["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert "--nvidia-driver-root=/opt" in container["args"]
    assert {each["name"]: each["value"] for each in container["env"] if "value" in each} == {
        "DEVICE_LIST_STRATEGY": "envvar,cdi-cri",
        "PASS_DEVICE_SPECS": "true",
        "FAIL_ON_INIT_ERROR": "false",
    }


def test_named_configs_go_with_a_config_of_fastdps_own():
    own = {"resources": [{"name": GPU, "nvidia": {"exclude": ["0"]}}]}
    objects = render_all(config=own | {"map": {"default": "version: v1"}})
    files = [list(each["data"]) for each in objects if each["kind"] == "ConfigMap"]
    assert sorted(files) == [["config.yaml"], ["default"]]
    with pytest.raises(AssertionError, match="NVML needs a privileged pod"):
        render(nvidia=ON, securityContext={"allowPrivilegeEscalation": False})


def symbols(name):
    """The C functions behind one of pynvml's."""
    source = inspect.getsource(getattr(pynvml, name)).partition("\n")[2]
    inner = set(re.findall(r"\b(nvml[A-Z]\w+)\(", source)) - {name}
    own = re.findall(r'_nvmlGetFunctionPointer\("(\w+)"\)', source)
    return set(own).union(
        *(symbols(each) for each in inner if inspect.isfunction(getattr(pynvml, each)))
    )


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_what_a_real_library_lacks_is_optional(suite, tmp_path):
    """The other tests pass on a stand-in for an old driver, so what that lacks is optional."""
    source = "".join(path.read_text() for path in (REPO / "src/fastdp/nvml").glob("*.py"))
    names = set(re.findall(r"\bnvml\.(nvml[A-Z]\w+)", source))
    called = set().union(*(symbols(n) for n in names if inspect.isfunction(getattr(pynvml, n))))
    (tmp_path / "old").write_bytes(library("-DOLD_DRIVER"))
    real, old = map(
        ctypes.CDLL, (PACKAGES / suite / CURRENT / "libnvidia-ml.so.1", tmp_path / "old")
    )
    assert {"nvmlInitWithFlags", "nvmlDeviceGetAttributes_v2"} < called
    assert not {name for name in called if hasattr(old, name) and not hasattr(real, name)}


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_the_charts_request_covers_the_real_library(cluster, install_driver, suite):
    driver = install_driver(root := "/run/nvidia/driver")
    for _ in range(8):
        driver.plug()
    daemon = cluster.start(*SERVE, "--nvidia-driver-root", root)
    # Even with no driver to talk to, the real library sets up its tables and /dev/nvidiactl.
    before = set(psutil.Process().children())
    nvml = Nvml(str(PACKAGES / suite / CURRENT / "libnvidia-ml.so.1"), print, print)
    with pytest.raises(Failure, match="Driver Not Loaded"):
        nvml.started.answer(60)
    (child,) = set(psutil.Process().children()) - before
    sizes = [each.memory_info().rss >> 20 for each in (psutil.Process(daemon.pid), child)]
    nvml.close()
    (container,) = render(nvidia=ON)["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    print("MiB of the daemon and of NVML's process:", sizes)
    assert sum(sizes) <= int(container["resources"]["requests"]["memory"].removesuffix("Mi"))
