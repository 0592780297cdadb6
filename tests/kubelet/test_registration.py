"""Getting and staying registered, in both ways."""

import contextlib
import os
import queue
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from fastdp.api import deviceplugin_pb2, registration_pb2, rpc
from fastdp.testing import Kubelet, Refused
from fastdp.testing.client import Client

from harness import I915, Node, healthy, until


@pytest.fixture(params=["kubelet", "watcher"])
def start(request, node):
    node.tree.plug()
    return lambda: node.start("--registration", request.param)


def assert_served(node):
    """A new GPU reaches the kubelet and can be allocated."""
    new = f"{node.tree.plug().name}-0"

    def allocated():
        node.kubelet.wait_for(I915, lambda devices: new in devices.healthy)
        try:
            return node.kubelet.allocate(I915, [new])
        except Refused:  # the kubelet may drop a client once more as it tidies up
            return None

    until(allocated)


@pytest.mark.timeout(300)  # It takes a minute on a busy machine.
def test_survives_kubelet_restarts_with_flat_resources(node, start):
    daemon = psutil.Process(start().pid)

    def restart(times):
        for _ in range(times):
            node.kubelet.wait_for(I915, healthy("card0-0"))
            node.kubelet.restart()
        node.kubelet.wait_for(I915, healthy("card0-0"))

    restart(50)
    fds, threads, mebibytes = daemon.num_fds(), daemon.num_threads(), daemon.memory_info().rss >> 20
    restart(1000)
    until(lambda: daemon.num_fds() <= fds + 4)  # gRPC closes the last connections in its own time.
    until(lambda: daemon.num_threads() <= threads + 16)  # The pool may fill.
    assert daemon.memory_info().rss >> 20 <= mebibytes + 4
    until(lambda: len(node.sockets()) == 1)


def test_starts_before_the_kubelet_has_made_its_directories(node, start):
    node.kubelet.stop()
    shutil.rmtree(node.kubelet.root)
    daemon = start()
    daemon.wait_for_log("waiting for the kubelet to make")
    node.kubelet.start()
    assert_served(node)


@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.05])
def test_the_kubelet_comes_just_after_us(node, start, delay):
    node.kubelet.stop()
    daemon = start()
    until(node.sockets, period=0.0005)
    time.sleep(delay)  # the input under test, not a wait
    node.kubelet.start()
    assert_served(node)
    assert daemon.popen.poll() is None


def test_registers_again_when_its_socket_is_deleted(node, start):
    daemon = start()
    daemon.wait_for_log("is listening")
    node.sockets()[0].unlink()
    daemon.wait_for_log("is listening", 2)
    assert_served(node)


def test_another_clients_stream_ending_changes_nothing(node, start):
    daemon = start()
    daemon.wait_for_log("is listening")
    visitor = Client(node.sockets()[0])
    assert next(visitor.lists()).healthy == ["card0-0"]
    visitor.close()
    assert_served(node)
    assert len(node.kubelet.lists(I915)) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
@pytest.mark.parametrize("leaving", [0, 1], ids=["older", "newer"])
def test_overlapping_instances(node, start, leaving, number):
    daemons = []
    for _ in range(2):
        daemons.append(start())
        daemons[-1].wait_for_log("is listening")
    assert len(node.sockets()) == 2
    staying = daemons[1 - leaving]
    assert staying.log.count("is listening") == 1
    daemons[leaving].stop(number)
    staying.wait_for_log(*(["took over"] if number == signal.SIGTERM else ["is listening", 2]))
    assert_served(node)
    staying.stop()
    assert node.sockets() == []


@pytest.mark.parametrize("modes", [("kubelet", "watcher"), ("watcher", "kubelet")])
def test_a_newer_instance_in_the_other_mode_goes(node, modes):
    daemons = []
    for mode in modes:
        daemons.append(node.start("--resource", I915, "--registration", mode))
        daemons[-1].wait_for_log("is listening")
    daemons[1].stop()
    daemons[0].wait_for_log("is listening", 2)
    assert_served(node)


def test_two_instances_do_not_evict_each_other_for_ever(node, start):
    daemons = [start(), start()]
    for daemon in daemons:
        daemon.wait_for_log("is listening")
    node.sockets()[0].unlink()

    def quiet():  # for longer than the longest back-off
        before = [daemon.log for daemon in daemons]
        time.sleep(1.5)
        return before == [daemon.log for daemon in daemons]

    until(quiet)
    assert_served(node)


def test_a_hung_first_scan_does_not_hold_up_the_exit(node):
    fifo = node.tree.plug().sysfs / "sriov_numvfs"
    os.mkfifo(fifo)
    daemon = node.start()
    with fifo.open("w"):  # which returns once the daemon has it open too
        assert daemon.stop() == 0


def test_clears_the_socket_of_a_killed_predecessor(node, start):
    killed = start()
    node.kubelet.wait_for(I915)
    killed.stop(signal.SIGKILL)
    (stale,) = node.sockets()
    start().wait_for_log("is listening")
    assert not stale.exists()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_ends_it_cleanly(node, start, name):
    daemon = start()
    node.kubelet.wait_for(I915)
    assert daemon.stop(getattr(signal, name)) == 0
    assert node.sockets() == []


def test_a_hung_kubelet_does_not_hold_up_the_exit(node):
    node.kubelet.stop()
    path = node.kubelet.device_plugin_path / "kubelet.sock"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as hung:
        hung.bind(str(path))
        hung.listen()
        daemon = node.start("--resource", I915)
        with hung.accept()[0], hung.accept()[0]:  # a knock, then the call
            assert daemon.stop() == 0
    assert node.sockets() == []


