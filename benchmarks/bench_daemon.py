"""Events that the Go baseline does not handle as fastdp does, beside an empty call from Python."""

import os
import statistics
import time

import pytest

from harness import I915
from measure import (
    GPUS,
    empty_rpc,
    serve,
    time_to_list,
    timed,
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


def test_container_start(node, bench):
    serve(node, "--bypath=links")
    node.kubelet.allocate(I915, ["card3-0"])
    check = timed(node.kubelet._client(I915).pre_start, ["card3-0"])
    bench.ratio(
        "check of a container's start / RPC", bench.compare(check, empty_rpc(node)), at_most=3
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


def test_wedge_behind_a_burst_of_vfs(node, uevents, bench):
    gpu, pf = node.tree.plug(), node.tree.plug(vfs=256)
    node.start(under=uevents.inside)

    def burst():
        node.kubelet.wait_for(I915, lambda devices: devices.healthy == ["card0-0"])
        vfs = []
        for n in range(256):
            address = f"0000:71:{n // 8:02x}.{n % 8}"
            vfs.append(node.tree.plug(address, card=100 + n, render=1000 + n, pf=pf))
            last = time.perf_counter()
            uevents.about_card("add", vfs[-1])
        before = len(node.kubelet.lists(I915))
        uevents.about_card("change", gpu, "WEDGED=rebind")
        node.kubelet.wait_for(I915, lambda devices: not devices.health["card0-0"])
        lists = node.kubelet.lists(I915)[before:]
        latency = next(each for each in lists if not each.health["card0-0"]).received - last
        for vf in vfs:
            node.tree.unplug(vf)
        gpu.nodes[0].unlink(), gpu.nodes[0].touch()
        return latency

    bench.compare(burst, lambda: 0, rounds=20, warmup=0)
    worst, median = max(bench.samples[0]) * 1000, statistics.median(bench.samples[0]) * 1000
    measure = "last of 256 VFs -> a wedge in the list, worst of 20"
    bench.judge(measure, worst, "ms", at_most=50, detail=f"median {median:.1f} ms")
