"""How a container gets a GPU with no help from NVIDIA's runtime."""

import os
import shutil

import pytest

from fastdp.testing import Refused

from harness import Queried, healthy, listed, released, run, until
from nvidia_node import GPU, SERVE, VERSION, Nvidia, injected, only, serve

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
DEBIANS = f"/usr/lib/{os.uname().machine}-linux-gnu"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The node's /, as a pod without NVIDIA's runtime has it mounted."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    (tmp_path / "host").mkdir()
    return tmp_path / "host"


@pytest.fixture
def driver(tree, host):
    return Nvidia(tree, host)


def put(root, path, text=""):
    (file := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def link(root, path, target):
    (file := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
    file.symlink_to(target)


def given(node, *ids, resource=GPU):
    return injected(node, node.kubelet.allocate(resource, list(ids)).cdi_devices)


@pytest.mark.parametrize("root", ["", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"])
def test_the_driver_is_found_in_its_usual_places(node, host, root):
    driver = Nvidia(node.tree, host / root[1:])
    if root == "/run/nvidia/driver":
        driver.dev = driver.root / "dev"
    gpus = [driver.plug(), driver.plug()]
    serve(node, gpus, "--host-root", host)
    reply = node.kubelet.allocate(GPU, [gpus[0].uuid])
    got, dev = injected(node, reply.cdi_devices), root + "/dev" if "run" in root else driver.dev
    assert got.nodes == {name: f"{dev}/{name}" for name in ("nvidia1", "nvidiactl", "nvidia-uvm")}
    for folder in DEBIANS, "/usr/lib64":
        for name in "libcuda", "libnvidia-ml":
            assert got.mounts[f"{folder}/{name}.so.1"] == f"{root}/usr/lib64/{name}.so.{VERSION}"
    # A runtime with no CDI leaves the reply's variable for NVIDIA's runtime.
    assert (reply.env[VISIBLE], got.env, got.hooks) == (gpus[0].uuid, {VISIBLE: "void"}, {})


def test_links_are_followed_within_the_drivers_root(node, host):
    driver = Nvidia(node.tree, host, folder=f"{DEBIANS[1:]}/nvidia/current")
    current, gpu = f"{DEBIANS}/nvidia/current", driver.plug()
    link(host, "/lib", "usr/lib"), link(host, "/var/run", "/run")
    link(host, f"{DEBIANS}/libnvidia-ml.so.1", "/etc/alternatives/ml")
    link(host, "/etc/alternatives/ml", f"{current}/libnvidia-ml.so.1")
    link(host, "/usr/bin/nvidia-smi", "/etc/alternatives/smi")
    (
        link(host, "/etc/alternatives/smi", "/opt/smi"),
        link(host, f"{DEBIANS}/libnvloop.so", "libnvloop.so"),
    )
    same = [
        f"{DEBIANS}/libnvidia-glcore.so.{VERSION}",
        f"{DEBIANS}/libnvidia-egl-gbm.so.1.1.2",
        "/usr/share/vulkan/icd.d/nvidia_icd.json",
        "/run/nvidia-persistenced/socket",
    ]
    others = f"{DEBIANS}/libnvidia-glcore.so.470.1", f"{DEBIANS}/libnvidia-container.so.1.18.0"
    firmware = f"/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin"
    for path in *same, *others, "/opt/smi", firmware:
        put(host, path)
    (gpu.sysfs / "drm/renderD129").mkdir(parents=True), node.touch("/dev/dri/renderD129")
    serve(node, [gpu], "--host-root", host)
    got = given(node, gpu.uuid)
    assert (
        got.mounts.items()
        >= {
            **{path: path for path in same},
            firmware: f"/usr{firmware}",
            "/usr/bin/nvidia-smi": "/opt/smi",
            "/usr/lib64/libcuda.so": f"{current}/libcuda.so.{VERSION}",
        }.items()
    )
    assert got.mounts.keys().isdisjoint(others)
    assert "dri/renderD129" in got.nodes


def test_the_operators_variables(node, tmp_path, host, monkeypatch):
    driver = Nvidia(node.tree, tmp_path / "driver-root")
    (driver.root / "dev").mkdir()
    variables = {
        "NVIDIA_DRIVER_ROOT": "/run/nvidia/driver",
        "NVIDIA_DEV_ROOT": "/",
        "DRIVER_ROOT_CTR_PATH": str(driver.root),
        "DEVICE_LIST_STRATEGY": "cdi-annotations,cdi-cri",
        "NVIDIA_CDI_HOOK_PATH": "/opt/toolkit/nvidia-cdi-hook",
        "PASS_DEVICE_SPECS": "true",
        "GDRCOPY_ENABLED": "true",
    }
    put(host, "/opt/toolkit/nvidia-cdi-hook", "#!/bin/sh")
    put(host, "/opt/toolkit/nvidia-cdi-hook.real", "update-ldcache")
    serve(node, [gpu := driver.plug()], "--host-root", host, env={**os.environ, **variables})
    got = given(node, gpu.uuid)
    assert got.nodes["nvidia1"] == str(gpu.node)
    assert got.mounts["/usr/lib64/libcuda.so.1"].startswith("/run/nvidia/driver/usr/lib64/")
    assert list(got.hooks.values()) == ["/opt/toolkit/nvidia-cdi-hook"]


def test_only_the_hooks_that_the_toolkit_has_are_named(node, host, driver):
    put(host, "/usr/bin/nvidia-ctk", "update-ldcache")
    serve(node, [gpu := driver.plug()], "--host-root", host)
    ldcache = f"update-ldcache --folder={DEBIANS} --folder=/usr/lib64"
    assert list(given(node, gpu.uuid).hooks) == [f"/usr/bin/nvidia-ctk hook {ldcache}"]
    put(host, hook := "/usr/bin/nvidia-cdi-hook", "update-ldcache enable-cuda-compat")
    wanted = [f"{hook} enable-cuda-compat --host-driver-version={VERSION}", f"{hook} {ldcache}"]
    until(lambda: list(given(node, gpu.uuid).hooks) == wanted)


def test_the_spec_follows_the_layout_and_is_there_for_each_start(node, host, driver):
    serve(node, [gpu := driver.plug()], "--host-root", host, "--mig-strategy=mixed")
    for profile in "1g.10gb", "3g.40gb":
        resource, (_, piece) = f"nvidia.com/mig-{profile}", driver.divide(gpu, profile, profile)
        node.kubelet.wait_for(resource, lambda devices, piece=piece: piece in devices.healthy)
        (node.tree.root / "cdi/fastdp-nvidia.json").unlink()
        nodes = given(node, piece, resource=resource).nodes.keys() - {"nvidiactl", "nvidia-uvm"}
        assert nodes == {"nvidia1", "nvidia-caps/nvidia-cap156", "nvidia-caps/nvidia-cap157"}


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [
        ("libcuda", f"libcuda.so.{VERSION} is missing from the driver at /"),
        ("uvm", "nvidia-uvm is missing: install nvidia-modprobe"),
        ("folder", "fastdp-nvidia.json: File exists"),
    ],
)
def test_a_gpu_that_would_not_work_is_held_back(node, host, driver, lacking, reason):
    gpu = driver.plug()
    path = {
        "libcuda": driver.folder / f"libcuda.so.{VERSION}",
        "uvm": driver.dev / "nvidia-uvm",
        "folder": node.tree.root / "cdi",
    }[lacking]

    def toggle():
        path.unlink() if path.exists() else path.touch()

    toggle()
    node.start(*SERVE, "--host-root", host).wait_for_log(reason)
    assert not node.kubelet.lists(GPU)
    toggle()
    only(node, gpu)
    assert "nvidia1" in given(node, gpu.uuid).nodes


def test_nvidia_modprobe_makes_the_nodes_that_nothing_has_used_yet(node, host, driver, tmp_path):
    gpu = driver.plug()
    gpu.node.unlink(), (driver.dev / "nvidia-uvm").unlink()
    put(host, "/usr/bin/nvidia-modprobe")
    # Only root may really change its root, so this stands in for chroot and the tool together.
    script = f"""#!/bin/sh
        case "$*" in
          "{host} /usr/bin/nvidia-modprobe -u -c 0") touch {driver.dev}/nvidia-uvm ;;
          "{host} /usr/bin/nvidia-modprobe -c 1") touch {gpu.node} ;;
        esac"""
    put(tmp_path, "bin/chroot", script).chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert run("list", *node.flags(), *SERVE, "--host-root", host, env=env).returncode == 0
    assert not gpu.node.exists()
    assert not (node.tree.root / "cdi").exists()
    daemon = serve(node, [gpu], "--host-root", host, env=env)
    assert run("pause", *node.flags()).returncode == 0
    daemon.wait_for_log("paused by `fastdp pause`\n", 2)
    only(node)
    (driver.dev / "nvidia-uvm").unlink()  # The module is being unloaded.
    assert run("status", *node.flags()).returncode == 0
    assert not (driver.dev / "nvidia-uvm").exists()
    assert run("resume", *node.flags()).returncode == 0
    only(node, gpu)


def test_an_edit_can_move_the_driver(node, host, driver):
    gpu = driver.plug()
    shutil.copytree(driver.folder, host / "opt/lib64", symlinks=True, ignore=lambda *_: ["events"])
    serve(node, [gpu], "--host-root", host, "--config-file", node.configure(""))
    node.configure("flags: {nvidiaDriverRoot: /opt}")
    until(lambda: given(node, gpu.uuid).mounts["/usr/lib64/libcuda.so.1"].startswith("/opt/"))


def test_without_the_drivers_files_only_a_defined_device_is_named(node, nvidia, host):
    gpus = [nvidia.plug(), nvidia.plug()]
    daemon = node.start(*SERVE, "--host-root", host, "--device-list-strategy=cdi-cri")
    daemon.wait_for_log(f"no CDI spec defines nvidia.com/gpu={gpus[0].uuid}")
    for kind, gpu in zip(("management.nvidia.com/gpu", "nvidia.com/gpu"), gpus, strict=True):
        put(host, f"/etc/cdi/{kind[:6]}.yaml", f"devices:\n- name: {gpu.uuid}\nkind: {kind}\n")
    node.kubelet.wait_for(GPU, listed({gpus[1].uuid: True}))
    assert node.kubelet.allocate(GPU, [gpus[1].uuid]).cdi_devices == [
        f"nvidia.com/gpu={gpus[1].uuid}"
    ]
    with pytest.raises(Refused):
        node.kubelet.allocate(GPU, [gpus[0].uuid])


def test_a_pod_that_has_not_mounted_the_folder_of_specs_writes_none(node, host, driver):
    env = {**os.environ, "KUBERNETES_SERVICE_HOST": "10.96.0.1"}
    daemon = serve(node, [gpu := driver.plug()], "--host-root", host, env=env)
    reply = node.kubelet.allocate(GPU, [gpu.uuid])
    assert (reply.env, reply.cdi_devices) == ({VISIBLE: gpu.uuid}, [])
    assert not (node.tree.root / "cdi").exists()
    daemon.wait_for_log("pods need NVIDIA's runtime")


def prepare(node, api, gpus, daemon):
    """A claim with a request for each GPU. Returns its CDI devices."""
    claim = api.allocate("c", *(gpu.uuid.lower() for gpu in gpus), driver="gpu.nvidia.com")
    allocation = api.objects["namespaces/team/resourceclaims/c"]["status"]["allocation"]
    for number, result in enumerate(allocation["devices"]["results"]):
        result["request"] = f"gpu{number}"
    devices = node.driver_of(daemon, "gpu.nvidia.com").prepare(claim)[claim.uid].devices
    return [name for device in devices for name in device["cdi_devices"]]


@pytest.mark.parametrize("sees_driver", [True, False])
def test_a_container_with_two_requests_has_both_gpus(node, nvidia, api, sees_driver):
    gpus = [nvidia.plug() for _ in range(3)]
    flags = ["--nvidia-driver-root", nvidia.root] * sees_driver
    daemon = Queried(node, *SERVE, "--dra", *api.flags, *flags).daemon
    got = injected(node, prepare(node, api, gpus[:2], daemon))
    assert got.nodes.keys() == {"nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"}


def test_a_claim_of_the_last_release_keeps_its_variable(node, nvidia, api):
    flags = *SERVE, "--dra", "--dra-driver=gpu.nvidia.com", *api.flags
    gpu, old = nvidia.plug(), node.spawn([*released(), *node.flags(), *flags])
    names = prepare(node, api, [gpu], old)
    old.stop(), shutil.rmtree(node.tree.root / "cdi")
    new = Queried(node, *flags, "--nvidia-driver-root", nvidia.root).daemon
    assert prepare(node, api, [gpu], new) == names
    assert injected(node, names).env[VISIBLE] == gpu.uuid


@pytest.mark.parametrize("flags", [SERVE, ["--auto"]], ids=["named", "auto"])
def test_wsl2(node, host, flags):
    store = "/usr/lib/wsl/drivers/nvmdi.inf_amd64_0123"
    for path in f"{store}/libcuda.so.1.1", "/usr/lib/wsl/drivers/iigd.inf/libze.so":
        put(host, path)
    for name in "libcuda.so.1", "libdxcore.so", "nvidia-smi":
        put(host, f"/usr/lib/wsl/lib/{name}")
    node.touch("/dev/dxg"), node.start(*flags, "--host-root", host, "--health-hold-down=0")
    node.kubelet.wait_for(GPU, healthy("all"))
    got = given(node, "all")
    assert (list(got.nodes), got.mounts[store]) == (["dxg"], store)
    assert got.mounts[f"{DEBIANS}/libdxcore.so"] == "/usr/lib/wsl/lib/libdxcore.so"
    assert not any("iigd" in path for path in got.mounts)
    for verb, left in ("pause", []), ("resume", ["all"]):
        assert run(verb, *node.flags()).returncode == 0
        node.kubelet.wait_for(GPU, healthy(*left))


def test_wsl2_with_another_vendors_gpu(node, host):
    node.touch("/dev/dxg"), put(host, "/usr/lib/wsl/drivers/iigd.inf/libze.so")
    assert node.listing("--auto", "--host-root", host) == {}


@pytest.mark.parametrize("model", ["Orin", "Thor"])
def test_a_jetson(node, host, api, model):
    library = "/usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1"
    if model == "Thor":
        Nvidia(node.tree, host).plug("NVIDIA Thor")
    else:
        node.touch("/sys/devices/soc0/family").write_text("Tegra\n")
    (
        put(host, f"{library}.1"),
        link(host, library, "libcuda.so.1.1"),
        node.touch("/dev/nvgpu/igpu0/ctrl"),
    )
    lines = ["dev, /dev/nvgpu/igpu0/*", "dev, /dev/absent", f"lib, {library}.1", f"sym, {library}"]
    put(
        host, "/etc/nvidia-container-runtime/host-files-for-container.d/l4t.csv", "\r\n".join(lines)
    )
    node.start("--auto", "--host-root", host, "--shared-dev-num=2", *api.flags, "--node-labels=")
    node.kubelet.wait_for(GPU, healthy("tegra::0", "tegra::1"))
    got = given(node, "tegra::1")
    assert "nvgpu/igpu0/ctrl" in got.nodes
    assert got.mounts == dict.fromkeys([library, f"{library}.1"], f"{library}.1")
    labels = until(lambda: api.objects["/api/v1/nodes/n1"]["metadata"].get("labels"))
    assert labels[f"{GPU}.count"] == "1"


def test_list_and_the_daemon_agree_on_a_jetson_that_only_the_config_names(node, host):
    config = "flags: {deviceDiscoveryStrategy: tegra}"
    flags = "--auto", "--host-root", host, "--config-file", node.configure(config)
    reason = node.listing(*flags)["tegra"]["skipped"]
    node.start(*flags).wait_for_log(f"skipping tegra: {reason}")


def test_a_slice_whose_nodes_are_unknown_is_held_back(node, host, driver):
    driver.divide(driver.plug(), "1g.10gb")
    (node.tree.root / "proc/driver/nvidia-caps/mig-minors").unlink()
    listing = node.listing(*SERVE, "--host-root", host, "--mig-strategy=mixed")
    assert "does not name its nodes" in listing["nvidia1-gi1-ci0"]["skipped"]


def test_nvidias_sample_config_gives_a_working_pod(node, host):
    driver = Nvidia(node.tree, host / "run/nvidia/driver")
    config = node.configure("flags: {nvidiaDriverRoot: /, plugin: {deviceListStrategy: envvar}}")
    serve(node, [gpu := driver.plug()], "--host-root", host, "--config-file", config)
    assert "nvidia1" in given(node, gpu.uuid).nodes


def test_the_variable_alone_needs_no_spec_but_a_runtime(node, host, driver):
    node.touch("/cdi")
    daemon = serve(
        node, [gpu := driver.plug()], "--host-root", host, "--device-list-strategy=envvar"
    )
    assert node.kubelet.allocate(GPU, [gpu.uuid]).env == {VISIBLE: gpu.uuid}
    daemon.wait_for_log("needs NVIDIA's runtime, which this node seems to lack")


def test_trouble_with_the_toolkit_hides_no_fault(node, host, driver):
    gpus = [driver.plug(), driver.plug()]
    hook = put(host, "/usr/bin/nvidia-cdi-hook")  # It is empty while it is being copied.
    daemon = serve(node, gpus, "--host-root", host)
    hook.unlink(), hook.mkdir()
    daemon.wait_for_log("cannot look at NVIDIA's driver")
    driver.change(gpus[0], state="lost")
    only(node, gpus[1])


@pytest.mark.parametrize("what", ["", "usr/lib64/libnvidia-ml.so.1"], ids=["folder", "library"])
def test_a_driver_that_goes_pauses_its_gpus_and_loses_no_work(node, host, what):
    driver = Nvidia(node.tree, host / "run/nvidia/driver")
    driver.dev = driver.root / "dev"
    gpu = driver.plug()
    daemon = Queried(node, *SERVE, "--host-root", host)
    (driver.root / what).rename(host / "aside")
    daemon.daemon.wait_for_log("libnvidia-ml.so.1 has gone")
    (faults,) = until(lambda: [each["faults"] for each in daemon.json("devices") if each["faults"]])
    assert [(each["check"], each["loses_work"]) for each in faults] == [("nvml", False)]
    only(node)
    (host / "aside").rename(driver.root / what)
    only(node, gpu)
    assert "nvidia1" in given(node, gpu.uuid).nodes
