"""The files and variables that people have written for NVIDIA's plugin."""

import json
import os

import pytest

from fastdp import Mount, Node
from fastdp.config import load
from fastdp.config.commandline import to_config_anywhere
from fastdp.config.flags import Flags

from harness import I915, fetch, free_port, healthy, refusal, run, until
from nvidia_node import GPU, SERVE, only, serve

VISIBLE, LABEL = "NVIDIA_VISIBLE_DEVICES", "nvidia.com/device-plugin.config"


def shared(replicas, more=""):
    return f"sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {replicas}{more}}}]}}}}"


def wait_for_ids(node, count):
    node.kubelet.wait_for(GPU, lambda devices: len(devices.healthy) == count)


@pytest.fixture
def gpu(nvidia):
    return nvidia.plug()


def reply(node, gpu, *flags):
    serve(node, [gpu], *flags)
    return node.kubelet.allocate(GPU, [gpu.uuid])


def test_a_flag_outranks_its_variable_which_outranks_the_file(node, gpu, monkeypatch):
    plugin = {"deviceIDStrategy": "index", "passDeviceSpecs": True, "deviceListStrategy": "cdi-cri"}
    monkeypatch.setenv(
        "CONFIG_FILE", str(node.configure(json.dumps({"flags": {"plugin": plugin}})))
    )
    monkeypatch.setenv("DEVICE_LIST_STRATEGY", "envvar")
    monkeypatch.setenv("PASS_DEVICE_SPECS", "true")
    got = reply(node, gpu, "--pass-device-specs=false")
    assert (got.env, list(got.nodes), list(got.cdi_devices)) == ({VISIBLE: "0"}, [], [])


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "# Nothing yet.\n",
        "---\n",
        "version: v1\nflags: {nvidiaDevRoot: /, failOnInitError: T, gdsEnabled: f}",
        "{resources: {gpus: [{pattern: '*', name: gpu}]}, sharing: {mps: {}}, imex: {}}",
    ],
)
def test_files_that_mean_the_defaults(node, gpu, text):
    path = node.configure(text or "")
    if text is None:
        path.unlink(), path.symlink_to(os.devnull)
    assert reply(node, gpu, "--config-file", path).env == {VISIBLE: gpu.uuid}


def test_a_file_that_is_being_saved_does_not_mean_the_defaults(node, monkeypatch):
    path = node.configure("")
    monkeypatch.setattr("time.sleep", lambda _: path.write_text(shared(2)))  # The editor's turn.
    config = to_config_anywhere(Flags([*SERVE, f"--config-file={path}"]))
    assert load.read(config) == {str(path): shared(2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: v2", ":1: 'v2': expected one of v1"),
        ("flags:\n  gdsEnabled: maybe", ":2: gdsEnabled 'maybe': expected true or false"),
        ("imex: {channelIDs: [x]}", ":1: channelIDs 'x': expected a whole number"),
        ("flags: {migStrategy: both}", ":1: migStrategy 'both': expected one of none, single"),
        (
            "flags:\n  renameByDefault: true",
            ":2: 'renameByDefault' belongs under sharing.timeSlicing",
        ),
        ("flags: {passDeviceSpecs: true}", ":1: 'passDeviceSpecs' belongs under flags.plugin"),
        ("flags: {sharing: {}}", ":1: 'sharing' belongs at the top"),
        (shared(1), ":1: '1': expected a whole number"),
        (shared(50001), ":1: 50001: more than the limit of 50000 replicas"),
        (shared(2, ", devices: [x]"), ":1: 'x': expected a UUID"),
    ],
)
def test_a_bad_file_is_refused_by_line(node, text, message):
    assert message in refusal(*node.flags(), *SERVE, "--config-file", node.configure(text))


def test_bad_flags_and_variables_are_refused_by_name(node, gpu, monkeypatch):
    flags = node.flags()
    assert "--mig-strategy 'x': expected one of" in refusal(*flags, *SERVE, "--mig-strategy=x")
    assert "--mig-strategy needs --resource" in refusal(*flags, "--mig-strategy=mixed")
    assert "take at most 50000" in refusal(*flags, *SERVE, "--shared-dev-num=50001")
    monkeypatch.setenv("DRIVER_ROOT_CTR_PATH", "host")
    assert "DRIVER_ROOT_CTR_PATH 'host': expected an absolute path" in refusal(*flags, *SERVE)


def test_many_replicas(node, gpu):
    node.start(*SERVE, "--config-file", node.configure(shared(16384)))
    wait_for_ids(node, 16384)
    assert node.kubelet.allocate(GPU, [f"{gpu.uuid}::16383"]).env == {VISIBLE: gpu.uuid}


