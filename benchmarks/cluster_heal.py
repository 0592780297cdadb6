"""From a fault to a running replacement. It needs the real cluster: `make e2e ARGS=bench`."""

from statistics import mean
from time import perf_counter, sleep

import pytest

from claims import plug
from lab_cluster import cluster, lab  # noqa: F401
from workloads import create, gpu_of, running

_GOLDEN = 0.618


@pytest.mark.parametrize("dra", [False, True], ids=["device-plugin", "dra"])
def test_time_to_move(cluster, bench, dra):  # noqa: F811
    """Each fault is on a new GPU, since a third one would quarantine it."""
    gpus = [plug(cluster), plug(cluster)]
    cluster.install(heal={"means": ["evict"], "window": "1s"}, dra={"enabled": dra})
    create(cluster, "Deployment", "web", dra)

    def timed(disturb):
        cluster.until(lambda: len(cluster.get("pods")["items"]) == 1)
        gpu = gpu_of(cluster, pod := running(cluster, "web"), gpus)
        # The kubelet looks at its containers about once a second, so the starts spread over that.
        sleep((len(gpus) * _GOLDEN - perf_counter()) % 1)
        start = perf_counter()
        disturb(pod, gpu)
        running(cluster, "web", besides=pod)
        return perf_counter() - start

    def fail(_, gpu):
        gpu.nodes[0].unlink()

    def heal():
        gpus.append(plug(cluster))
        return timed(fail)

    def delete():
        return timed(lambda pod, _: cluster.kubectl("delete", "pod", pod, "--wait=false"))

    bench.compare(heal, delete, rounds=21, warmup=1)
    api = "DRA" if dra else "device plugin"
    bench.ratio(
        f"GPU lost -> Running / pod deleted, {api}", tuple(map(mean, bench.samples)), at_most=1.25
    )
