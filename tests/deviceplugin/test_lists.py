"""Lists are never stale or out of order, whichever thread sends them and whoever stops reading."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import grpc
import pytest

from fastdp.api import rpc, shortcuts

from harness import I915, healthy, until

SHARES = 5000  # With 8 GPUs a list takes nearly 1 MiB, so a few fill every buffer.
WITH_A_CHANGED_GRPCIO = """
from fastdp.api import shortcuts
from fastdp.cli import main
shortcuts._private = object
main()
"""
# Both print the number of healthy IDs in each list that they get.
WATCHER = """
import sys
from fastdp.testing.client import Client
client = Client(sys.argv[1])
for devices in client.lists():
    print(f"{len(devices.healthy)} healthy", file=sys.stderr)
"""
KUBELET = """
import sys
from fastdp.testing import Kubelet
with Kubelet(sys.argv[1]) as kubelet:
    seen = 0
    while True:
        kubelet.wait_for(sys.argv[2], lambda _: len(kubelet.lists(sys.argv[2])) > seen, timeout=99)
        for devices in kubelet.lists(sys.argv[2])[seen:]:
            print(f"{len(devices.healthy)} healthy", file=sys.stderr)
            seen += 1
"""


@pytest.fixture(params=["shortcuts", "changed grpcio"])
def gpus(request, node):
    if request.param == "changed grpcio":
        node.command = [sys.executable, "-c", WITH_A_CHANGED_GRPCIO]
    return [node.tree.plug() for _ in range(8)]


def test_a_lost_gpu_never_looks_healthy_again(node, gpus):
    gpus += [node.tree.plug() for _ in range(32)]
    node.start()
    node.kubelet.wait_for(I915)
    for index, gpu in enumerate(gpus):  # The stream's own thread sends the lists with new GPUs.
        node.tree.plug(card=100 + index, render=1000 + index)
        gpu.nodes[0].unlink()
    new = {f"card{100 + index}-0" for index in range(len(gpus))}
    node.kubelet.wait_for(I915, lambda devices: set(devices.healthy) == new)
    for earlier, later in pairwise(node.kubelet.lists(I915)):
        assert set(later.healthy) - new <= set(earlier.healthy)
        assert later.health != earlier.health


def start_with_a_frozen_client(node):
    node.start("--shared-dev-num", SHARES)
    node.kubelet.wait_for(I915)
    client = node.spawn([sys.executable, "-c", WATCHER, node.sockets()[0]])
    client.wait_for_log("healthy")
    client.freeze()
    return client


def test_gpus_that_go_together_and_return_at_once_end_up_listed_as_they_are(node, gpus):
    node.start()
    node.kubelet.wait_for(I915)
    chance = random.Random(1)
    for _ in range(60):
        lost = chance.sample(gpus, chance.randint(2, 8))
        for path in (path for gpu in lost for path in gpu.nodes):
            path.unlink()
        back = lost[: chance.randrange(len(lost))]
        for path in (path for gpu in back for path in gpu.nodes):
            path.touch()
        well = [f"{gpu.name}-0" for gpu in gpus if gpu in back or gpu not in lost]
        node.kubelet.wait_for(I915, healthy(*well))
        for path in (path for gpu in lost for path in gpu.nodes):
            path.touch()
        node.kubelet.wait_for(I915, healthy(*(f"{gpu.name}-0" for gpu in gpus)))


@pytest.mark.parametrize(
    ("requests", "code"),
    [([], grpc.StatusCode.UNIMPLEMENTED), ([b"\xff"], grpc.StatusCode.INTERNAL)],
    ids=["none", "garbled"],
)
def test_a_call_without_a_request_ends_with_an_error(node, gpus, requests, code):
    daemon = node.start()
    node.kubelet.wait_for(I915)
    (socket,) = (each for each in node.sockets() if each.suffix == ".sock")
    with rpc.connect(socket) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.stream_unary("/v1beta1.DevicePlugin/Allocate")(iter(requests), timeout=20)
    assert caught.value.code() == code
    assert node.kubelet.allocate(I915, ["card0-0"])
    assert daemon.stop() == 0


def test_a_client_that_stops_reading_does_not_delay_the_kubelet(node, gpus):
    client = start_with_a_frozen_client(node)
    while gpus:
        gpus.pop().nodes[0].unlink()
        node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == len(gpus) * SHARES)
    client.thaw()
    client.wait_for_log("\n0 healthy")


def test_a_client_that_stops_reading_does_not_hold_up_a_registration(node, gpus):
    start_with_a_frozen_client(node)
    gpus[0].nodes[0].unlink()
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == 7 * SHARES)
    node.kubelet.restart()
    node.kubelet.wait_for(I915)


def test_a_kubelet_that_stops_reading_delays_no_event_and_then_catches_up(node, gpus):
    node.kubelet.stop()
    kubelet = node.spawn([sys.executable, "-c", KUBELET, node.kubelet.root, I915])
    daemon = node.start("--shared-dev-num", SHARES)
    kubelet.wait_for_log("healthy")
    kubelet.freeze()
    for count, gpu in enumerate(gpus, 1):
        gpu.nodes[0].unlink()
        daemon.wait_for_log("is unhealthy", count)
    kubelet.thaw()
    kubelet.wait_for_log("\n0 healthy")
    counts = [int(line.split()[0]) for line in kubelet.log.splitlines()]
    assert counts == sorted(set(counts), reverse=True)
    assert len(counts) <= len(gpus)  # Some lists were merged, so a send did get stuck.

    kubelet.freeze()
    for count, gpu in enumerate(gpus, 1):
        gpu.nodes[0].touch()
        daemon.wait_for_log("is healthy again", count)
    assert daemon.stop() == 0


def test_a_call_that_was_cancelled_while_it_waited_for_a_worker_does_not_run(kubelet):
    ran, queued = [], []
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(lambda r, _: ran.append(r) or r)}
    receiver = shortcuts.Receiver(None, queued.append)
    server = grpc.server(receiver, [grpc.method_handlers_generic_handler("test", handlers)])
    server.add_insecure_port(rpc.target(path := kubelet.root / "test.sock"))
    server.start()
    with rpc.connect(path) as channel:
        call = channel.unary_unary("/test/Call").future(b"late")
        until(lambda: queued)
        assert server.stop(0).wait(20)
        queued[0]()
        assert call.exception()
    assert not ran


def test_the_shortcuts_work_with_this_grpcio(kubelet):
    """They fall back in silence, so only this test tells when grpcio has changed."""
    taken, sent = [], []

    def watch(_request, context):
        yield b"first"
        taken.append(shortcuts.Sender(context, lambda: sent.append(True)).send(b"second"))
        until(lambda: sent)

    handlers = {"Watch": grpc.unary_stream_rpc_method_handler(watch)}
    receiver = shortcuts.Receiver(
        None, ThreadPoolExecutor().submit
    )  # It has no pool to fall back on.
    server = grpc.server(receiver, [grpc.method_handlers_generic_handler("test", handlers)])
    server.add_insecure_port(rpc.target(path := kubelet.root / "test.sock"))
    server.start()
    try:
        with rpc.connect(path) as channel:
            replies = list(channel.unary_stream("/test/Watch")(b"", timeout=20))
    finally:
        server.stop(None)
    assert (replies, taken) == ([b"first", b"second"], [True])
