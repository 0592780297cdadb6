"""The default daemon beside the least possible Go plugin, and the least Python one."""

import statistics
import time

import pytest

from judged import baseline, fastdp, floor, take_losses
from measure import medians

pytestmark = pytest.mark.timeout(600)
SIZES = pytest.mark.parametrize("ids", [8, 800])


def started(rig, ids):
    rigs = [rig(plugin, ids // 8) for plugin in (fastdp, baseline, floor)]
    for each in rigs:
        each.start()
    return rigs


def report(bench, measure, samples, target):
    ours, theirs, least = medians(samples)
    bench.ratio(f"{measure} / baseline", (ours, theirs), at_most=target)
    bench.judge("  the floor", least / theirs, "x")


@SIZES
def test_gpu_lost(bench, rig, ids):
    rigs = started(rig, ids)
    samples = take_losses(bench, rigs, [each.unplug for each in rigs], rounds=400)
    report(bench, f"GPU lost -> list, {ids} IDs", samples, 1.4 if ids == 8 else 0.8)
    p99s = tuple(statistics.quantiles(each, n=100)[98] for each in samples[:2])
    bench.ratio("  its 99th percentile / baseline's", p99s, at_most=1.5)


@SIZES
def test_every_gpu_lost(bench, rig, ids):
    rigs = started(rig, ids)
    samples = take_losses(bench, rigs, [each.unplug_all for each in rigs], rounds=200)
    report(bench, f"8 GPUs lost -> the last list, {ids} IDs", samples, 1.4)


@SIZES
def test_allocate(bench, rig, ids):
    samples = bench.take_turns([each.allocate for each in started(rig, ids)], rounds=400)
    report(bench, f"Allocate, {ids} IDs", samples, 1.9)


@SIZES
def test_kubelet_restart(bench, rig, ids):
    def stop():
        for each in rigs:
            each.stop_kubelet()
        time.sleep(0.2)  # A kubelet is away for a while, so the plugin is backing off by now.

    rigs = started(rig, ids)
    samples = bench.take_turns([each.start_kubelet for each in rigs], rounds=80, before=stop)
    report(bench, f"kubelet restart -> list, {ids} IDs", samples, 1.75)


def test_start(bench, rig):
    rigs = rig(fastdp), rig(baseline)
    samples = bench.take_turns([each.start_and_stop for each in rigs], rounds=30)
    bench.ratio("start -> list / baseline", medians(samples))
