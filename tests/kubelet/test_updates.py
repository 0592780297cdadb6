"""One instance replaces another, under each rule that kubelets have."""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
from test_library import WIDGET, serve

from fastdp.api import rpc
from fastdp.dra.service import RESEND
from fastdp.kubelet.handover import connections, peers
from fastdp.kubelet.handover.peersocket import MAX_HELD
from fastdp.kubelet.states import Action, Seen, State, step
from fastdp.testing import Kubelet, Refused
from fastdp.testing.client import Client

from fakes import FIRST, SECOND, ApiServer, published
from harness import I915, Queried, fetch, free_port, healthy, listed, released, until

DRIVER = "gpu.intel.com"
ON_LOOPBACK = {**os.environ, "POD_IP": "127.0.0.1"}
each_rule = pytest.mark.parametrize("rule", ["per resource", "per socket"])
each_mode = pytest.mark.parametrize("mode", ["kubelet", "watcher"])


class Observed(Kubelet):
    gaps = 0
    checkpoint_seconds = 0

    def _disconnect(self, resource):
        self.gaps += 1
        super()._disconnect(resource)

    def _checkpoint(self):
        time.sleep(self.checkpoint_seconds)  # the input under test, not a wait


@pytest.fixture
def rule():
    return "per resource"


@pytest.fixture
def kubelet(rule):
    with Observed(per_socket=rule == "per socket", seamless_upgrade=rule != "1.32") as kubelet:
        yield kubelet


def start(node, *flags):
    daemon = node.start(*flags)
    daemon.wait_for_log("is listening")
    return daemon


def start_probed(node, *flags):
    port = free_port()
    return node.start("--probe-port", port, *flags, env=ON_LOOPBACK), lambda: fetch(port, "/readyz")


def assert_served(node):
    """A GPU that comes can be allocated, and its loss is reported."""
    gpu = node.tree.plug()
    new = f"{gpu.name}-0"

    def allocated():
        node.kubelet.wait_for(I915, lambda devices: new in devices.healthy)
        try:
            return node.kubelet.allocate(I915, [new])
        except Refused:  # Those tests that allow no gap count the gaps.
            return None

    until(allocated)
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, lambda devices: new not in devices.healthy)


def files(node):
    return [path for path in node.kubelet.root.rglob("*fastdp*") if path.is_socket()]


@each_rule
@each_mode
def test_updates_have_no_gap(node, mode):
    node.tree.plug()
    daemon, done = start(node, "--registration", mode), threading.Event()

    def admit_pods():
        while not done.wait(0.001):
            node.kubelet.allocate(I915, ["card0-0"])

    with ThreadPoolExecutor(1) as pool:
        admitting = pool.submit(admit_pods)
        try:
            for _ in range(3):
                old, daemon = daemon, start(node, "--registration", mode)
                assert old.stop() == 0
            assert_served(node)
        finally:
            done.set()
        admitting.result()
    assert node.kubelet.gaps == 0

    inherited = [path for path in node.sockets() if path.name not in daemon.log]
    assert inherited or mode == "kubelet"
    # The stand-in can be back within milliseconds. The daemon may then keep two sockets of its own.
    node.kubelet.restart()
    assert_served(node)
    until(lambda: not any(path.exists() for path in inherited))
    daemon.stop()
    assert files(node) == []


@each_rule
@each_mode
def test_an_update_that_is_called_off_has_no_gap(node, mode):
    node.tree.plug()
    old = start(node, "--registration", mode)
    new = start(node, "--registration", mode, "--deny-ids=0x56a1")
    old.wait_for_log("standing by")
    new.stop()
    node.kubelet.wait_for(I915, healthy("card0-0"))
    assert_served(node)
    assert node.kubelet.gaps == 0
    old.stop()
    until(lambda: node.kubelet.gaps == 1)  # No held connection outlives the last instance.
    assert files(node) == []


