"""The five calls, over the wire."""

import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdp import Device, Node
from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc
from fastdp.deviceplugin.catalog import Catalog
from fastdp.inventory import limits
from fastdp.inventory.snapshot import Listed
from fastdp.model import Fault
from fastdp.testing import Refused

from harness import I915, healthy, listed, refusal


def test_allocate_gives_each_node_once_and_names_the_render_nodes(node):
    gpus = [node.tree.plug(), node.tree.plug(), node.tree.plug(render=140)]
    node.start("--shared-dev-num", 2)
    node.kubelet.wait_for(I915)
    got = node.kubelet.allocate(I915, ["card2-1", "card0-0", "card2-0"])
    assert got.nodes == [Node(path) for path in gpus[0].nodes + gpus[2].nodes]
    renders = f"{gpus[0].nodes[1]},{gpus[2].nodes[1]}"
    assert got.env == {
        "FASTDP_RENDER_NODES": renders,
        "FASTDP_RENDER_NODES_GPU_INTEL_COM_I915": renders,
    }


def test_dev_root_changes_where_we_look_but_not_what_we_say(node):
    gpu = node.tree.plug()
    shutil.move(node.tree.root / "dev", node.tree.root / "host-dev")
    node.start("--dev-root", node.tree.root / "host-dev")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    assert node.kubelet.allocate(I915, ["card0-0"]).nodes == [Node(path) for path in gpu.nodes]
    (node.tree.root / "host-dev/dri/card0").unlink()
    node.kubelet.wait_for(I915, listed({"card0-0": False}))


def test_allocate_refuses_by_name(node):
    node.tree.plug()
    gpu = node.tree.plug()
    node.start()
    node.kubelet.wait_for(I915)
    with pytest.raises(Refused, match="unknown device ID 'card0-1'"):
        node.kubelet.allocate(I915, ["card0-0", "card0-1"])
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    with pytest.raises(Refused, match="card1-0 is unhealthy: card1 was removed"):
        node.kubelet.allocate(I915, ["card0-0", "card1-0"])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("none", ["card0-0", "card1-0"]),
        ("balanced", ["card1-0", "card1-1"]),
        ("packed", ["card0-0", "card0-1"]),
    ],
)
def test_policies(node, policy, expected):
    node.tree.plug(), node.tree.plug()
    node.start("--shared-dev-num", 5, "--allocation-policy", policy)
    available = [f"card1-{index}" for index in range(5)] + ["card0-1", "card0-0"]
    node.kubelet.wait_for(I915)
    assert node.kubelet.prefer(I915, 2, available=available) == expected


def test_preference_avoids_a_lost_gpu_and_never_fails(node):
    gpu = node.tree.plug()
    node.tree.plug()
    node.start()
    node.kubelet.wait_for(I915)
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, healthy("card1-0"))
    assert node.kubelet.prefer(I915, 1, available=["card0-0", "card1-0"]) == ["card1-0"]
    assert node.kubelet.prefer(I915, 9, available=["what", "card1-0"]) == ["card1-0", "what"]
    assert node.kubelet.prefer(I915, -1, must_include=["card0-0"]) == ["card0-0"]


def test_abandoned_streams_starve_nothing(node):
    gpu = node.tree.plug()
    daemon = node.start("--shared-dev-num", 20000)  # too much for a client that does not read
    node.kubelet.wait_for(I915)
    service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
    with rpc.connect(node.sockets()[0]) as channel:
        watch = rpc.method(channel, service, "ListAndWatch")
        abandoned = [watch(pb.Empty()) for _ in range(100)]
        for _ in range(5):
            assert node.kubelet.allocate(I915, ["card0-0"]).nodes
            node.tree.unplug(gpu)
            node.kubelet.wait_for(I915, healthy())
            gpu = node.tree.plug()
            node.kubelet.wait_for(I915, lambda devices: devices.healthy)
        assert len(next(watch(pb.Empty())).devices) == 20000
        assert sum(stream.is_active() for stream in abandoned) >= 1
        assert daemon.log.count("is listening") == 1
        assert daemon.stop() == 0


def test_too_many_shares_are_refused_with_the_count_that_fits(node):
    gpus = [node.tree.plug(numa_node=1) for _ in range(8)]
    line = refusal(*node.flags(), "--shared-dev-num", 100000)
    assert "--shared-dev-num 100000" in line
    most = int(re.search(r"largest count that fits is (\d+)", line)[1])
    assert f"fits is {most}" in refusal(*node.flags(), "--shared-dev-num", most + 1)

    daemon = node.start("--shared-dev-num", most)
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == 8 * most)
    node.tree.plug(numa_node=1)
    daemon.wait_for_log("leaving out card8")
    for gpu in gpus:  # the longest list there can be
        node.tree.unplug(gpu)
    assert len(node.kubelet.wait_for(I915, healthy()).health) == 8 * most
    assert daemon.log.count("is listening") == 1


@given(st.text(min_size=1, max_size=63), st.none() | st.integers(0, 2**40))
def test_the_predicted_size_is_the_encoded_size(name, numa_node):
    device = Device(name, numa_node=numa_node)
    catalog, fault = Catalog([Listed("key", device.ids, numa_node)]), Fault("bus", "gone", 0)
    assert limits.listed_size(device) == len(catalog.listing({"key": (fault,)}))


def test_the_default_daemon_imports_nothing_heavy(node):
    node.tree.plug()
    node.command = [sys.executable, "-X", "importtime", "-m", "fastdp"]
    daemon = node.start()
    daemon.wait_for_log("is listening")
    modules = {line.rpartition("|")[2].strip() for line in daemon.log.splitlines()}
    assert "grpc" in modules
    features = {"psutil", "yaml", "lightkube", "prometheus_client", "fastdp.dra", "fastdp.testing"}
    assert not modules & {*features, "asyncio", "grpc.aio", "ssl", "shutil", "tempfile"}


def test_a_postponed_module_still_works_when_it_is_used():
    code = """if True:
        import sys
        from fastdp.runtime.imports import postponed

        with postponed("asyncio", "grpc.aio"):
            import grpc
        assert "asyncio" not in sys.modules
        server = grpc.aio.server
        import asyncio

        async def serve():
            await (started := server()).start()
            await started.stop(None)

        asyncio.run(serve())
    """
    subprocess.run([sys.executable, "-c", code], check=True)
