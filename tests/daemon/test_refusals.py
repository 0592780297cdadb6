"""An invalid edit is loud, and stays refused through a restart."""

import json

import pytest

from harness import Queried, healthy, refusal, run, until

A, B = "a.io/a", "a.io/b"


def config(node, name=A, shares=2):
    return node.configure(f"resources: {{name: {name}, drm: , shares: {shares}}}")


def stored(node):
    return list(node.tree.root.glob("state/refused-v1/*.json"))


def status(node):
    return json.loads(run("status", "--json", *node.flags()).stdout)


@pytest.fixture(autouse=True)
def gpu(node):
    return node.tree.plug()


def test_it_shows_everywhere_until_it_is_mended(node, api):
    queried = Queried(node, *api.flags, "--events", "--config", config(node))
    assert queried.metric("config_refused") == [0]
    config(node, shares=0)
    (event,) = until(lambda: api.events(reason="ConfigRefused"))
    assert ("config.yaml:1: '0'" in event["message"], event["count"]) == (True, 1)
    assert queried.metric("config_refused") == [1]
    assert run("status", *node.flags()).stdout.startswith("A config edit is refused, since ")
    config(node, B)
    node.kubelet.wait_for(B)
    until(lambda: queried.metric("config_refused") == [0])
    assert status(node)["refused_edit"] is None
    assert stored(node) == []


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
