"""Another plugin registers one of our names. The kubelet tells us nothing of it."""

import socket
import time

import pytest

from fastdp.kubelet.backoff import Backoff
from fastdp.testing import Refused

from harness import I915, Queried, fetch, healthy, run, until
from pods import PodKubelet, Rival


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


def is_served(kubelet):
    try:
        return kubelet.healthy(I915) == ["card0-0"] and kubelet.allocate(I915, ["card0-0"]).nodes
    except Refused:
        return False


@pytest.mark.parametrize("mode", ["kubelet", "watcher"])
@pytest.mark.parametrize("has_pod_resources", [True, False])
def test_a_rival_that_exits_does_not_take_our_devices_along(
    node, kubelet, api, mode, has_pod_resources
):
    node.tree.plug()
    if not has_pod_resources:
        (kubelet.root / "pod-resources/kubelet.sock").unlink()
    queried = Queried(node, "--registration", mode, "--events", *api.flags)
    kubelet.wait_for(I915)
    Rival(kubelet.device_plugin_path, I915, ["card0-0"]).stop()
    queried.daemon.wait_for_log("is listening", 2)
    until(lambda: is_served(kubelet))
    if not has_pod_resources:  # Any plugin's exit looks the same then, so it is no news.
        assert "registering again, in case" in queried.daemon.log
        assert queried.metric("notices") == []
        return
    assert "registering again" in run("status", *node.flags()).stdout
    assert queried.metric("notices", reason="RegistrationLost") == [1]
    until(lambda: api.events(reason="RegistrationLost"))


def test_while_a_rival_has_the_name_we_are_not_ready(node, kubelet):
    node.tree.plug()
    queried, rival = Queried(node), Rival(kubelet.device_plugin_path, I915)
    for _ in range(3):
        queried.daemon.wait_for_log("another plugin's devices")
        until(lambda: is_served(kubelet))
        rival.stop()
        until(lambda: is_served(kubelet))
        rival = Rival(kubelet.device_plugin_path, I915)
        kubelet.wait_for(I915, healthy("theirs"))
    until(lambda: "another plugin's devices" in fetch(queried.port, "/readyz")[1])
    assert queried.metric("kubelet_listening", resource=I915) == [0]
    rival.stop()
    until(lambda: is_served(kubelet))


def test_a_rival_with_our_own_ids_is_noticed_once_it_serves_a_pod(node, kubelet):
    node.tree.plug(), node.tree.plug()
    daemon = Queried(node, "--allocation-check-period=200ms").daemon
    rival, calls = Rival(kubelet.device_plugin_path, I915, ["card0-0", "card1-0"]), kubelet.audits
    until(lambda: kubelet.audits > calls + 1)
    kubelet.run("job", I915, "card1-0")
    daemon.wait_for_log("gives out our IDs through another plugin")
    until(lambda: kubelet.allocate(I915, ["card0-0"]).nodes)
    rival.stop()


def test_an_earlier_name_comes_back_for_its_holder_once_a_rival_has_gone(node, kubelet):
    node.tree.plug()
    daemon = node.start("--config", node.configure("resources: {name: a.io/old, drm: }"))
    kubelet.wait_for("a.io/old")
    kubelet.run("job", "a.io/old", "card0-0")
    node.configure("resources: {name: a.io/new, drm: }")
    daemon.wait_for_log("a.io/new: withholding")
    Rival(kubelet.device_plugin_path, "a.io/old").stop()
    daemon.wait_for_log("a.io/old: registered", 2)
    kubelet.wait_for("a.io/old", healthy("card0-0"))
    assert kubelet.start_container("job").nodes


def test_each_round_of_a_fight_waits_longer_until_the_rival_goes():
    backoff, waits = Backoff(), []
    for _ in range(8):
        backoff.ousted(60, is_news=True)
        waits.append(round(backoff.due_at - time.monotonic()))
    assert waits == [0, 1, 3, 7, 15, 31, 60, 60]
    backoff.ousted(4, is_news=False)
    assert round(backoff.due_at - time.monotonic()) == 4
    backoff.kubelet_started()
    assert backoff.due_at <= time.monotonic()


def test_a_kubelet_that_lags_is_no_rival(node, kubelet):
    gpu, _ = node.tree.plug(), node.tree.plug()
    queried = Queried(node, "--allocation-check-period=200ms")
    both = kubelet.wait_for(I915).healthy
    kubelet.healthy = lambda _: both
    node.tree.unplug(gpu)
    calls = kubelet.audits
    until(lambda: kubelet.audits > calls + 3)
    del kubelet.healthy
    assert queried.metric("notices") == []


def test_a_plugin_of_another_name_is_no_reason_to_register_again(node, kubelet):
    node.tree.plug()
    queried, calls = Queried(node), kubelet.audits
    Rival(kubelet.device_plugin_path, "a.io/other").stop()
    until(lambda: kubelet.audits > calls + 3)
    assert queried.metric("registrations_total", resource=I915) == [1]


def test_two_writers_of_one_drivers_slices_do_not_fight_in_a_tight_loop(node, api):
    def rival(method, _path):
        if method == "GET":
            for each in api.slices():
                each["spec"]["pool"]["generation"] += 1
                each["spec"]["devices"] = [{"name": "theirs"}]

    node.tree.plug()
    queried = Queried(node, "--dra", *api.flags)
    api.intercept = rival
    until(lambda: api.touch() or "another program writes" in fetch(queried.port, "/readyz")[1])
    assert len(api.writes()) <= 8
    assert queried.metric("notices", reason="SlicesContested") == [1]


def test_slices_that_the_server_refuses_are_not_green(node, api):
    node.tree.plug()
    queried, answer = Queried(node, "--dra", *api.flags), api.answer
    api.answer = lambda *call: answer(*call) if call[0] == "GET" else (403, {"message": "no"})
    api.wipe()
    until(lambda: "403 no" in fetch(queried.port, "/readyz")[1])
    api.answer = answer
    until(lambda: fetch(queried.port, "/readyz")[0] == 200)


def test_a_dra_driver_with_no_health_stream_sees_that_the_kubelet_is_down(node, kubelet, api):
    node.tree.plug()
    queried, path = Queried(node, "--dra", *api.flags), kubelet.root / "pod-resources/kubelet.sock"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    assert "the kubelet is down" in fetch(queried.port, "/readyz")[1]
    assert queried.metric("kubelet_listening", resource=I915) == [0]
