"""The default daemon beside the last release. `make bench` fails if one of these is worse."""

import time
from functools import partial

import pytest

from harness import FASTDP, released
from judged import NvidiaRig, fastdp, fastdp_for_nvidia, take_losses
from measure import mebibytes, medians

pytestmark = pytest.mark.timeout(600)


def both(plugin, *flags):
    def command_line(command, rig):
        return [*plugin(rig, command), *flags]

    # The release starts through env, so both do.
    return [partial(command_line, command) for command in (["env", *FASTDP], released())]


@pytest.fixture
def pair(rig):
    rigs = [rig(each) for each in both(fastdp)]
    for each in rigs:
        each.start()
    return rigs


def test_gpu_lost(bench, pair):
    samples = take_losses(bench, pair, [each.unplug for each in pair], rounds=400)
    bench.no_slower("GPU lost -> list", medians(samples))


def test_every_gpu_lost(bench, pair):
    samples = take_losses(bench, pair, [each.unplug_all for each in pair], rounds=60)
    bench.no_slower("8 GPUs lost -> the last list", medians(samples))


def test_xid(bench, rig, tmp_path):
    plugins = enumerate(both(fastdp_for_nvidia))
    pair = [rig(plugin, tmp_path / str(index), of=NvidiaRig) for index, plugin in plugins]
    for each in pair:
        each.start()
    samples = take_losses(bench, pair, [each.xid for each in pair], rounds=200)
    bench.no_slower("XID -> list", medians(samples))


def test_allocate(bench, pair):
    samples = bench.take_turns([each.allocate for each in pair], rounds=600)
    bench.no_slower("Allocate", medians(samples))


def test_kubelet_restart(bench, pair):
    def stop():
        for each in pair:
            each.stop_kubelet()
        time.sleep(0.2)

    samples = bench.take_turns([each.start_kubelet for each in pair], rounds=100, before=stop)
    bench.no_slower("kubelet restart -> list", medians(samples))


@pytest.mark.parametrize("flags", [(), ("--auto",)], ids=["default", "auto"])
def test_start_and_memory(bench, rig, flags):
    pair, name = [rig(each) for each in both(fastdp, *flags)], "".join(f", {f}" for f in flags)
    samples = bench.take_turns([each.start_and_stop for each in pair], rounds=40)
    bench.no_slower(f"start -> list{name}", medians(samples))
    for each in pair:
        each.start(), each.allocate(), each.unplug(), each.restore()
    time.sleep(0 if bench.quick else 6)  # By now each has done what it put off at the start.
    ours, theirs = (mebibytes(each.process) for each in pair)
    detail = f"{ours:.1f} MiB against {theirs:.1f} MiB"
    measure = f"resident memory{name} / last release"
    bench.require(measure, bench.judge(measure, ours / theirs, "x", at_most=1.01, detail=detail))
