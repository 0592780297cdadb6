"""NVIDIA GPUs on the stand-in library, beside DRM cards."""

import contextlib
import tempfile
import time
from functools import partial

import psutil

from fastdp.observe.control import call_daemons
from fastdp.testing import FakeTree, Kubelet

from harness import FASTDP, Node, released
from judged import fastdp
from measure import GPUS, lose_and_return, mebibytes, medians, serve, time_to_list
from nvidia_node import GPU, Nvidia


def serve_nvidia(node, nvidia):
    gpus, daemon = [nvidia.plug() for _ in range(GPUS)], node.start("--resource", GPU)
    node.kubelet.wait_for(GPU)
    return gpus, daemon


def xid_timer(stack, command, folder):
    """A node of its own, and a function that times one XID there."""
    tree = FakeTree(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    node, nvidia = Node(tree, stack.enter_context(Kubelet())), Nvidia(tree, folder)
    stack.callback(node.close)
    gpu, state = [nvidia.plug() for _ in range(GPUS)][3], str(tree.root / "state")
    node.spawn([*command, *node.flags(), "--resource", GPU, "--nvidia-driver-root", folder])
    node.kubelet.wait_for(GPU)

    def xid():
        time.sleep(0.1)  # The look that the other daemon's XID brought on has ended by then.
        latency = time_to_list(node, lambda: nvidia.xid(gpu, 79), GPU)
        time_to_list(node, lambda: list(call_daemons(state, "clear", gpu.uuid)), GPU)
        return latency

    return xid


def test_xid(bench, tmp_path):
    with contextlib.ExitStack() as stack:
        commands = {"ours": FASTDP, "released": released()}
        timers = [xid_timer(stack, command, tmp_path / name) for name, command in commands.items()]
        samples = bench.take_turns(timers, rounds=300)
    bench.ratio("XID -> list / last release", medians(samples), at_most=1.05)


def test_a_node_with_no_nvidia_gpu(bench, rig):
    def with_auto(rig, command):
        return [*fastdp(rig, command), "--auto"]

    pair = [rig(partial(with_auto, command=each)) for each in (["env", *FASTDP], released())]
    samples = bench.take_turns([each.start_and_stop for each in pair], rounds=60)
    bench.ratio("--auto, no NVIDIA GPU: start / last release", medians(samples), at_most=1)
    for each in pair:
        each.start()
    time.sleep(0 if bench.quick else 6)
    ours, theirs = (mebibytes(each.process) for each in pair)
    detail = f"{ours:.1f} MiB against {theirs:.1f} MiB"
    bench.judge(
        "--auto, no NVIDIA GPU: RSS / last release", ours / theirs, "x", at_most=1, detail=detail
    )


def test_node_unlinked(node, nvidia, bench):
    card = serve(node)[0][3].nodes[0]
    gpu = serve_nvidia(node, nvidia)[0][3]
    times = bench.compare(
        lambda: lose_and_return(node, gpu.node, GPU), lambda: lose_and_return(node, card)
    )
    bench.ratio("NVIDIA node lost -> list / DRM card lost", times, at_most=1.2)


def test_memory(node, nvidia, bench):
    default, ours = serve(node)[1], serve_nvidia(node, nvidia)[1]
    time.sleep(0 if bench.quick else 11)  # Both have polled twice by then.
    (library,) = psutil.Process(ours.pid).children()
    more = mebibytes(ours) - mebibytes(default)
    detail = f"and {mebibytes(library):.1f} MiB for NVML's process"
    bench.judge("RSS, NVIDIA beyond the default daemon", more, "MiB", at_most=6, detail=detail)
