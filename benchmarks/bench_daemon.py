"""The daemon, in its own process, as the kubelet sees it."""

import os
import sys
import time
from time import perf_counter

import psutil
import pytest

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.api import rpc

from fakes import Proc
from harness import I915, Queried, until

GPUS = 8
XE = "gpu.intel.com/xe"


def timed_call(node, method, request):
    """A function that returns one call's round trip, up to the arrival of the reply's bytes."""
    (socket,) = node.sockets()
    service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
    call = rpc.method(rpc.connect(socket), service, method, lambda _: perf_counter())
    encoded = request.SerializeToString()

    def sample():
        start = perf_counter()
        return call(encoded) - start

    return sample


def empty_rpc(node):
    return timed_call(node, "GetDevicePluginOptions", pb.Empty())


def time_to_list(node, action, resource=I915):
    start = perf_counter()
    action()
    return (
        node.kubelet.wait_for(resource, lambda devices: devices.received > start).received - start
    )


def lose_and_return(node, path, resource=I915):
    latency = time_to_list(node, path.unlink, resource)
    time_to_list(node, path.touch, resource)
    return latency


def serve(node, *flags):
    gpus = [node.tree.plug(numa_node=index % 2) for index in range(GPUS)]
    for gpu in gpus:  # what the health poll reads
        (gpu.sysfs / "config").write_bytes(bytes(64))
        (gpu.sysfs / "power").mkdir()
        (gpu.sysfs / "power/runtime_status").write_text("active\n")
    daemon = node.start(*flags)
    node.kubelet.wait_for(I915)
    return gpus, daemon


@pytest.mark.parametrize("shares", [1, 100])
def test_node_unlinked(node, bench, shares):
    gpus, _ = serve(node, "--shared-dev-num", shares)
    card = gpus[3].nodes[0]

    def lose():
        latency = time_to_list(node, card.unlink)
        assert len(node.kubelet.wait_for(I915).healthy) == (GPUS - 1) * shares
        time_to_list(node, card.touch)
        return latency

    medians = bench.compare(lose, empty_rpc(node))
    bench.ratio(f"node unlinked -> list, {GPUS * shares} IDs, / RPC", medians, at_most=1.5)


@pytest.mark.parametrize("blocked", [False, True], ids=["idle", "read-blocked"])
def test_uevent(node, uevents, bench, blocked):
    gpus = [node.tree.plug() for _ in range(GPUS)]
    if blocked:
        os.mkfifo(gpus[0].sysfs / "config")
    node.start("--health-period", "1s", under=uevents.inside)
    node.kubelet.wait_for(I915)
    gpu = gpus[3]

    def wedge():
        sent = uevents.about_card("change", gpu, "WEDGED=rebind")
        received = node.kubelet.wait_for(I915, lambda devices: devices.received > sent).received
        gpu.nodes[0].unlink(), gpu.nodes[0].touch()
        node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == GPUS)
        return received - sent

    measure = f"wedge uevent -> list{', a read blocked' * blocked}, / RPC"
    bench.ratio(measure, bench.compare(wedge, empty_rpc(node)), at_most=1.5)


SCRAPER = """
import http.client, sys
for _ in range(100_000):
    connection = http.client.HTTPConnection("127.0.0.1", sys.argv[1])
    connection.request("GET", "/metrics")
    connection.getresponse().read()
"""