def test_a_kubelet_socket_that_refuses_at_first(node):
    node.kubelet.stop()
    daemon = node.start("--resource", I915, "-v", 1)
    daemon.wait_for_log("registering:", 5)
    assert sum(line.startswith("W") for line in daemon.log.splitlines()) == 1
    node.kubelet.start()
    assert_served(node)


def test_says_once_why_it_is_denied(node):
    path = node.kubelet.device_plugin_path / "kubelet.sock"
    path.chmod(0)
    powerless = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    daemon = node.start("--resource", I915, "-v", 1, under=powerless)
    daemon.wait_for_log("registering:", 5)
    (warning,) = [line for line in daemon.log.splitlines() if line.startswith("W")]
    assert "kubelet.sock denies access" in warning
    assert "SELinux" in warning
    path.chmod(0o700)
    assert_served(node)


@contextlib.contextmanager
def in_the_kubelets_place(node, registrar):
    node.kubelet.stop()
    service = deviceplugin_pb2.DESCRIPTOR.services_by_name["Registration"]
    server = grpc.server(ThreadPoolExecutor(1), [rpc.handler(service, registrar)])
    server.add_insecure_port(rpc.target(node.kubelet.device_plugin_path / "kubelet.sock"))
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()


def test_keeps_trying_when_register_is_refused(node):
    class Refuser:
        def Register(self, request, context):
            requests.append(request)
            context.abort(grpc.StatusCode.UNKNOWN, "device plugin already connected")

    requests = []
    with in_the_kubelets_place(node, Refuser()):
        daemon = node.start("--resource", I915)
        until(lambda: len(requests) >= 5)
        daemon.wait_for_log("already connected")
        assert daemon.log.count("already connected") == 1
    assert (requests[0].version, requests[0].resource_name) == ("v1beta1", I915)
    node.kubelet.start()
    assert_served(node)


def test_a_stream_that_slips_in_ahead_of_the_kubelets_is_not_taken_for_it(node):
    class Slow:
        def Register(self, request, _context):
            path = node.kubelet.device_plugin_path / request.endpoint
            service = deviceplugin_pb2.DESCRIPTOR.services_by_name["DevicePlugin"]
            watch = rpc.method(rpc.connect(path), service, "ListAndWatch")
            kubelet = Client(path)
            for step in (lambda: None, kubelet.options):
                step()
                visitors.append(watch(deviceplugin_pb2.Empty()))
                next(visitors[-1])
            lists = kubelet.lists()
            next(lists)
            registered.put((kubelet, lists))
            return deviceplugin_pb2.Empty()

    visitors, registered = [], queue.Queue()
    with in_the_kubelets_place(node, Slow()):
        node.start("--resource", I915)
        registered.get(timeout=20)[0].close()
        assert registered.get(timeout=5)


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_kubelet_that_connected_twice_may_drop_either_client(node, dropped):
    """A restart that races with Register can have us register twice before any stream comes."""

    class Twice:
        def Register(self, request, _context):
            clients = [Client(node.kubelet.device_plugin_path / request.endpoint) for _ in "12"]
            for client in clients:
                client.options()
            for client in clients:
                streams.append(client.lists())
                next(streams[-1])
            registered.put(clients)
            return deviceplugin_pb2.Empty()

    streams, registered = [], queue.Queue()
    with in_the_kubelets_place(node, Twice()):
        node.start("--resource", I915)
        registered.get(timeout=20)[dropped].close()
        assert registered.get(timeout=5)


def test_offers_a_new_socket_when_the_watcher_refuses(node):
    node.kubelet.stop()
    daemon = node.start("--resource", I915, "--registration", "watcher")
    path = until(lambda: next(node.kubelet.root.glob("plugins_registry/fastdp*"), None))
    service = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
    with rpc.connect(path) as channel:
        info = rpc.method(channel, service, "GetInfo")(registration_pb2.InfoRequest())
        notify = rpc.method(channel, service, "NotifyRegistrationStatus")
        notify.future(registration_pb2.RegistrationStatus(error="no\nthanks")).exception()
    assert info == registration_pb2.PluginInfo(
        type="DevicePlugin", name=I915, supported_versions=["v1beta1"]
    )
    daemon.wait_for_log("the kubelet refused us: no\\nthanks")
    until(lambda: node.sockets() and path not in node.sockets())


@pytest.mark.parametrize(
    ("mode", "unused"), [("kubelet", "--kubelet-dir"), ("watcher", "--device-plugin-path")]
)
def test_the_two_directories_are_independent(node, mode, unused):
    node.start("--resource", I915, "--registration", mode, unused, node.tree.root / "elsewhere")
    assert_served(node)


def test_a_path_that_looks_percent_encoded(tree):
    with Kubelet(tree.root / "a%41 é?") as kubelet:
        node = Node(tree, kubelet)
        try:
            node.start()
            assert_served(node)
        finally:
            node.close()


def test_the_socket_made_while_the_kubelet_is_away_serves_the_next_one(node):
    node.tree.plug()
    node.kubelet.stop()
    plugins = node.kubelet.device_plugin_path
    killed = node.start()
    until(lambda: list(plugins.glob(".spare-*/*")))
    killed.stop(signal.SIGKILL)
    node.start()
    until(lambda: len(list(plugins.glob(".spare-*/*"))) == 2)
    (waiting,) = node.sockets()

    node.kubelet.start()  # It deletes every socket.
    node.kubelet.wait_for(I915)
    assert node.sockets() == [waiting]
    assert node.kubelet.allocate(I915, ["card0-0"]).nodes
    until(lambda: not list(plugins.glob(".spare-*")))
