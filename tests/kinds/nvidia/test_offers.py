"""NVIDIA GPUs on the stand-in library: what is offered, and what containers get."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import psutil
import pytest

from fastdp import Mount, Node
from fastdp.testing import Refused

from fakes import Proc
from harness import Queried, fetch, free_port, healthy, listed, run, until
from nvidia_node import GPU, SERVE, VERSION, injected

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
SLICING = """\
version: v1
sharing:
  timeSlicing:
    {option}
    resources:
    - {{name: nvidia.com/gpu, replicas: {replicas}, devices: {devices}}}
"""


def slicing(node, replicas=2, devices="all", option=""):
    return node.configure(SLICING.format(replicas=replicas, devices=devices, option=option))


def replicas(gpu, count=2):
    return [f"{gpu.uuid}::{n}" for n in range(count)]


@pytest.fixture
def gpus(nvidia):
    return [nvidia.plug(), nvidia.plug("NVIDIA A100-SXM4-40GB", numa_node=-1)]


def allocate_both(node, gpus, *flags):
    node.start(*SERVE, *flags)
    ids = [gpu.uuid for gpu in gpus]
    node.kubelet.wait_for(GPU, healthy(*ids))
    return node.kubelet.allocate(GPU, ids)


def test_without_the_drivers_files_the_defaults_are_those_of_nvidias_plugin(node, gpus):
    got = allocate_both(node, gpus)
    assert got.env == {VISIBLE: f"{gpus[0].uuid},{gpus[1].uuid}"}
    assert got.nodes == got.mounts == got.cdi_devices == []
    numa_nodes = node.kubelet.wait_for(GPU).numa_nodes
    assert [numa_nodes.get(gpu.uuid) for gpu in gpus] == [0, None]


def test_nodes_go_by_minor_and_indexes_do_not(node, gpus):
    node.start(*SERVE, "--pass-device-specs", "--device-id-strategy=index")
    node.kubelet.wait_for(GPU)
    got = node.kubelet.allocate(GPU, [gpus[0].uuid])
    assert got.env == {VISIBLE: "0"}
    names = "nvidia1", "nvidiactl", "nvidia-uvm"
    assert list(got.nodes) == [Node(node.tree.root / "dev" / name) for name in names]


def test_strategies_combine(node, nvidia, gpus, monkeypatch):
    monkeypatch.setenv("NVIDIA_DRIVER_ROOT", str(nvidia.root))
    monkeypatch.setenv("DEVICE_LIST_STRATEGY", "volume-mounts,cdi-cri")
    got, folder = allocate_both(node, gpus), "/var/run/nvidia-container-devices"
    assert got.env == {VISIBLE: folder}
    assert list(got.mounts) == [
        Mount("/dev/null", f"{folder}/{gpu.uuid}", read_only=False) for gpu in gpus
    ]
    assert list(got.cdi_devices) == [f"fastdp/nvidia={gpu.uuid}" for gpu in gpus]


def test_cdi_annotations(node, nvidia, gpus, monkeypatch):
    monkeypatch.setenv("NVIDIA_DRIVER_ROOT", str(nvidia.root))
    monkeypatch.setenv("CDI_ANNOTATION_PREFIX", "nvidia.cdi.k8s.io/")
    got = allocate_both(node, gpus, "--device-list-strategy=cdi-annotations", "--pass-device-specs")
    ((key, value),) = got.annotations.items()
    assert key.startswith("nvidia.cdi.k8s.io/nvidia-device-plugin_")
    assert value == ",".join(f"fastdp/nvidia={gpu.uuid}" for gpu in gpus)
    assert (got.env, got.nodes, got.cdi_devices) == ({}, [], [])


def test_fastdps_own_cdi_spec_has_the_nodes(node, gpus):
    got = allocate_both(node, gpus, "--cdi")
    (spec,) = (node.tree.root / "cdi").iterdir()
    assert len(got.cdi_devices) == 2
    assert all(each["containerEdits"] for each in json.loads(spec.read_text())["devices"])


def test_selectors(node, nvidia):
    gpus = [nvidia.plug(f"NVIDIA {name}") for name in ("A100-SXM4-40GB", "A10", "L4", "L4", "L40")]
    config = node.configure(f"""
        resources:
          - {{name: a.io/none, nvidia: {{uuids: []}}}}
          - {{name: a.io/product, nvidia: {{products: a10}}}}
          - {{name: a.io/uuid, nvidia: {{uuids: {gpus[0].uuid.upper()}}}}}
          - {{name: a.io/index, nvidia: {{indexes: [2, 4, 7], products: [NVIDIA-L4]}}}}
          - {{name: a.io/address, nvidia: {{addresses: ["00000000:3E:00.0"]}}}}
    """)
    listing = node.listing("--config", config)
    shown = run("list", *node.flags(), "--config", config)
    assert (
        "a.io/index lacks some devices: no GPU matches '7' in indexes"
        in shown.stdout + shown.stderr
    )
    chosen = [listing[gpu.node.name]["resource"] for gpu in gpus]
    assert chosen == ["a.io/uuid", "a.io/product", "a.io/index", "a.io/address", None]
    assert listing["nvidia1"] | {"nodes": None} == {
        "name": "nvidia1",
        "address": "0000:3b:00.0",
        "vendor": "0x10de",
        "device_id": "0x2330",
        "model": "NVIDIA A100-SXM4-40GB",
        "driver": "nvidia",
        "vram_bytes": 81559 << 20,
        "nodes": None,
        "numa_node": 0,
        "resource": "a.io/uuid",
        "skipped": None,
        "cordon": None,
        "faults": None,
    }


def test_shared_dev_num_spreads_pods_over_the_gpus(node, gpus):
    node.start(*SERVE, "--shared-dev-num", 2)
    ids = replicas(gpus[0]) + replicas(gpus[1])
    node.kubelet.wait_for(GPU, healthy(*ids))
    assert node.kubelet.prefer(GPU, 1, available=ids[1:]) == [ids[2]]
    assert node.kubelet.allocate(GPU, ids[:2]).env == {VISIBLE: gpus[0].uuid}


@pytest.mark.parametrize(("devices", "shared"), [("[1]", 1), ("1", 0), ("[{uuid}]", 1)])
def test_a_devices_list_selects_what_is_shared(node, gpus, devices, shared):
    config = slicing(node, 2, devices.format(uuid=gpus[1].uuid), "renameByDefault: true")
    node.start(*SERVE, "--config-file", config)
    node.kubelet.wait_for(f"{GPU}.shared", healthy(*replicas(gpus[shared])))
    node.kubelet.wait_for(GPU, healthy(gpus[1 - shared].uuid))


def test_edits_apply_live(node, gpus):
    daemon = node.start(*SERVE, "--config-file", node.configure("version: v1"))
    node.kubelet.wait_for(GPU, healthy(*(gpu.uuid for gpu in gpus)))
    slicing(node, 3, "[0]", "failRequestsGreaterThanOne: true")
    ids = [*replicas(gpus[0], 3), gpus[1].uuid]
    node.kubelet.wait_for(GPU, healthy(*ids))
    with pytest.raises(Refused, match="failRequestsGreaterThanOne"):
        node.kubelet.allocate(GPU, ids[:2])
    slicing(node, 2, "[0]")
    node.kubelet.wait_for(GPU, healthy(*replicas(gpus[0], 2), gpus[1].uuid))
    node.configure("sharing: {mps: {resources: [{name: gpu, replicas: 49}]}}")
    daemon.wait_for_log("49: more than the limit of 48 replicas; keeping the last")
    assert node.kubelet.allocate(GPU, ids[1:2]).env == {VISIBLE: gpus[0].uuid}


@pytest.mark.parametrize("first", ["nvidia", "drm"])
def test_one_gpu_is_offered_through_only_one_kind(node, nvidia, first):
    gpu = nvidia.plug()
    node.tree.plug(gpu.address, driver="nvidia", parents=["pci0000:00", "0000:00:01.0"])
    kinds = sorted(["nvidia", "drm"], key=lambda kind: kind != first)
    path = {"name": "a.io/path", "groups": [{"paths": [{"path": "/dev/nvidia[0-9]*"}]}]}
    resources = [path, *({"name": f"a.io/{kind}", kind: {}} for kind in kinds)]
    config = node.configure(json.dumps({"resources": resources}))
    nvidia.load(f"{VERSION} hung")  # Only NVML can say that the three are one GPU.
    daemon = node.start("--config", config, "--probe-port", port := free_port())
    until(lambda: "nvidia: starting" in fetch(port, "/readyz")[1])
    nvidia.load(VERSION)
    node.kubelet.wait_for(f"a.io/{first}", lambda devices: devices.healthy)
    for name in (f"a.io/{kinds[1]}", "a.io/path"):
        node.kubelet.wait_for(name)
        assert not any(each.health for each in node.kubelet.lists(name))
    assert [e["resource"] for e in node.listing("--config", config).values() if e["resource"]] == [
        f"a.io/{first}"
    ]
    daemon.wait_for_log("so not a.io/path")
    warnings = [line for line in daemon.log.splitlines() if line.startswith("W")]
    assert any(f"is a.io/{first}, so not a.io/{kinds[1]}" in line for line in warnings)


def test_nvlinks_outweigh_the_pci_tree(node, nvidia):
    gpus = [nvidia.plug(bridge=f"0000:00:0{index // 2}.0") for index in range(4)]
    for one, other, links in (0, 2, 2), (1, 3, 4), (0, 3, 1):
        nvidia.connect(gpus[one], gpus[other], links)
    node.start(*SERVE)
    ids = [gpu.uuid for gpu in gpus]
    node.kubelet.wait_for(GPU, healthy(*ids))

    def prefer(size, **options):
        return sorted(map(ids.index, node.kubelet.prefer(GPU, size, **options)))

    assert prefer(2) == [1, 3]
    assert prefer(3) == [0, 1, 3]
    assert prefer(2, must_include=ids[:1]) == [0, 2]
    assert prefer(2, available=ids[1:3] + ids[:1]) == [0, 2]


def test_nvlinks_when_there_are_too_many_sets_to_compare(node, nvidia):
    gpus = [nvidia.plug() for _ in range(16)]
    for one, other in itertools.combinations(gpus[1::2], 2):
        nvidia.connect(one, other, 1)
    node.start(*SERVE)
    node.kubelet.wait_for(GPU, healthy(*(gpu.uuid for gpu in gpus)))
    assert sorted(node.kubelet.prefer(GPU, 8)) == [gpu.uuid for gpu in gpus[1::2]]


@pytest.mark.parametrize("defines", [(), ("-DOLD_DRIVER",)], ids=["new", "old"])
def test_usage_and_status(node, nvidia, gpus, defines):
    nvidia.install(*defines)
    nvidia.divide(gpus[1], "1g.10gb", "1g.10gb")
    for pid, pod in (10, "train"), (11, "train"), (12, "serve"):
        Proc(node).spawn(pid, pod)
    for pid in 10, 11, 99:
        nvidia.run(gpus[0], pid, mebibytes=100, percent=30)
    nvidia.run(gpus[1], 12, mebibytes=5, percent=0, gi=2)
    daemon = Queried(node, *SERVE, "--mig-strategy=mixed", "--usage", "--sample-period=50ms")
    uses = until(lambda: daemon.json("usage"))
    assert [(u["pod"], u["device"], u["engines"], u["memory_bytes"]) for u in uses] == [
        ("train", "nvidia1", {"sm": 0.6, "encoder": 0, "decoder": 0}, {"vram": 200 << 20}),
        ("serve", "nvidia0-gi2-ci0", {}, {"vram": 5 << 20}),
    ]
    status = run("status", "--query-port", daemon.port).stdout
    assert all(word in status for word in ("nvidia1", "nvidia0-gi2-ci0", "train", "serve"))


def test_dra_with_shares(node, nvidia, gpus, api):
    (piece,) = nvidia.divide(gpus[1], "3g.40gb")
    flags = "--dra", "--share-mode", "--nvidia-driver-root", nvidia.root
    daemon = node.start(*SERVE, *api.flags, *flags)
    driver = node.kubelet.wait_for_driver("gpu.nvidia.com")
    daemon.wait_for_log("published 2 devices")
    devices = api.devices()
    whole, part = devices[gpus[0].uuid.lower()], devices[piece.lower()]
    assert (len(devices), whole["allowMultipleAllocations"]) == (2, True)
    assert [each["capacity"]["memory"]["value"] for each in (whole, part)] == ["81559Mi", "40192Mi"]
    assert whole["attributes"]["computeMajor"] == {"int": 9}
    assert [part["attributes"][key]["string"] for key in ("type", "profile", "parentUUID")] == [
        *("mig", "3g.40gb", gpus[1].uuid)
    ]
    share = {"shareID": "s", "consumedCapacity": {"millicores": "300", "memory": "3Gi"}}
    claim = api.allocate("c", whole["name"], driver="gpu.nvidia.com", **share)
    (prepared,) = driver.prepare(claim)[claim.uid].devices
    got = injected(node, prepared["cdi_devices"])
    assert (got.env["FASTDP_MILLICORES"], got.env[VISIBLE]) == ("300", "void")


def test_nothing_of_nvidias_is_loaded_unless_a_resource_uses_it(node, gpus):
    config = node.configure("resources: [{name: a.io/gpu, drm: {}}]")
    daemon = node.start("--config", config, env={**os.environ, "PYTHONVERBOSE": "1"})
    daemon.wait_for_log("the kubelet is listening")
    assert "import 'fastdp.kinds.drm.kind'" in daemon.log
    assert "import 'pynvml'" not in daemon.log
    assert "import 'fastdp.kinds.nvidia" not in daemon.log
    node.configure("resources: [{name: a.io/gpu, drm: {}}, {name: a.io/nv, nvidia: {}}]")
    node.kubelet.wait_for("a.io/nv", healthy(*(gpu.uuid for gpu in gpus)))
    assert "libnvidia-ml" not in Path(f"/proc/{daemon.pid}/maps").read_text()


def test_auto_loads_no_more_than_it_needs_to_notice_a_gpu(node, nvidia):
    node.tree.plug()
    daemon = node.start("--auto", "--health-period=50ms", env={**os.environ, "PYTHONVERBOSE": "1"})
    daemon.wait_for_log("the kubelet is listening")
    assert "import 'fastdp.kinds.nvidia.kind'" in daemon.log
    assert "import 'fastdp.nvml.client'" not in daemon.log
    assert not psutil.Process(daemon.pid).children()
    node.kubelet.wait_for(GPU, healthy(nvidia.plug().uuid))


@pytest.mark.parametrize("name", ["{uuid}", "1", "0000:3c:00.0"])
def test_exclude(node, gpus, name):
    name = name.format(uuid=gpus[1].uuid)
    config = node.configure(
        f"resources: [{{name: {GPU}, nvidia: {{exclude: ['{name}', 0x20b0]}}}}]"
    )
    listing = node.listing("--config", config)
    assert [listing[gpu.node.name]["skipped"] for gpu in gpus] == [None, f"excluded from {GPU}"]
    warned = run("list", *node.flags(), "--config", config).stderr
    assert (
        warned
        == f"fastdp: warning: 0x20b0 in the `exclude` of {GPU} matches no device on this node\n"
    )


def test_a_dgxs_display_gpu_is_served_only_if_it_is_named(node, nvidia):
    screen, gpu = nvidia.plug("NVIDIA DGX Display"), nvidia.plug()
    (piece,) = nvidia.divide(gpu, "1g.10gb")
    node.start(*SERVE, "--mig-strategy=single")
    node.kubelet.wait_for(GPU, listed({piece: True}))
    config = node.configure("resources: [{name: a.io/screen, nvidia: {products: display}}]")
    assert node.listing("--config", config)[screen.node.name]["resource"] == "a.io/screen"


@pytest.mark.parametrize("by", ["selector", "sharing"])
def test_an_index_keeps_its_gpu_when_nvml_renumbers(node, nvidia, gpus, by):
    if by == "selector":
        first, flag = "a.io/first", "--config"
        config = node.configure(f"""
            resources:
              - {{name: {first}, nvidia: {{indexes: [0]}}}}
              - {{name: {GPU}, nvidia: {{indexes: [1]}}}}
        """)
    else:
        first, flag = f"{GPU}.shared", "--config-file"
        config = slicing(node, 2, "[0]", "renameByDefault: true")
    flags = SERVE[2:] if by == "selector" else SERVE
    node.start(*flags, flag, config, "--device-id-strategy=index")
    gone, kept = gpus
    node.kubelet.wait_for(GPU, healthy(kept.uuid))
    node.kubelet.wait_for(first)
    nvidia.unbind(gone)

    def is_renumbered():
        with contextlib.suppress(Refused):  # A reply from just before that may not start.
            return node.kubelet.allocate(GPU, [kept.uuid]).env == {VISIBLE: "0"}

    until(is_renumbered)
    node.kubelet.wait_for(first, healthy())
    assert not any(kept.uuid in name for each in node.kubelet.lists(first) for name in each.health)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("name: gpus", "the sharing entry for nvidia.com/gpus matches no GPU"),
        ("name: gpu, devices: []", "the sharing entry for nvidia.com/gpu matches no GPU"),
        ("name: gpu, devices: 5", "asks for 5 devices, and finds 2"),
        ("name: gpu, rename: all, devices: [0, 1, 7]", "no GPU matches '7' in the sharing entry"),
        ("name: gpu, devices: [GPU-00000009-aaaa-bbbb-cccc-ddddeeeeffff]", "matches 'GPU-00000009"),
        ("name: gpu, devices: 2", None),
    ],
)
def test_a_sharing_entry_that_matches_no_gpu_is_reported(node, gpus, entry, message):
    config = node.configure(f"sharing: {{timeSlicing: {{resources: [{{{entry}, replicas: 2}}]}}}}")
    shown = run("list", *node.flags(), "--resource", GPU, "--config-file", config)
    text = shown.stdout + shown.stderr
    assert shown.returncode == 0
    assert text.count("sharing entry") == bool(message)
    assert (message or "") in text


def test_a_count_does_not_pass_to_the_next_gpu_when_one_goes(node, nvidia, gpus):
    node.start(*SERVE, "--config-file", slicing(node, 2, "1"))
    gone, kept = gpus
    node.kubelet.wait_for(GPU, healthy(*replicas(gone), kept.uuid))
    kept.minor = gone.minor  # A lost GPU leaves the list at once if another takes its name.
    nvidia.unbind(gone)
    node.kubelet.wait_for(GPU, listed({kept.uuid: True}))
    # Once this edit shows in a reply, the count has been worked out again.
    edit = "flags: {plugin: {deviceIDStrategy: index}}"
    node.configure(SLICING.format(replicas=2, devices="1", option="") + edit)

    def is_renumbered():
        with contextlib.suppress(Refused):  # A reply from just before that may not start.
            return node.kubelet.allocate(GPU, [kept.uuid]).env == {VISIBLE: "0"}

    until(is_renumbered)
    assert node.kubelet.wait_for(GPU).health == {kept.uuid: True}
