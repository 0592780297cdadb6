"""Beside the floor, and beside generic-device-plugin if PEER names its binary."""

import json
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import I915
from measure import (
    allocation,
    idle_millicores,
    lose_and_return,
    mebibytes,
    plug,
    restart_kubelet,
    serve,
    time_to_list,
    timed,
)

PEER = os.environ.get("PEER")
THEIRS = "squat.ai/gpu"
needs_peer = pytest.mark.skipif(not PEER, reason="make bench PEER=path/to/generic-device-plugin")
pytestmark = pytest.mark.timeout(900)


def start_peer(node):
    paths = [{"path": f"{node.tree.root}/dev/dri/{name}*"} for name in ("card", "renderD")]
    device = json.dumps({"name": "gpu", "groups": [{"paths": paths}]})
    flags = "--listen", "127.0.0.1:0", "--plugin-directory", node.kubelet.device_plugin_path
    return node.spawn([PEER, "--device", device, *flags], stdout=subprocess.DEVNULL)


@pytest.fixture
def both(node):
    """The last card, which the peer can lose without pairing the others anew; us; and the peer."""
    gpus, daemon = serve(node)
    peer = start_peer(node)
    node.kubelet.wait_for(THEIRS)
    return gpus[-1].nodes[0], daemon, peer


def test_the_floor(node, bench, tmp_path):
    card = serve(node)[0][3].nodes[0]
    subprocess.run(
        ["cc", "-O2", Path(__file__).with_name("floor.c"), "-o", tmp_path / "floor"], check=True
    )
    file, (ours, theirs) = node.touch("/floor/node"), socket.socketpair()
    node.spawn([tmp_path / "floor", file.parent], stdout=theirs)
    ours.recv(1)

    def floor():
        latency = timed(lambda: (file.unlink(), ours.recv(1)))()
        file.touch()
        return latency

    bench.ratio(
        "GPU lost -> list / C from inotify to a socket",
        bench.compare(lambda: lose_and_return(node, card), floor),
    )


@needs_peer
def test_device_lost(node, bench, both):
    """The peer polls every 5 s, so its samples are spread evenly over that period."""
    rounds = 9
    phases = iter(random.Random(1).sample([(n + 0.5) * 5 / rounds for n in range(rounds)], rounds))

    def theirs():
        time_to_list(node, both[0].touch, THEIRS)  # which ends just after a poll
        time.sleep(next(phases))
        return time_to_list(node, both[0].unlink, THEIRS)

    def ours():  # many, so that one cold sample does not decide
        both[0].touch()
        node.kubelet.wait_for(I915, lambda devices: all(devices.health.values()))
        samples = sorted(time.sleep(0.01) or lose_and_return(node, both[0]) for _ in range(21))
        time_to_list(node, both[0].unlink)
        return samples[10]

    time_to_list(node, both[0].unlink, THEIRS)
    medians = bench.compare(ours, theirs, rounds=rounds, warmup=0)
    bench.speedup("peer / us: device lost -> list", medians, at_least=3000)


@needs_peer
def test_kubelet_restart(node, bench, both):
    def ours():
        return sorted(restart_kubelet(node) for _ in range(5))[2]

    def theirs():
        node.kubelet.wait_for(THEIRS, timeout=60)
        time.sleep(phases.random())  # it looks for its socket every second
        return restart_kubelet(node, THEIRS)

    phases = random.Random(1)
    medians = bench.compare(ours, theirs, rounds=4, warmup=0)
    bench.speedup("peer / us: kubelet restart -> list", medians, at_least=300)


@needs_peer
def test_allocate(node, bench, both):
    theirs = next(node.kubelet.device_plugin_path.glob("gdp*.sock"))
    device = node.kubelet.wait_for(THEIRS).healthy[0]
    medians = bench.compare(
        allocation(node.sockets()[0], "card0-0"), allocation(theirs, device), rounds=200
    )
    bench.speedup("peer / us: Allocate", medians)


@needs_peer
def test_start(node, bench):
    def starting(start, resource):
        latency = time_to_list(node, start, resource)
        node.processes[-1].stop()
        return latency

    plug(node)
    medians = bench.compare(
        lambda: starting(node.start, I915),
        lambda: starting(lambda: start_peer(node), THEIRS),
        rounds=5,
        warmup=1,
    )
    bench.speedup("peer / us: start -> list", medians)


@needs_peer
def test_idle(bench, both):
    for what, unit, (ours, theirs) in (
        ("idle", "mCPU", idle_millicores(both[1:], bench.quick)),
        ("RSS", "MiB", map(mebibytes, both[1:])),
    ):
        bench.judge(
            f"peer / us: {what}",
            theirs / ours,
            "x",
            detail=f"{theirs:.2f} against {ours:.2f} {unit}",
        )