def test_everything_on(node, bench, pod_resources, api):
    """Two daemons take turns: a default one, and one that is sampling and being scraped."""
    gpus, proc = [node.tree.plug() for _ in range(GPUS)], Proc(node)
    for pid in range(1000):
        proc.spawn(pid + 1, f"pod{pid // 25}")
        if pid % 25 == 0:
            fdinfo = f"drm-client-id: {pid}\ndrm-engine-render: 1 ns\ndrm-total-local0: 1 MiB\n"
            proc.open(pid + 1, 5, f"/dev/dri/{gpus[pid % GPUS].nodes[1].name}", fdinfo)
            pod_resources.hold(f"pod{pid // 25}", I915, f"card{pid % GPUS}-{pid // 200}")
    config = node.configure(f"resources: [{{name: {I915}, drm: {{driver: i915}}, shares: 5}}]")
    busy = Queried(
        node,
        *("--config", config, "--cdi", "--usage", *api.flags),
        *("--node-labels", "a=b", "--delete-rejected-pods"),
    )
    until(lambda: len(busy.json("usage")) == 40)
    spare = node.tree.plug(driver="xe")
    node.start("--resource", XE, "--shared-dev-num", 40)
    node.kubelet.wait_for(XE)
    scraper = node.spawn([sys.executable, "-c", SCRAPER, busy.port])

    def while_idle():  # with the others stopped, so that the machine is idle too
        scraper.freeze(), busy.daemon.freeze()
        time.sleep(0.01)
        latency = lose_and_return(node, spare.nodes[0], XE)
        busy.daemon.thaw(), scraper.thaw()
        return latency

    medians = bench.compare(lambda: lose_and_return(node, gpus[3].nodes[0]), while_idle, pace=0.03)
    scraper.stop()
    rss = psutil.Process(busy.daemon.pid).memory_info().rss / 2**20
    bench.ratio("node unlinked -> list, scraped and sampling / idle", medians, at_most=3)
    bench.judge("RSS, everything on", rss, "MiB", at_most=70)


def test_path_device_unlinked(node, bench):
    gpus = [node.tree.plug() for _ in range(GPUS)]
    port = node.touch(*(f"/dev/serial/ttyUSB{index}" for index in range(GPUS)))
    serial = "{name: serial, groups: [{paths: [{path: /dev/serial/ttyUSB*}]}]}"
    node.start("--resource", I915, "--device", serial)
    node.kubelet.wait_for(I915), node.kubelet.wait_for("squat.ai/serial")

    medians = bench.compare(
        lambda: lose_and_return(node, port, "squat.ai/serial"),
        lambda: lose_and_return(node, gpus[3].nodes[0]),
    )
    bench.ratio("path device unlinked -> list, / the same for a GPU", medians, at_most=1.2)


@pytest.mark.parametrize("shares", [1, 100])
def test_kubelet_restart(node, bench, shares):
    serve(node, "--shared-dev-num", shares)

    def restart():
        node.kubelet.stop()
        time.sleep(0.05)  # a kubelet is away for a while: the daemon is backing off by now
        return time_to_list(node, node.kubelet.start)

    def rpc_to_new_socket():
        call = empty_rpc(node)
        call(), call()  # these connect
        time.sleep(0.01)
        return call()

    medians = bench.compare(restart, rpc_to_new_socket, rounds=50)
    bench.ratio(f"kubelet restart -> list, {GPUS * shares} IDs, / RPC", medians, at_most=30)


@pytest.mark.parametrize("shares", [1, 100])
def test_allocate(node, bench, shares):
    serve(node, "--shared-dev-num", shares)
    request = pb.AllocateRequest(containers=[pb.DeviceIds(ids=["card3-0"])])
    medians = bench.compare(timed_call(node, "Allocate", request), empty_rpc(node))
    bench.ratio(f"Allocate, {GPUS * shares} IDs, / RPC", medians, at_most=1.25)


@pytest.mark.parametrize("shares", [1, 100])
def test_idle(node, bench, shares):
    _, daemon = serve(node, "--shared-dev-num", shares)
    node.kubelet.allocate(I915, ["card0-0"])
    cpu_clock = ~daemon.pid << 3 | 2  # what clock_getcpuclockid returns; finer than /proc's ticks
    window = 0.1 if bench.quick else 31  # takes in a safety rescan
    time.sleep(window / 3)  # gRPC's own threads take a few seconds to calm down
    before = time.clock_gettime(cpu_clock)
    time.sleep(window)
    millicores = (time.clock_gettime(cpu_clock) - before) / window * 1000
    rss = psutil.Process(daemon.pid).memory_info().rss / 2**20
    bench.judge(f"RSS, {GPUS * shares} IDs", rss, "MiB", at_most=45)
    bench.judge(f"idle millicores, {GPUS * shares} IDs", millicores, "", at_most=1)
