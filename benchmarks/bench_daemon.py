"""The default daemon, in its own process, as the kubelet sees it."""

import os
import statistics
import subprocess
import sys
import time

import pytest

from harness import I915
from measure import (
    GPUS,
    allocation,
    empty_rpc,
    idle_millicores,
    mebibytes,
    plug,
    restart_kubelet,
    serve,
    time_to_list,
)

# What any synchronous grpcio server costs while it does nothing.
BARE_GRPC = """
import concurrent.futures, signal, sys, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
server.add_insecure_port(f"unix:{sys.argv[1]}")
server.start()
signal.pause()
"""


@pytest.mark.parametrize(("shares", "target"), [(1, 1.1), (100, 1.3)])
def test_node_unlinked(node, bench, shares, target):
    gpus, _ = serve(node, "--shared-dev-num", shares)
    card, ids = gpus[3].nodes[0], GPUS * shares

    def lose():
        latency = time_to_list(node, card.unlink)
        assert len(node.kubelet.wait_for(I915).healthy) == ids - shares
        time_to_list(node, card.touch)
        return latency

    medians = bench.compare(lose, empty_rpc(node), rounds=1000)
    bench.ratio(f"GPU lost -> list, {ids} IDs / RPC", medians, at_most=target)
    ours, rpcs = (statistics.quantiles(each, n=100)[98] for each in bench.samples)
    bench.ratio(
        f"its p99, {ids} IDs / (5 medians, or RPC's p99)",
        (ours, max(5 * medians[0], rpcs)),
        at_most=1,
    )


@pytest.mark.parametrize("count", [8, 80])
def test_node_returned(node, bench, count):
    card = serve(node, count=count)[0][3].nodes[0]

    def restore():
        time_to_list(node, card.unlink)
        time.sleep(0.01)
        return time_to_list(node, card.touch)

    bench.ratio(
        f"GPU returned -> list, {count} GPUs / RPC",
        bench.compare(restore, empty_rpc(node)),
        at_most=2.5,
    )


@pytest.mark.parametrize("blocked", [False, True], ids=["idle", "read-blocked"])
def test_uevent(node, uevents, bench, blocked):
    gpus = [node.tree.plug() for _ in range(GPUS)]
    if blocked:
        os.mkfifo(gpus[0].sysfs / "config")
    node.start("--health-period", "1s", under=uevents.inside)
    node.kubelet.wait_for(I915)
    gpu = gpus[3]

    def wedge():
        sent = uevents.about_card("change", gpu, "WEDGED=rebind")
        received = node.kubelet.wait_for(I915, lambda devices: devices.received > sent).received
        gpu.nodes[0].unlink(), gpu.nodes[0].touch()
        node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == GPUS)
        return received - sent

    measure = f"wedge uevent -> list{', a read blocked' * blocked} / RPC"
    bench.ratio(measure, bench.compare(wedge, empty_rpc(node)), at_most=1.5)


@pytest.mark.parametrize("shares", [1, 100])
def test_kubelet_restart(node, bench, shares):
    serve(node, "--shared-dev-num", shares)

    def rpc_to_new_socket():
        call = empty_rpc(node)
        call(), call()  # these connect
        time.sleep(0.01)
        return call()

    medians = bench.compare(lambda: restart_kubelet(node), rpc_to_new_socket, rounds=50)
    bench.ratio(f"kubelet restart -> list, {GPUS * shares} IDs / RPC", medians, at_most=30)


@pytest.mark.parametrize("shares", [1, 100])
def test_allocate(node, bench, shares):
    serve(node, "--shared-dev-num", shares)
    medians = bench.compare(allocation(node.sockets()[0], "card3-0"), empty_rpc(node), rounds=200)
    bench.ratio(f"Allocate, {GPUS * shares} IDs / RPC", medians, at_most=1.25)


def test_start(node, bench):
    plug(node)

    def start():
        latency = time_to_list(node, node.start)
        node.processes[-1].stop()
        return latency

    def imports():
        modules = "grpc, google.protobuf.internal.builder, absl.flags, absl.logging"
        code = f"import {modules}, time; print(time.perf_counter())"
        began = time.perf_counter()
        return float(subprocess.check_output([sys.executable, "-c", code])) - began

    medians = bench.compare(start, imports, rounds=20)
    bench.ratio("start -> list / importing grpc, protobuf, absl", medians, at_most=1.25)


def test_idle(node, bench):
    _, daemon = serve(node)
    node.kubelet.allocate(I915, ["card0-0"])
    bare = node.spawn([sys.executable, "-c", BARE_GRPC, node.kubelet.root / "bare.sock"])
    ours, floor = idle_millicores([daemon, bare], bench.quick)
    bench.judge("RSS", mebibytes(daemon), "MiB", at_most=45)
    bench.judge("idle", ours, "mCPU", at_most=1, detail=f"a bare grpcio server: {floor:.2f}")
