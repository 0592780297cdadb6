"""MIG on demand: what it serves beside a fixed layout, and what it adds to Prepare."""

import heapq
import itertools
import random
from collections import Counter
from functools import partial
from time import perf_counter

import pytest

from fastdp.testing import FakeTree, Kubelet

from apiserver import RealApiServer
from harness import Node, Queried
from mig_node import DRIVER, DYNAMIC, Scheduler, name
from nvidia_node import GPU, Nvidia

PROFILES = {1: "1g.10gb", 2: "2g.20gb", 3: "3g.40gb", 4: "4g.40gb", 7: "7g.80gb"}
GPUS = 4
# Every way to fill an H100 with these, but for those that another way outdoes.
LAYOUTS = ["7", "43", "421", "4111", "322", "3211", "31111", "2221", "22111", "211111", "1111111"]
MIXES = {  # The weight of each size, in phases of equal length.
    "steady": [(8, 4, 2, 1, 1)],
    "shifting": [(12, 3, 1, 0, 0), (1, 1, 4, 4, 1), (2, 8, 1, 1, 0), (1, 0, 1, 1, 5)],
}


def trace(phases, duration):
    """Each request's start, size and end. One lasts 1 on average, and all ask for all the GPUs."""
    rng, now = random.Random(1), 0.0
    while now < duration:
        weights = phases[int(now / duration * len(phases))]
        mean = sum(w * size for w, size in zip(weights, PROFILES, strict=True)) / sum(weights)
        yield now, rng.choices(list(PROFILES), weights)[0], now + rng.expovariate(1)
        now += rng.expovariate(7 * GPUS / mean)


def served(requests, take, release):
    """How many run at once on average, and their sevenths. One that does not fit is turned away."""
    running, count, sevenths = [], 0.0, 0.0
    for start, size, end in requests:
        while running and running[0][0] <= start:
            release(heapq.heappop(running)[1])
        if got := take(size):
            heapq.heappush(running, (end, got))
            count, sevenths = count + end - start, sevenths + size * (end - start)
    return count / requests[-1][0], sevenths / requests[-1][0]


def with_fixed(requests, layouts):
    """A request gets the smallest free slice that is large enough."""
    free = Counter(map(int, "".join(layouts)))

    def take(size):
        if got := next((each for each in PROFILES if each >= size and free[each]), None):
            free[got] -= 1
        return got

    return served(requests, take, lambda got: free.update([got]))


@pytest.mark.parametrize("mix", MIXES)
def test_a_trace(mig, api, bench, mix):
    for _ in range(GPUS):
        mig.nvidia.plug()
    mig.start(DYNAMIC)
    requests, rng = list(trace(MIXES[mix], 8 if bench.quick else 400)), random.Random(2)
    every = itertools.combinations_with_replacement(LAYOUTS, GPUS)
    fixed = [with_fixed(requests, layouts) for layouts in every]

    def on_demand(order):
        scheduler = Scheduler(api.slices())
        pools = list(scheduler.left)
        return served(
            requests, lambda n: scheduler.take(PROFILES[n], order(pools)), scheduler.release
        )

    # Before 1.36, the scheduler tries a node's pools in no set order.
    for release, order in ("1.36", sorted), ("1.34", lambda pools: rng.sample(pools, GPUS)):
        for index, (unit, ours) in enumerate(
            zip(("pods", "sevenths"), on_demand(order), strict=True)
        ):
            best = max(each[index] for each in fixed)
            measure = f"MIG, {mix}, {release}: {unit} / best fixed layout"
            bench.judge(measure, ours / best, "x", detail=f"{ours:.1f} against {best:.1f}")


def test_prepare(node, bench, tmp_path, monkeypatch):
    """Both nodes have eight GPUs. The time in the stand-in for NVML counts against us."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    api = RealApiServer(node, tmp_path)

    def timer(node, driver, *flags):
        nvidia = Nvidia(node.tree, tmp_path / driver)
        gpu, *_ = [nvidia.plug() for _ in range(8)]
        nvidia.show_capabilities()
        state = "--state-dir", tmp_path / f"{driver}.state"  # This is on a disk, so fsync counts.
        flags = *flags, "--dra", f"--dra-driver={driver}", "--bypath=links", *state, *api.flags
        Queried(node, "--resource", GPU, "--host-root", nvidia.root, *flags)
        where = (name(gpu, "3g.40gb", 4), driver, f"n1/{name(gpu)}")
        claim = api.allocate(driver, *(where if DYNAMIC in flags else (name(gpu), driver)))
        return partial(prepare, node.kubelet.wait_for_driver(driver), claim)

    def prepare(plugin, claim):
        start = perf_counter()
        assert not plugin.prepare(claim)[claim.uid].error
        latency = perf_counter() - start
        plugin.unprepare(claim)
        return latency

    with Kubelet() as kubelet:
        other = Node(FakeTree(node.tree.root / "other"), kubelet)
        try:
            timers = timer(node, DRIVER, DYNAMIC), timer(other, "example.com")
            medians = bench.compare(*timers, rounds=60, pace=0.4, warmup=1)
        finally:
            other.close()
    bench.ratio("Prepare of a MIG slice on demand / of a whole GPU", medians, at_most=2)
