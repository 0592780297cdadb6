"""`fastdp leftovers`, which `kubectl fastdp uninstall` runs on each node."""

import json
import re

from harness import I915, REPO, healthy, run, until


def leftovers(node, verb):
    done = run("leftovers", verb, *node.flags())
    return json.loads(done.stdout) if not done.returncode else done.stderr


def test_it_deletes_only_our_files_and_only_once_nothing_needs_them(node, pod_resources):
    node.tree.plug()
    pod_resources.hold("train", I915, "card0-0")
    daemon = node.start("--cdi", "--bypath=links", "--allocation-check-period=100ms")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    until(lambda: list(node.tree.root.glob("state/allocations-v1/*.json")))
    others = {node.touch("/cdi/nvidia.yaml"), node.touch("/state/backup-v1/notes")}
    manual = (REPO / "docs/deployment.md").read_text().partition("## The state directory")[2]
    folders = re.findall(r"^\| `([-\w]+)/", manual, re.MULTILINE)
    assert "claims" in folders
    for folder in folders:
        node.touch(f"/state/{folder}/gpu.intel.com/.file")

    def files():
        paths = (p for top in ("cdi", "state") for p in (node.tree.root / top).rglob("*"))
        return {path for path in paths if path.is_file()}

    assert leftovers(node, "delete") == {"plugins": ["gpu.intel.com", I915], "running": True}
    daemon.stop()
    before = files()
    assert leftovers(node, "list") == {"plugins": ["gpu.intel.com", I915], "running": False}
    assert "team/train needs these files" in leftovers(node, "delete")
    assert files() == before > others

    pod_resources.pods.clear()
    for _ in range(2):
        assert leftovers(node, "delete")["running"] is False
        assert files() == others


def test_it_keeps_a_spec_that_a_pod_of_another_release_needs(node, pod_resources):
    node.tree.plug(), node.tree.plug(driver="xe")
    pod_resources.hold("train", I915, "card0-0")
    daemon = node.start("--cdi", "--state-dir", node.tree.root / "other")
    until(lambda: len(list(node.tree.root.glob("cdi/*.json"))) == 2)
    daemon.stop()
    assert leftovers(node, "delete") == {"plugins": [], "running": False}
    (kept,) = node.tree.root.glob("cdi/*")
    assert "card0" in kept.read_text()