@each_rule
@each_mode
def test_an_update_across_a_kubelet_restart(node, mode):
    """Both register at once, so neither knows which of them the kubelet calls."""
    node.tree.plug()
    daemons = [start(node, "--registration", mode) for _ in range(2)]
    node.kubelet.restart()
    for daemon in daemons:
        daemon.wait_for_log("is listening", 2)
    daemons[0].stop()
    assert_served(node)


def test_only_the_instance_in_charge_sends_lists(node):
    node.tree.plug()
    old = start(node)
    start(node, "--deny-ids=0x56a1")
    old.wait_for_log("standing by")
    gpu = node.tree.plug(device=0x56A1)
    old.wait_for_log("offering card1")
    node.tree.unplug(gpu)
    old.wait_for_log("card1 was removed")
    assert not any("card1-0" in each.health for each in node.kubelet.lists(I915))
    assert_served(node)


@each_mode
@pytest.mark.parametrize("rule", ["per socket"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_slow_checkpoint_locks_nobody_out(node, mode, number):
    node.kubelet.checkpoint_seconds = 0.1
    gpu = node.tree.plug()
    old = start(node, "--registration", mode)
    new = start(node, "--registration", mode)
    old.stop(number)
    new.wait_for_log(*(["took over"] if number == signal.SIGTERM else ["is listening", 2]))
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    assert node.kubelet.gaps == 0
    assert "already connected" not in new.log


@each_rule
def test_a_successor_that_keeps_crashing_leaves_nothing_behind(node, rule):
    node.tree.plug()
    old = start(node)
    for _ in range(6):
        crashing = start(node)
        registrations = old.log.count("is listening")
        crashing.stop(signal.SIGKILL)
        old.wait_for_log("is listening", registrations + 1)
    assert_served(node)
    # The count starts again at five, and one more registration can leave it anywhere below that.
    until(lambda: all(path.name in old.log for path in node.sockets()))
    assert len(node.sockets()) <= 5
    assert rule == "per resource" or node.kubelet.gaps == 0


def test_a_frozen_successor_does_not_hold_up_the_exit(node):
    node.tree.plug()
    old, new = start(node), start(node)
    new.freeze()
    assert old.stop() == 0
    new.thaw()
    assert_served(node)


def test_an_instance_that_holds_too_much_starts_afresh(node):
    node.tree.plug()
    old = start(node)
    (path,) = node.kubelet.device_plugin_path.glob(".fastdp.*")
    assert peers.call(str(path), {"hold": [f"{number}.sock" for number in range(MAX_HELD)]})
    new = start(node)
    old.stop()
    new.wait_for_log("is listening", 2)
    start(node)
    gaps = node.kubelet.gaps  # The kubelet may have dropped a client once more as it tidied up.
    new.stop()
    assert_served(node)
    assert node.kubelet.gaps == gaps > 0


def test_a_call_on_a_held_connection_fails_and_does_not_hang(node):
    node.tree.plug()
    old = start(node)
    client = Client(node.sockets()[0])
    client.options()
    start(node)
    old.stop()
    with pytest.raises(Refused) as refusal:
        client.allocate(["card0-0"])
    assert "Deadline" not in str(refusal.value)
    assert_served(node)
    assert node.kubelet.gaps == 0


def test_a_call_that_comes_during_the_hand_over_fails_and_does_not_hang(node):
    old = serve(
        node,
        f"""
        import signal
        def reset(_):
            (root / "called").touch()
            signal.pause()
        plugin = fastdp.Plugin("{WIDGET}", lambda: [fastdp.Device("w")], pre_start=reset)
        """,
    )
    old.wait_for_log("is listening")
    # The test is the successor here, since the call must come while that is taking over.
    later = peers.Status(started=1, greeted=time.monotonic(), connected=time.monotonic())
    path = node.kubelet.device_plugin_path / f"{peers.peer_family(WIDGET)}000000"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as successor:
        successor.bind(str(path.with_name("new")))
        successor.listen()
        path.with_name("new").rename(path)  # A socket that does not listen yet would look dead.
        successor.settimeout(20)
        held = []
        while not held:
            if "standing by" in old.log:
                old.popen.terminate()
            with successor.accept()[0] as connection:
                _, held, *_ = socket.recv_fds(connection, 1000, 10)
                if held:
                    call = ThreadPoolExecutor(1).submit(node.kubelet.allocate, WIDGET, ["w"])
                    # GOAWAY has been sent, so the call may be refused before it reaches `reset`.
                    until(lambda c=call: (node.tree.root / "called").exists() or c.done())
                with contextlib.suppress(BrokenPipeError):  # It waits only so long for an answer.
                    connection.send(json.dumps(bool(held) or later._asdict()).encode())
    refusal = call.exception()
    for descriptor in held:
        os.close(descriptor)
    assert isinstance(refusal, Refused)
    assert "Deadline" not in str(refusal)


def test_nonsense_on_the_peer_socket_is_ignored(node):
    node.tree.plug()
    old = start(node)
    (path,) = node.kubelet.device_plugin_path.glob(".fastdp.*")
    for message in (b"", b"\xff", b"[]", b'{"hold": 1}', b'{"hold": [[]]}'):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(str(path))
            connection.send(message)
            connection.recv(1000)
    start(node)
    old.stop()
    assert_served(node)
    assert node.kubelet.gaps == 0


@pytest.mark.parametrize(
    "flags", [[], ["--resource", I915], ["--dra"]], ids=["implied", "named", "dra"]
)
@pytest.mark.parametrize("predecessor", ["this release", "the last release"])
def test_an_instance_with_no_devices_does_not_replace_one_with_some(node, api, flags, predecessor):
    node.tree.plug(device=0x56A0)
    flags = [*flags, *api.flags] if "--dra" in flags else flags
    old = start(node, *flags) if predecessor == "this release" else start_released(node, *flags)
    if "--dra" in flags:
        until(lambda: published(api))
    new, readiness = start_probed(node, "--allow-ids=0x56a1", *flags)
    until(lambda: f"{I915}: it has no devices, but another instance" in readiness()[1])
    new.wait_for_log("not taking over")
    assert readiness()[0] == 503
    if "--dra" in flags:
        assert (len(node.kubelet.drivers(DRIVER)), len(api.writes())) == (1, 1)
    else:
        assert node.kubelet.allocate(I915, ["card0-0"]).nodes
        assert all(each.healthy for each in node.kubelet.lists(I915))
    old.stop()  # This is how to take the devices away on purpose.
    until(lambda: readiness()[0] == 200)


def test_instances_with_no_devices_replace_each_other(node):
    start(node, "--resource", I915)
    Queried(node, "--resource", I915).daemon.wait_for_log("is listening")


def test_dra_the_old_instance_works_on_until_the_new_one_can(node, api):
    gpus = [node.tree.plug(), node.tree.plug()]
    start(node, "--dra", *api.flags).wait_for_log("published")
    (node.tree.root / "denied").mkdir()
    denying = ApiServer(node.tree.root / "denied")
    denying.answer = lambda *_: (403, {"message": "forbidden"})
    try:
        _, readiness = start_probed(node, "--dra", *denying.flags)
        until(lambda: "403 forbidden" in readiness()[1])
        node.tree.unplug(gpus[1])
        until(lambda: "taints" in published(api)[SECOND])
        (driver,) = node.kubelet.drivers(DRIVER)
        claim = api.allocate("c", FIRST)
        assert not driver.prepare(claim)[claim.uid].error
        denying.answer = api.answer
        until(lambda: readiness()[0] == 200)
        assert len(node.kubelet.drivers(DRIVER)) == 2
    finally:
        denying.close()


def test_dra_an_update_that_changes_the_pool_finishes_under_throttling(node, api):
    for number in range(200):
        node.tree.plug(render=1000 + number)
    start(node, "--dra", *api.flags).wait_for_log("published")
    writes = itertools.count(1)
    api.intercept = lambda method, _: 0 if method != "GET" and next(writes) % 6 == 0 else None
    start(node, "--dra", "--share-mode", *api.flags)
    assert (len(published(api)), len(api.slices())) == (200, 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_dra_health_is_sent_again_when_an_instance_goes(node, api, number):
    node.tree.plug()
    old = start(node, "--dra", *api.flags)
    start(node, "--dra", *api.flags)
    lists = node.kubelet.drivers(DRIVER)[1].health()
    first = next(lists)
    old.stop(number)
    again = next(lists)
    assert again.faults == {FIRST: None}
    assert again.received - first.received < RESEND - 1  # so it is not the periodic message


@pytest.mark.parametrize("rule", ["1.32"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_dra_on_a_1_32_kubelet_under_a_later_api_server(node, api, number):
    api.objects["/api/v1/nodes/n1"]["status"] = {"nodeInfo": {"kubeletVersion": "v1.32.3-gke.1"}}
    node.tree.plug()
    old = start(node, "--dra", *api.flags)
    new = start(node, "--dra", *api.flags)
    driver = node.kubelet.wait_for_driver(DRIVER)
    old.stop(number)
    if number == signal.SIGTERM:  # The old socket's file stays, so the kubelet forgets nothing.
        new.wait_for_log("took over")
        assert (len(node.sockets()), node.kubelet.drivers(DRIVER)) == (2, [driver])
        (held,) = set(node.sockets()) - {driver.endpoint}
        node.kubelet.restart()
        until(lambda: not held.exists())
    new.wait_for_log("is listening", 2)
    claim = api.allocate("c", FIRST)
    assert not node.kubelet.wait_for_driver(DRIVER).prepare(claim)[claim.uid].error


def start_released(node, *flags):
    daemon = node.spawn([*released(), *node.flags(), *flags])
    daemon.wait_for_log("is listening")
    return daemon


@each_rule
@each_mode
def test_updating_from_the_last_release_and_rolling_back(node, mode):
    node.tree.plug()
    daemon = start_released(node, "--registration", mode)
    for starter in (start, start, start_released):
        old, daemon = daemon, starter(node, "--registration", mode)
        assert_served(node)
        old.stop()
        assert_served(node)
    assert node.kubelet.gaps == 0


@pytest.mark.parametrize("rule", ["per resource", "1.32"])
def test_dra_updating_from_the_last_release_and_rolling_back(node, api, rule):
    if rule == "1.32":
        api.versions = ["v1beta1"]
        api.objects["/api/v1/nodes/n1"]["status"] = {"nodeInfo": {"kubeletVersion": "v1.32.3"}}
    node.tree.plug()
    daemon = start_released(node, "--dra", *api.flags)
    for starter, shared in ((start, True), (start_released, False)):
        port = free_port()
        flags = "--dra", f"--share-mode={shared}", "--query-port", port
        old, daemon = daemon, starter(node, *flags, *api.flags)
        until(lambda s=shared: s == ("allowMultipleAllocations" in (published(api) or {})[FIRST]))
        until(lambda p=port: fetch(p, "/readyz")[0] == 200)  # A rollout waits for this too.
        old.stop()
        claim = api.allocate(f"shared-{shared}".lower(), FIRST, shareID="s")
        until(lambda: len(node.kubelet.drivers(DRIVER)) == 1)
        assert not node.kubelet.wait_for_driver(DRIVER).prepare(claim)[claim.uid].error
        node.kubelet.wait_for_driver(DRIVER).unprepare(claim)


@pytest.mark.parametrize(
    ("state", "seen", "then", "action"),
    [
        ("UNREGISTERED", "", "UNREGISTERED", "WAIT"),
        ("UNREGISTERED", "due", "ANNOUNCED", "REGISTER"),
        ("UNREGISTERED", "due outclassed", "DEFERRING", "WAIT"),
        ("UNREGISTERED", "listening", "SERVING", "WAIT"),
        ("UNREGISTERED", "listening in_doubt due", "ANNOUNCED", "REGISTER"),
        ("DEFERRING", "due", "ANNOUNCED", "REGISTER"),
        ("ANNOUNCED", "due", "ANNOUNCED", "WAIT"),
        ("ANNOUNCED", "in_doubt", "UNREGISTERED", "BACK_OFF"),
        ("ANNOUNCED", "listening", "SERVING", "WAIT"),
        ("SERVING", "listening outclassed", "SERVING", "WAIT"),
        ("SERVING", "listening superseded", "STANDING_BY", "WAIT"),
        ("SERVING", "dropped in_doubt", "UNREGISTERED", "RESET"),
        ("STANDING_BY", "listening", "SERVING", "WAIT"),
        ("STANDING_BY", "listening in_doubt", "UNREGISTERED", "BACK_OFF"),
        ("SERVING", "listening stopping", "HANDING_OVER", "EXIT"),
        ("SERVING", "listening stopping successor_coming", "HANDING_OVER", "WAIT"),
        ("HANDING_OVER", "listening stopping successor_ready", "HANDING_OVER", "HAND_OVER"),
    ],
)
def test_step(state, seen, then, action):
    facts = Seen(**dict.fromkeys(seen.split(), True))
    assert step(State[state], facts) == (State[then], Action[action])


def test_an_instance_that_holds_back_leaves_the_files_of_running_pods(node):
    node.tree.plug()
    flags = "--resource", I915, "--cdi", "--bypath", "links"
    node.start(*flags).wait_for_log("is listening")
    node.kubelet.wait_for(I915)
    (mount,) = node.kubelet.allocate(I915, ["card0-0"]).mounts
    node.start(*flags, "--allow-ids", "0x56a1").wait_for_log("not taking over")
    assert len(os.listdir(mount.host_path)) == 2
    assert len(os.listdir(node.tree.root / "cdi")) == 1


@pytest.mark.parametrize("forbidden", ["resourceclaims", "dryRun"])
def test_dra_a_new_instance_that_lacks_a_right_is_not_ready(node, api, forbidden):
    """Both pods have one service account, and the slices are up to date already."""
    gpu, answer, port = node.tree.plug(), api.answer, free_port()
    node.start("--dra", *api.flags).wait_for_log("published")

    def forbid(method, path, query, body):
        if forbidden in path or forbidden in query:
            return 403, {"message": "forbidden"}
        return answer(method, path, query, body)

    api.answer = forbid
    node.start("--dra", *api.flags, "--query-port", port)
    until(lambda: "403 forbidden" in fetch(port, "/readyz")[1])
    node.tree.unplug(gpu)
    until(lambda: "taints" in api.slices()[0]["spec"]["devices"][0])


@pytest.mark.parametrize("early_calls", [0, 2])
def test_a_call_that_grpc_swallowed_fails_at_once_and_the_stream_stays(tmp_path, early_calls):
    """The server here reads every call and answers none, as one does that has just stopped."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(tmp_path / "s")), server.listen()
        channel = rpc.connect(path)
        call = partial(channel.unary_unary("/a/call").future, wait_for_ready=True)
        calls, received = [call(b"body0")], b""
        connection = server.accept()[0]
    with connection, channel:
        connection.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # Empty HTTP/2 settings.
        for number in range(3 + early_calls):  # The last but one stands for ListAndWatch.
            calls += [call(b"body%d" % number)] if number else []
            while b"body%d" % number not in received:
                received += connection.recv(4096)
        connections.refuse_calls(connection, early_calls)
        assert calls[-1].exception(20).code() == grpc.StatusCode.UNAVAILABLE
        assert calls[-2].running()
