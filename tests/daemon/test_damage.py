"""No damaged state file keeps the daemon from serving."""

import json
import os
import random
import shutil
import signal

import pytest

from fastdp.host.devscan import Tree

from fakes import SECOND
from harness import I915, Queried, fetch, mutations, until
from pods import PodKubelet

CONFIG = """
resources:
- {name: a.io/a, drm: {addresses: '03:00.0'}, api: device-plugin, nodeSelector: {pool: x}}
- {name: a.io/b, drm: }
"""
FORMATS = "allocations-v1", "claims", "node-v1", "refused-v1", "roster-v1", "wedged"
STARTS = int(os.environ.get("DAMAGE_STARTS", 4))


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.fixture
def stored(node, api):
    """Has a daemon write every format. Returns its flags, and each file's content."""
    node.tree.plug(), node.tree.plug()
    lost, state = node.tree.plug(), node.tree.root / "state"
    card = Tree(f"{node.tree.root}/sys", f"{node.tree.root}/dev").scan()[2]
    fault = {"check": "wedge", "reason": "wedged", "since": 1.5, "until": None}
    wedge = {"version": 1, "boot_id": "b", "node": card.nodes[0].birth, "faults": [fault]}
    node.touch("/proc/sys/kernel/random/boot_id").write_text("b")
    node.touch(f"/state/wedged/{lost.address}.json").write_text(json.dumps(wedge))
    api.edit_node(labels={"pool": "x"}, annotations={"cordon.fastdp/card2": "fan"})
    flags = "--dra", "--events", "--node-cordons", "--bypath=links", *api.flags
    flags += "--config", node.configure(CONFIG)
    daemon = Queried(node, *flags).daemon
    node.kubelet.run("job", "a.io/a")
    node.kubelet.run_claim("claimer", api.allocate("c", SECOND, driver="a.io"), "a.io")
    until(lambda: any("job" in each.read_text() for each in state.glob("allocations-v1/*.json")))
    node.configure(CONFIG + "# An edit that is refused.\nbad: key")
    until(lambda: all(any(state.glob(f"{name}/**/*.json")) for name in FORMATS))
    daemon.stop()
    node.configure(CONFIG)
    return flags, {path: json.loads(path.read_text()) for path in state.rglob("*.json")}


@pytest.mark.parametrize("seed", range(STARTS))
def test_the_daemon_serves_whatever_a_record_has_lost(node, stored, seed):
    """Every start has one fault in every file. DAMAGE_STARTS=300 tries far more."""
    (flags, records), choice = stored, random.Random(seed).choice
    for _ in range(4):
        for path, record in sorted(records.items()):
            path.write_text(text := json.dumps(choice(list(mutations(record)))))
            print(path, text)
        queried = Queried(node, *flags)
        node.kubelet.wait_for("a.io/a", lambda devices: "card0-0" in devices.healthy)
        for route in ("/devices", "/metrics", "/healthz"):
            assert fetch(queried.port, route)[0] == 200
        assert queried.daemon.stop(signal.SIGTERM) == 0


def test_a_record_that_has_lost_a_field_is_set_aside(node, stored):
    flags, records = stored
    opened = [path for path in records if "refused-v1" not in str(path)]
    for path in opened:
        lost = next(key for key in records[path] if key != "version")
        path.write_text(json.dumps({k: v for k, v in records[path].items() if k != lost}))
    Queried(node, *flags)
    assert all(path.with_suffix(".json.damaged").exists() for path in opened)


def test_half_a_letter_in_a_name(node, stored):
    flags, records = stored
    for path in records:
        path.write_text(path.read_text().replace("a.io/a", r"a.io/a\ud800"))
    assert Queried(node, *flags).daemon.stop() == 0


def test_a_file_in_the_place_of_each_folder(node):
    names = "by-path-v1", "cordon-v1", "control-v1", "allocations-v1", "roster-v1", "wedged"
    files = [node.touch(f"/state/{name}") for name in names]
    node.tree.plug()
    Queried(node, "--bypath=links")
    assert node.kubelet.allocate(I915, ["card0-0"]).mounts
    assert all(each.with_suffix(".damaged").exists() for each in files)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir], ids=["fifo", "folder"])
def test_something_else_in_the_place_of_each_file(node, make):
    node.tree.plug()
    flags = "--bypath=links", "--cdi"
    daemon = Queried(node, *flags).daemon
    (mount,) = node.kubelet.allocate(I915, ["card0-0"]).mounts
    daemon.stop()
    state = node.tree.root / "state"
    (cards,), (roster,) = state.rglob("cards"), state.glob("roster-v1/*")
    files = [cards, roster, *node.tree.root.glob("cdi/*"), *state.glob("allocations-v1/*.json")]
    for path in files:
        path.unlink(), make(path)
    shutil.rmtree(mount.host_path), os.mkfifo(mount.host_path)
    Queried(node, *flags)
    assert node.kubelet.allocate(I915, ["card0-0"]).mounts == [mount]
    assert len(os.listdir(mount.host_path)) == 2
    until(lambda: all(path.is_file() for path in files))