def test_gdrcopy_gds_mofed_and_imex(node, nvidia, gpu, monkeypatch):
    names = "gdrdrv", "nvidia-fs0", "infiniband/uverbs0", "infiniband/rdma_cm"
    names += ("nvidia-caps-imex-channels/channel0",)
    node.touch(*(f"/dev/{name}" for name in (*names, "infiniband/umad0")))
    node.touch("/dev/nvidia-caps-imex-channels/channel1")
    (nvidia.root / "run/udev").mkdir(parents=True)
    for variable in "GDRCOPY_ENABLED", "GDS_ENABLED", "MOFED_ENABLED":
        monkeypatch.setenv(variable, "T")
    monkeypatch.setenv("IMEX_CHANNEL_IDS", "0,7")
    got = reply(node, gpu, "--nvidia-driver-root", nvidia.root)
    assert set(got.nodes) == {Node(nvidia.dev / name) for name in names}
    assert got.mounts == [Mount(nvidia.root / "run/udev", "/run/udev")]
    enabled = dict.fromkeys(("NVIDIA_GDRCOPY", "NVIDIA_GDS", "NVIDIA_MOFED"), "enabled")
    assert got.env == {VISIBLE: gpu.uuid, "NVIDIA_IMEX_CHANNELS": "0", **enabled}


def test_a_required_imex_channel_holds_the_gpus_back_until_it_exists(node, gpu):
    config = node.configure("imex: {channelIDs: [0], required: true}")
    daemon = node.start(*SERVE, "--config-file", config, "--device-list-strategy=volume-mounts")
    daemon.wait_for_log("the IMEX channel 0 is required")
    node.touch("/dev/nvidia-caps-imex-channels/channel0")
    only(node, gpu)
    mounts = node.kubelet.allocate(GPU, [gpu.uuid]).mounts
    assert mounts[-1].container_path == "/var/run/nvidia-container-devices/imex/0"


def config_map(node, **configs):
    """Writes a folder as the kubelet does, and replaces its contents in one step."""
    folder = node.tree.root / "configs"
    version = folder / f"..{os.urandom(4).hex()}"
    version.mkdir(parents=True)
    for name, text in configs.items():
        (version / name).write_text(text)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").rename(folder / "..data")
    for name in (name for name in configs if not (folder / name).exists()):
        (folder / name).symlink_to(f"..data/{name}")
    return "--config-file", folder


def test_a_nodes_label_chooses_its_config(node, gpu, api):
    api.edit_node(labels={LABEL: "four"})
    flags = *SERVE, *api.flags, *config_map(node, default=shared(2), four=shared(4))
    daemon = node.start(*flags)
    wait_for_ids(node, 4)
    assert len(node.kubelet.lists(GPU)) == 1
    config_map(node, default=shared(2), four=shared(5))
    wait_for_ids(node, 5)

    api.edit_node(labels={LABEL: "typo"})
    daemon.wait_for_log(f"the node's label {LABEL} names none of the configs")
    until(lambda: list(node.tree.root.glob("state/refused-v1/*.json")))
    daemon.stop(), node.kubelet.restart(), node.start(*flags)
    wait_for_ids(node, 5)
    api.edit_node(labels={})
    wait_for_ids(node, 2)


@pytest.mark.parametrize(
    ("names", "variables", "ids"),
    [
        (["a"], {}, 2),
        (["a", "b"], {}, 1),
        (["a", "b"], {"DEFAULT_CONFIG": "b"}, 3),
        (["a", "default"], {"FALLBACK_STRATEGIES": "empty"}, 1),
    ],
)
def test_the_config_of_a_node_with_no_label(node, gpu, api, monkeypatch, names, variables, ids):
    configs = config_map(node, **{name: shared(n) for n, name in enumerate(names, 2)})
    node.start(*SERVE, *api.flags, *configs, env={**os.environ, **variables})
    wait_for_ids(node, ids)


def test_only_nvidias_gpus_wait_for_the_nodes_labels(node, gpu, api):
    node.tree.plug(), api.close()
    flags = "--resource", I915, "--probe-port", (port := free_port())
    node.start(*SERVE, *flags, *api.flags, *config_map(node, a=shared(2)))
    node.kubelet.wait_for(I915, healthy("card0-0"))
    until(lambda: "the config waits for the node's labels" in fetch(port, "/readyz")[1])
    assert not node.kubelet.lists(GPU)


def test_a_label_that_names_no_config_stops_only_nvidias_gpus(node, gpu, api):
    node.tree.plug(), api.edit_node(labels={LABEL: "typo"})
    flags = "--auto", *api.flags, *config_map(node, a=shared(2), b="")
    for _ in range(2):
        daemon = node.start(*flags)
        daemon.wait_for_log("names none of the configs"), daemon.wait_for_log("is listening")
        assert (node.kubelet.wait_for(I915).healthy, node.kubelet.lists(GPU)) == (["card0-0"], [])
        daemon.stop()
    daemon = node.start(*flags)
    api.edit_node(labels={LABEL: "a"})
    wait_for_ids(node, 2)
    daemon.wait_for_log("NVIDIA's config is a")


def test_check_reads_every_named_config(node):
    assert run("check", *SERVE, *config_map(node, a=shared(2), b="")).returncode == 0
    assert (
        "/b:1: '1': expected" in run("check", *SERVE, *config_map(node, a="", b=shared(1))).stderr
    )
