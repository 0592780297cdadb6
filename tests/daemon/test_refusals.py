"""A refused edit is loud, waits for the pod in its way, and stays refused through a restart."""

import json
import signal

import pytest

from harness import Queried, healthy, refusal, run, until

A, B = "a.io/a", "a.io/b"
QUICKLY = "--allocation-check-period", "100ms"


def config(node, name=A, shares=2):
    return node.configure(f"resources: {{name: {name}, drm: , shares: {shares}}}")


def stored(node):
    return list(node.tree.root.glob("state/refused-v1/*.json"))


def status(node):
    return json.loads(run("status", "--json", *node.flags()).stdout)


@pytest.fixture(autouse=True)
def gpu(node):
    return node.tree.plug()


def test_a_free_device_moves_and_a_free_share_goes(node, pod_resources):
    node.start("--config", config(node, shares=3))
    node.kubelet.wait_for(A)
    pod_resources.hold("job", A, "card0-0")
    config(node, shares=1)
    node.kubelet.wait_for(A, healthy("card0-0"))
    pod_resources.pods.clear()
    config(node, B)
    node.kubelet.wait_for(B, healthy("card0-0", "card0-1"))


def test_it_shows_everywhere_until_the_pod_has_gone(node, api, pod_resources):
    queried = Queried(node, *api.flags, *QUICKLY, "--events", "--config", config(node))
    assert queried.metric("config_refused") == [0]
    api.add_pod("job")
    pod_resources.hold("job", A, "card0-1")
    config(node, B)
    (event,) = until(lambda: api.events("job", "ConfigRefused"))
    assert f"move card0 from {A} to {B}, and it is held by team/job" in event["message"]
    assert api.events(reason="ConfigRefused")[0]["count"] == 1
    assert queried.metric("config_refused") == [1]
    assert run("status", *node.flags()).stdout.startswith("A config edit is refused, since ")

    pod_resources.pods.clear()
    node.kubelet.wait_for(B)
    until(lambda: queried.metric("config_refused") == [0])
    assert status(node)["refused_edit"] is None
    assert stored(node) == []


@pytest.mark.parametrize("withdrawn_first", [False, True])
def test_a_restart_does_not_apply_it(node, pod_resources, withdrawn_first):
    daemon = node.start("--config", path := config(node))
    node.kubelet.wait_for(A)
    pod_resources.hold("job", A, "card0-0")
    if withdrawn_first:
        node.configure("resources: {name: a.io/a, drm: {driver: xe}}")
        node.kubelet.wait_for(A, healthy())
    config(node, B)
    until(lambda: stored(node))
    daemon.stop(signal.SIGKILL)

    node.start("--config", path, *QUICKLY).wait_for_log("held by team/job")
    node.kubelet.wait_for(A, healthy(*[] if withdrawn_first else ["card0-0", "card0-1"]))
    until(lambda: status(node)["refused_edit"])
    assert node.kubelet.lists(B) == []
    pod_resources.pods.clear()
    node.kubelet.wait_for(B)


def test_it_stays_refused_while_the_device_is_absent_at_a_restart(node, gpu, pod_resources):
    daemon = node.start("--config", path := config(node))
    node.kubelet.wait_for(A)
    pod_resources.hold("job", A, "card0-0")
    config(node, B)
    until(lambda: stored(node))
    daemon.stop()
    node.tree.unplug(gpu)
    node.start("--config", path).wait_for_log("held by team/job")
    node.tree.plug(gpu.address, card=0)
    node.kubelet.wait_for(A, healthy("card0-0", "card0-1"))
    assert node.kubelet.lists(B) == []


def test_where_nobody_can_say_a_restart_applies_it_aloud(node):
    daemon = node.start("--config", path := config(node))
    node.kubelet.wait_for(A)
    config(node, B)
    daemon.wait_for_log("a pod may hold it: drain and restart")
    until(lambda: stored(node))
    daemon.stop()
    node.start("--config", path).wait_for_log("applied a config that was refused before this start")
    node.kubelet.wait_for(B)
    until(lambda: not stored(node))


@pytest.mark.parametrize("data", [b"# caf\xe9", b"#" * 300_000], ids=["latin-1", "too large"])
def test_an_edit_that_cannot_be_read_as_text_stays_refused(node, data):
    daemon = node.start("--config", path := config(node))
    node.kubelet.wait_for(A)
    path.with_name("new").write_bytes(data)
    path.with_name("new").rename(path)
    until(lambda: stored(node))
    daemon.stop()
    node.start("--config", path).wait_for_log("is listening")
    node.kubelet.wait_for(A, healthy("card0-0", "card0-1"))
    assert str(path) in until(lambda: status(node)["refused_edit"])["reason"]


def test_a_broken_edit_does_not_cost_a_restarted_node_its_gpus(node):
    daemon = node.start("--config", path := config(node))
    node.kubelet.wait_for(A)
    node.configure("resources: {name: a.io/a, drn: }")
    until(lambda: stored(node))
    daemon.stop()
    daemon = node.start("--config", path)
    node.kubelet.wait_for(A, healthy("card0-0", "card0-1"))
    daemon.wait_for_log("unknown key 'drn'")
    daemon.stop()

    stored(node)[0].write_text('{"version": 1, "stakes": [{}]}')
    result = run(*node.flags(), "--config", path)
    assert (result.returncode, "is damaged" in result.stderr) == (1, True)
    assert "unknown key 'drn'" in refusal(*node.flags(), "--config", path)
