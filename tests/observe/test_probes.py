"""The probes, and the HTTP server behind them."""

import contextlib
import os
import socket

import psutil
import pytest

from harness import I915, Queried, fetch, free_port, refusal, until

ON_LOOPBACK = {**os.environ, "POD_IP": "127.0.0.1"}


def start(node, *flags):
    port = free_port()
    return node.start("--probe-port", port, *flags, env=ON_LOOPBACK), port


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_ready_only_while_the_kubelet_listens_to_every_device(node, mode):
    node.kubelet.stop()
    _, port = start(node, "--resource", I915, "--registration", mode)
    until(lambda: fetch(port, "/readyz") == (200, "ok\n"))  # with no GPU
    node.tree.plug()
    until(lambda: fetch(port, "/readyz")[0] == 503)
    status, why = fetch(port, "/readyz")
    assert status == 503
    assert why.startswith(f"{I915}: waiting for the kubelet")
    assert fetch(port, "/healthz") == (200, "ok\n")
    node.kubelet.start()
    until(lambda: fetch(port, "/readyz")[0] == 200)
    node.kubelet.stop()
    until(lambda: fetch(port, "/readyz")[0] == 503)
    assert fetch(port, "/readyz")[1].count(I915) == 1


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
def test_a_successor_gets_ready_beside_its_predecessor(node, mode):
    node.tree.plug()
    for _ in range(2):
        _, port = start(node, "--registration", mode)
        until(lambda port=port: fetch(port, "/readyz")[0] == 200)


def test_the_probe_port_has_nothing_else(node):
    _, port = start(node)
    until(lambda: fetch(port, "/healthz?verbose")[0] == 200)
    assert fetch(port, "/healthz", "HEAD") == (200, "")
    assert fetch(port, "/healthz", "POST")[0] == 405
    assert [fetch(port, route)[0] for route in ("/metrics", "/devices", "/")] == [404] * 3


def test_only_what_is_asked_for_listens_and_on_loopback(node):
    def listening(daemon):
        return [
            tuple(each.laddr)
            for each in psutil.Process(daemon.pid).net_connections("tcp")
            if each.status == "LISTEN"
        ]

    default = node.start("--resource", I915)
    default.wait_for_log("is listening")
    assert listening(default) == []
    queried = Queried(node)
    assert listening(queried.daemon) == [("127.0.0.1", queried.port)]


def test_slow_and_rude_clients_hold_nothing_up(node):
    queried = Queried(node)
    process = psutil.Process(queried.daemon.pid)
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        for text in [
            b"",
            b"GET /metr",
            b"GET /metrics HTTP/1.1\r\n\r\n",
            b"\xff\n\n",
            b"x" * 9000,
        ] * 40:
            stack.enter_context(socket.create_connection(("127.0.0.1", queried.port))).sendall(text)
        assert queried.get("/healthz") == "ok\n"
        assert process.num_threads() <= threads + 1
        assert process.num_fds() < 100
        assert queried.daemon.stop() == 0


def test_a_port_in_use_is_one_line(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--query-port {port}: cannot listen" in refusal(*node.flags(), "--query-port", port)
