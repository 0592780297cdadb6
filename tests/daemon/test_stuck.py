"""A hung or damaged thing stalls only itself, and no call of the kubelet's goes unanswered."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from test_library import WIDGET, serve

from fastdp.api import dra_pb2, rpc

from fakes import FIRST, SECOND, on_a_disk_that_can_hang, published
from harness import I915, Queried, fetch, free_port, healthy, until
from pods import PodKubelet


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


def hang_on(path):
    """A read of a FIFO that nobody writes waits for good, as one from a hung GPU does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.mkfifo(path)


def test_a_vram_read_that_hangs_delays_no_taint_and_no_scrape(node, api):
    hung, dead = node.tree.plug(), node.tree.plug()
    hang_on(hung.sysfs / "mem_info_vram_total")
    queried = Queried(node, "--dra", *api.flags)
    node.tree.unplug(dead)
    until(lambda: "taints" in (published(api) or {}).get(SECOND, {}))
    assert queried.metric("device_healthy") == [1, 0]


def test_a_mode_read_that_hangs_costs_only_that_gpu(node):
    gpus = [node.tree.plug(driver="amdgpu", vendor=0x1002) for _ in range(2)]
    for gpu in gpus:
        node.tree.partition(gpu, "SPX")
    hang_on(gpus[0].sysfs / "current_compute_partition")
    node.start("--resource=amd.com/gpu", "--health-period=50ms")
    node.kubelet.wait_for("amd.com/gpu", healthy("card1-0"))
    node.tree.partition(gpus[1], "DPX")
    node.kubelet.wait_for("amd.com/gpu", lambda devices: len(devices.healthy) == 2)


def test_a_scrape_that_hangs_holds_up_no_probe_and_no_exit(node):
    node.tree.plug()
    hang_on(node.tree.root / "usr/share/misc/pci.ids")
    queried = Queried(node)
    with socket.create_connection(("127.0.0.1", queried.port)) as scraper:
        scraper.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
        for _ in range(3):
            assert fetch(queried.port, "/healthz")[0] == 200
    assert queried.daemon.stop() == 0


@pytest.mark.parametrize("flags", [["--bypath=links", "--cdi"], ["--dra"]], ids=str)
def test_a_hung_state_disk_holds_up_no_start_scrape_or_exit(node, api, flags):
    node.tree.plug(), node.touch("/state.hang")
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    queried = Queried(node, *flags, *api.flags)
    queried.daemon.wait_for_log("the disk hangs")
    assert queried.metric("device_healthy") == [1]
    assert fetch(queried.port, "/healthz")[0] == 200
    assert queried.daemon.stop() == 0


def test_a_state_disk_that_cannot_be_read_leaves_the_probes_answering(node):
    node.tree.plug()
    dead, port = node.touch("/state.dead"), free_port()
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    node.start("--probe-port", port).wait_for_log("the disk hangs")
    assert (fetch(port, "/healthz")[0], fetch(port, "/readyz")) == (200, (503, "starting\n"))
    dead.unlink()
    node.kubelet.wait_for(I915, healthy("card0-0"))


@pytest.mark.parametrize("method", ["NodePrepareResources", "NodeUnprepareResources"])
def test_a_call_about_a_claim_is_answered_while_the_state_disk_hangs(node, api, method):
    node.tree.plug()
    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    node.start("--dra", *api.flags)
    driver, claim = node.kubelet.wait_for_driver("gpu.intel.com"), api.allocate("c", FIRST)
    node.touch("/state.hang")
    with rpc.connect(driver.endpoint) as channel:
        call = rpc.method(channel, dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"], method)
        reply = call(getattr(dra_pb2, f"{method}Request")(claims=[claim._asdict()]), timeout=3)
    assert "the state disk" in reply.claims[claim.uid].error


def test_a_policy_that_hangs_gives_way_to_the_default_one(node):
    code = f"""
        import signal
        devices = lambda: [fastdp.Device("a"), fastdp.Device("b")]
        plugin = fastdp.Plugin("{WIDGET}", devices, policy=lambda *_: signal.pause())
        """
    plugin = serve(node, code)
    node.kubelet.wait_for(WIDGET)
    assert node.kubelet.prefer(WIDGET, 1) == ["a"]
    assert plugin.stop() == 0


def test_a_library_plugin_exits_while_a_read_and_a_hook_hang(node):
    gpu = node.tree.plug()
    hang_on(gpu.sysfs / "config")
    program = f"""
import fastdp, pathlib, sys, threading
def hook(_):
    pathlib.Path({str(node.tree.root)!r}, "called").touch()
    threading.Event().wait()
plugin = fastdp.Plugin("{WIDGET}", lambda: [fastdp.Device("w")], pre_start=hook)
fastdp.serve(plugin, args=sys.argv[1:])
"""
    plugin = node.spawn([sys.executable, "-c", program, *node.flags(), "--health-period=100ms"])
    plugin.wait_for_log("is stuck")
    node.kubelet.wait_for(WIDGET)
    ThreadPoolExecutor(1).submit(node.kubelet.allocate, WIDGET, ["w"])
    until((node.tree.root / "called").exists)
    assert plugin.stop() == 0


def test_the_kubelet_gets_a_plain_host_name(tmp_path):
    """Its server may refuse the escaped path that gRPC sends by default."""
    with socket.socket(socket.AF_UNIX) as server, rpc.connect(tmp_path / "k.sock") as channel:
        server.bind(str(tmp_path / "k.sock")), server.listen()
        call = channel.unary_unary("/a/b").future(b"", timeout=20, wait_for_ready=True)
        with server.accept()[0] as connection:
            connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # Empty HTTP/2 settings.
            received = b""
            while b"user-agent" not in received:
                received += connection.recv(4096)
        assert isinstance(call.exception(), grpc.RpcError)
    assert b":authority\x09localhost" in received
