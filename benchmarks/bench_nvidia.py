"""NVIDIA GPUs on the stand-in library, beside DRM cards and beside NVIDIA's own plugin."""

import time

import pytest

from judged import NVIDIA_PEER, NvidiaRig, fastdp, fastdp_for_nvidia, nvidia_peer, take_losses
from measure import GPUS, lose_and_return, medians, serve
from nvidia_node import GPU

pytestmark = pytest.mark.timeout(600)


def test_xid(bench, rig, tmp_path):
    rigs = nvidia, drm = rig(fastdp_for_nvidia, tmp_path, of=NvidiaRig), rig(fastdp)
    nvidia.start(), drm.start()
    samples = take_losses(bench, rigs, [nvidia.xid, drm.unplug], rounds=300)
    bench.ratio("XID -> list / GPU lost -> list", medians(samples), at_most=1.25)


@pytest.mark.skipif(not NVIDIA_PEER, reason="make bench NVIDIA_PEER=path/to/nvidia-device-plugin")
def test_xid_beside_nvidias_plugin(bench, rig, tmp_path):
    ours = rig(fastdp_for_nvidia, tmp_path / "ours", of=NvidiaRig)
    theirs = rig(nvidia_peer, tmp_path / "theirs", of=NvidiaRig)
    ours.start(), theirs.start()
    failed = 0

    def rest():
        nonlocal failed
        if (failed := failed + 1) % GPUS == 0:
            ours.restore(), theirs.restart()
            time.sleep(0.2)  # NVIDIA's plugin listens for XIDs only some time after its first list.
        time.sleep(0.1)

    time.sleep(0.2)
    samples = bench.take_turns([ours.xid, theirs.xid], rounds=240, after=rest)
    bench.ratio("XID -> list / NVIDIA's plugin", medians(samples), at_most=1)


def test_node_unlinked(node, nvidia, bench):
    card, gpu = serve(node)[0][3].nodes[0], [nvidia.plug() for _ in range(GPUS)][3]
    node.start("--resource", GPU)
    node.kubelet.wait_for(GPU)
    times = bench.compare(
        lambda: lose_and_return(node, gpu.node, GPU), lambda: lose_and_return(node, card)
    )
    bench.ratio("NVIDIA node lost -> list / DRM card lost", times, at_most=1.2)
