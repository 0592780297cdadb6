"""Editing the config file under the running daemon."""

import psutil
import pytest

from harness import healthy, listed, refusal, until

A, B = "example.com/a", "example.com/b"


def resources(*lines):
    return "resources:\n" + "".join(f"- {{name: example.com/{line}}}\n" for line in lines)


FIRST = "a, drm: {addresses: [03:00.0]}, shares: 2"
SECOND = "b, drm: {addresses: [04:00.0]}"


@pytest.fixture
def daemon(node):
    node.tree.plug(), node.tree.plug()
    daemon = node.start("--config", node.configure(resources(FIRST)))
    node.kubelet.wait_for(A, healthy("card0-0", "card0-1"))
    daemon.wait_for_log("is listening")
    return daemon


def test_resources_come_and_go_without_disturbing_others(node, daemon):
    node.configure(resources(SECOND, FIRST))
    node.kubelet.wait_for(B, listed({"card1-0": True}))
    node.configure(resources(FIRST))
    until(lambda: len(node.sockets()) == 1)
    assert node.kubelet.lists(B)[-1].health == {}  # Or the node would keep its capacity.
    node.configure(resources(FIRST, SECOND + ", shares: 2"))
    node.kubelet.wait_for(B, healthy("card1-0", "card1-1"))
    assert len(node.kubelet.lists(A)) == daemon.log.count(f"{A}: registered") == 1


def test_a_changed_resource_keeps_its_stream(node, daemon):
    node.configure(resources("a, drm: , shares: 3, policy: packed, extra: {env: {X: y}}"))
    daemon.wait_for_log("applied")
    node.kubelet.wait_for(A, lambda devices: len(devices.healthy) == 6)
    assert node.kubelet.prefer(A, 2) == ["card0-0", "card0-1"]
    assert node.kubelet.allocate(A, ["card1-2"]).env["X"] == "y"
    assert daemon.log.count("registered") == 1


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        ("resources: [", "config.yaml:1: not YAML"),
        (resources(FIRST, "b, dummy: missing.json"), "missing.json: No such file"),
        (resources("a, drm: , shares: 999999"), "config.yaml:2: shares 999999"),
    ],
)
def test_a_bad_edit_keeps_the_last_good_config(node, daemon, edit, complaint):
    node.configure(edit)
    daemon.wait_for_log(complaint)
    assert node.kubelet.allocate(A, ["card0-1"]).nodes
    assert len(node.sockets()) == 1
    node.configure(resources(FIRST, SECOND))
    node.kubelet.wait_for(B, healthy("card1-0"))
    assert len(node.kubelet.lists(A)) == 1


def test_a_resource_may_gain_a_gpus_other_node(node):
    node.tree.plug()
    card, render = (f"{{paths: {{path: /dev/dri/{name}*}}}}" for name in ("card", "render"))
    node.start("--config", node.configure(resources(f"a, groups: [{card}]")))
    node.kubelet.wait_for(A)
    node.configure(resources(f"a, groups: [{card}, {render}]"))
    node.kubelet.wait_for(A, lambda devices: len(devices.healthy) == 2)


def test_a_number_passing_to_another_gpu_is_no_move(node):
    gone = node.tree.plug()
    node.start("--config", node.configure(resources(FIRST)))
    node.kubelet.wait_for(A)
    node.tree.unplug(gone)
    node.tree.plug("0000:04:00.0")
    node.kubelet.wait_for(A, listed({}))
    node.configure(resources(FIRST, SECOND))
    node.kubelet.wait_for(B, healthy("card0-0"))


def test_a_dummy_file_may_come_after_the_edit_that_names_it(node, daemon):
    node.configure(resources(FIRST, "b, dummy: late.json"))
    daemon.wait_for_log("late.json: No such file")
    node.touch("/late.json").write_text('[{"name": "x"}]')
    node.kubelet.wait_for(B, healthy("x"))


def test_a_configmap_swap_with_its_dummy_file(node, tmp_path):
    def swap(name, shares):
        (tmp_path / name).mkdir()
        (tmp_path / name / "c.yaml").write_text(resources(f"a, dummy: d.json, shares: {shares}"))
        (tmp_path / name / "d.json").write_text(f'[{{"name": "{name}"}}]')
        (tmp_path / "..tmp").symlink_to(name)
        (tmp_path / "..tmp").rename(tmp_path / "..data")

    swap("one", 1)
    for name in ("c.yaml", "d.json"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    node.start("--config", tmp_path / "c.yaml")
    node.kubelet.wait_for(A, healthy("one"))
    swap("two", 2)
    node.kubelet.wait_for(A, healthy("two-0", "two-1"))


def test_edits_leak_nothing(node, daemon):
    def edit(times):
        for lines in [[FIRST, "b, groups: {paths: {path: /dev/x}}"], [FIRST]] * times:
            applied = daemon.log.count("applied")
            node.configure(resources(*lines))
            daemon.wait_for_log("applied", applied + 1)

    process = psutil.Process(daemon.pid)
    edit(2)
    threads, fds = process.num_threads(), process.num_fds()
    edit(20)
    until(lambda: process.num_threads() <= threads + 4 and process.num_fds() <= fds + 4)


def test_a_bad_file_at_start_is_one_line(node):
    path = node.configure(resources("a, drn: "))
    assert refusal(*node.flags(), "--config", path) == (
        f"fastdp: {path}:2: unknown key 'drn'; did you mean 'drm'?"
    )
