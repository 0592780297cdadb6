"""Measures side by side, and ends the run with a table that has each target as met or missed.

Only a regression from the last release fails, since a target can be out of a machine's reach.
"""

import contextlib
import os
import random
import statistics
import time

import pytest

from judged import Rig

QUICK = bool(os.environ.get("BENCH_QUICK"))  # shows that the benchmarks run; judges nothing
NOISE = 1.05  # Ratios of times vary by about this much between runs.
PACE = 0.01  # between samples, since real events find the daemon idle and its caches cold

_rows = []


class Clock:
    """pytest-benchmark's timer. It moves only by what a sample says that it took."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


class Bench:
    quick = QUICK

    def __init__(self, request):
        self._request, self.regressions = request, []

    def compare(self, subject, baseline, rounds=300, pace=PACE, warmup=3):
        """Interleaves two functions that return seconds, and returns their medians."""
        benchmark = self._request.getfixturevalue("benchmark")
        baselines = []

        def setup():
            time.sleep(pace)
            baselines.append(baseline())
            time.sleep(pace)

        def sample():
            Clock.now += subject()

        benchmark.pedantic(sample, setup=setup, rounds=3 if QUICK else rounds, warmup_rounds=warmup)
        self.samples = benchmark.stats["data"], baselines[warmup:]
        return tuple(map(statistics.median, self.samples))

    def take_turns(self, timers, rounds, before=lambda: None, after=lambda: None):
        """Calls each timer once a round, in a shuffled order, and returns each one's seconds.

        pytest-benchmark reports the first timer.
        """
        samples, shuffle = [[] for _ in timers], random.Random(1).sample

        def one_round():
            before()
            for timer, taken in shuffle(list(zip(timers, samples, strict=True)), len(timers)):
                taken.append(timer())
            after()
            Clock.now += samples[0][-1]

        benchmark = self._request.getfixturevalue("benchmark")
        benchmark.pedantic(one_round, rounds=3 if QUICK else rounds, warmup_rounds=1)
        return [taken[1:] for taken in samples]

    def ratio(self, measure, medians, *, at_most=None):
        ours, baseline = medians
        self.judge(measure, ours / baseline, "x", at_most=at_most, detail=_against(ours, baseline))

    def speedup(self, measure, medians, *, at_least=None):
        ours, baseline = medians
        self.judge(
            measure, baseline / ours, "x", at_least=at_least, detail=_against(baseline, ours)
        )

    def no_slower(self, measure, medians, target=NOISE):
        """Takes our median and the last release's."""
        self.ratio(f"{measure} / last release", medians, at_most=target)
        self.require(measure, medians[0] / medians[1] <= NOISE)

    def require(self, measure, holds):
        if not holds:
            self.regressions.append(measure)

    def judge(self, measure, value, unit, *, at_most=None, at_least=None, detail=""):
        target = f"<= {at_most}" if at_most else f">= {at_least}" if at_least else ""
        met = (at_least or 0) <= value <= (at_most or value)
        verdict = "" if not target else "met" if met else "MISSED"
        _rows.append(f"{measure:<58}{value:8.2f} {unit:<5}{target:<9}{verdict:<8}{detail}")
        return met


def _against(first, second):
    return f"{first * 1000:.3f} ms against {second * 1000:.3f} ms"


@pytest.fixture
def bench(request):
    request.node.add_marker(pytest.mark.benchmark(timer=Clock.read))
    bench = Bench(request)
    yield bench
    if bench.regressions and not QUICK:
        pytest.fail(f"regressed: {'; '.join(bench.regressions)}", pytrace=False)


@pytest.fixture
def rig():
    """Makes rigs, and closes them afterwards."""
    with contextlib.ExitStack() as rigs:
        yield lambda *arguments, of=Rig: rigs.enter_context(contextlib.closing(of(*arguments)))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for row in _rows:
        terminalreporter.line(row)
