"""Measures in pairs, and ends the run with a table of ratios against their targets."""

import os
import statistics
import time

import pytest

QUICK = bool(os.environ.get("BENCH_QUICK"))  # shows that the benchmarks run; judges nothing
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
        self._request = request

    def compare(self, subject, baseline, rounds=300, pace=PACE):
        """Interleaves two functions that return seconds, and returns their medians."""
        benchmark = self._request.getfixturevalue("benchmark")
        baselines = []

        def setup():
            time.sleep(pace)
            baselines.append(baseline())
            time.sleep(pace)

        def sample():
            Clock.now += subject()

        benchmark.pedantic(sample, setup=setup, rounds=3 if QUICK else rounds, warmup_rounds=3)
        benchmark.extra_info["baseline_median"] = statistics.median(baselines)
        return benchmark.stats["median"], statistics.median(baselines)

    def ratio(self, measure, medians, *, at_most):
        ours, baseline = medians
        detail = f"{ours * 1000:.3f} ms against {baseline * 1000:.3f} ms"
        self.judge(measure, ours / baseline, "x", at_most=at_most, detail=detail)

    def judge(self, measure, value, unit, *, at_most=None, at_least=None, detail=""):
        met = value <= at_most if at_least is None else value >= at_least
        target = f"<= {at_most}" if at_least is None else f">= {at_least}"
        verdict = "met" if met else "MISSED"
        _rows.append(f"{measure:<52}{value:7.2f} {unit:<4}{target:<9}{verdict:<8}{detail}")
        assert met or QUICK, _rows[-1]


@pytest.fixture
def bench(request):
    request.node.add_marker(pytest.mark.benchmark(timer=Clock.read))
    return Bench(request)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for row in _rows:
        terminalreporter.line(row)
