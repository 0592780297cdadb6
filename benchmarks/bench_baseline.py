"""The default daemon beside the least possible Go plugin."""

import statistics
import time

import pytest

from judged import baseline, fastdp, take_losses
from measure import medians

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def four(rig):
    """fastdp and the baseline with 8 IDs, then the same with 800."""
    rigs = [rig(plugin, shares) for shares in (1, 100) for plugin in (fastdp, baseline)]
    for each in rigs:
        each.start()
    return rigs


def by_size(samples):
    return zip((8, 800), (samples[:2], samples[2:]), strict=True)


def test_gpu_lost(bench, four):
    samples = take_losses(bench, four, [each.unplug for each in four], rounds=400)
    for (ids, pair), target in zip(by_size(samples), (1.4, 0.8), strict=True):
        bench.ratio(f"GPU lost -> list, {ids} IDs / baseline", medians(pair), at_most=target)
        p99s = tuple(statistics.quantiles(each, n=100)[98] for each in pair)
        bench.ratio(f"its p99, {ids} IDs / baseline's", p99s)


def test_every_gpu_lost(bench, four):
    samples = take_losses(bench, four, [each.unplug_all for each in four], rounds=200)
    for ids, pair in by_size(samples):
        measure = f"8 GPUs lost -> the last list, {ids} IDs / baseline"
        bench.ratio(measure, medians(pair), at_most=1.4)


def test_kubelet_restart(bench, four):
    def stop():
        for each in four:
            each.stop_kubelet()
        time.sleep(0.2)  # A kubelet is away for a while, so the plugin is backing off by now.

    samples = bench.take_turns([each.start_kubelet for each in four], rounds=60, before=stop)
    for ids, pair in by_size(samples):
        bench.ratio(f"kubelet restart -> list, {ids} IDs / baseline", medians(pair), at_most=1.75)


def test_allocate(bench, four):
    samples = bench.take_turns([each.allocate for each in four], rounds=300)
    for ids, pair in by_size(samples):
        bench.ratio(f"Allocate, {ids} IDs / baseline", medians(pair), at_most=1.9)


def test_start(bench, rig):
    rigs = rig(fastdp), rig(baseline)
    samples = bench.take_turns([each.start_and_stop for each in rigs], rounds=30)
    bench.ratio("start -> list / baseline", medians(samples))
