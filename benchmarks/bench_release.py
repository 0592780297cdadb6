"""The default daemon beside the last release. No change may make these worse."""

import time
from functools import partial

import psutil
import pytest

from fastdp.kinds.drm.scanner import SETTLE

from harness import FASTDP, released
from judged import fastdp
from measure import medians

pytestmark = pytest.mark.timeout(600)
NOISE = 1.05  # Ratios vary by about this much between runs.


@pytest.fixture
def pair(rig):
    commands = ["env", *FASTDP], released()  # The second starts through env, so both do.
    return [rig(partial(fastdp, command=each)) for each in commands]


def test_gpu_lost(bench, pair):
    def restore():
        for each in pair:
            each.plug()
        time.sleep(SETTLE)

    for each in pair:
        each.start()
    samples = bench.take_turns([each.unplug for each in pair], rounds=400, after=restore)
    bench.ratio("GPU lost -> list / last release", medians(samples), at_most=NOISE)


def test_allocate(bench, pair):
    for each in pair:
        each.start()
    samples = bench.take_turns([each.allocate for each in pair], rounds=600)
    bench.ratio("Allocate / last release", medians(samples), at_most=NOISE)


def test_start_and_memory(bench, pair):
    samples = bench.take_turns([each.start_and_stop for each in pair], rounds=60)
    bench.ratio("start -> list / last release", medians(samples), at_most=NOISE)
    for each in pair:
        each.start(), each.allocate(), each.unplug(), each.plug()
    time.sleep(3)  # By now each has done what it put off at the start.
    ours, theirs = (psutil.Process(each.process.pid).memory_info().rss / 2**20 for each in pair)
    detail = f"{ours:.1f} MiB against {theirs:.1f} MiB"
    bench.judge("resident memory / last release", ours / theirs, "x", at_most=1.01, detail=detail)
