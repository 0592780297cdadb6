"""toy_kind.py and one line of registration get everything that fastdp does for a GPU."""

import json
import re
import subprocess
import sys

import pytest

from fastdp import Node

from harness import REPO, Queried, healthy, listed, until

TOY = "example.com/toy"
WITH_TOYS = f"""
import sys
sys.path.append({str(REPO / "tests")!r})
from fastdp import cli, kinds
kinds.KINDS["toy"] = "toy_kind:Toys"
cli.main()
"""


@pytest.fixture
def configure(node):
    node.command = [sys.executable, "-c", WITH_TOYS]
    node.touch("/dev/toy0", "/dev/toy1", "/dev/toy9")

    def configure(shares):
        resource = f"{{name: {TOY}, toy: {{exclude: toy9}}, shares: {shares}}}"
        return "--config", node.configure(f"resources: [{resource}]")

    return configure


def command(node, *words):
    return subprocess.check_output([*node.command, *map(str, (*node.flags(), *words))], text=True)


def test_the_kind_in_the_docs(node):
    (code,) = re.findall(r"```python\n(.*?)```", (REPO / "docs/architecture.md").read_text(), re.S)
    register = 'from fastdp import cli, kinds; kinds.KINDS["fuse"] = "__main__:Fuse"; cli.main()'
    node.command = [sys.executable, "-c", code + register]
    node.start("--config", node.configure("resources: [{name: example.com/fuse, fuse: }]"))
    node.kubelet.wait_for("example.com/fuse", listed({}))
    node.touch("/dev/fuse")
    node.kubelet.wait_for("example.com/fuse", healthy("fuse"))


def test_it_is_small():
    assert len((REPO / "tests/toy_kind.py").read_text().splitlines()) < 100


def test_listing(node, configure):
    devices = json.loads(command(node, "list", "--json", *configure(1)))["devices"]
    assert [(d["name"], d["model"], d["resource"] or d["skipped"]) for d in devices] == [
        ("toy0", "Toy 1", TOY),
        ("toy1", "Toy 1", TOY),
        ("toy9", "Toy 1", f"excluded from {TOY}"),
    ]


def test_the_device_plugin_api_health_cordons_and_metrics(node, configure):
    queried = Queried(node, *configure(2), "--health-period", "10ms", "--health-hold-down", 0)
    node.kubelet.wait_for(TOY, healthy("toy0-0", "toy0-1", "toy1-0", "toy1-1"))
    assert node.kubelet.allocate(TOY, ["toy1-1"]).nodes == [Node(node.tree.root / "dev/toy1")]

    sensor = node.touch("/sys/class/toy/toy0")
    sensor.write_text("80")
    assert command(node, "cordon", "toy1") == "cordoned toy1\n"
    node.kubelet.wait_for(TOY, healthy())
    assert queried.metric("device_fault", device="toy0", reason="it is at 80 C") == [1]
    assert queried.metric("device_fault", device="toy1", check="cordon") == [1]
    assert queried.metric("allocations_total", resource=TOY) == [1]

    sensor.write_text("20")
    command(node, "uncordon", "toy1")
    (node.tree.root / "dev/toy1").unlink()
    node.kubelet.wait_for(
        TOY, listed({"toy0-0": True, "toy0-1": True, "toy1-0": False, "toy1-1": False})
    )


def test_dra(node, api, configure):
    node.start(*configure(1), "--dra", *api.flags)
    driver = node.kubelet.wait_for_driver("example.com")
    device = until(api.slices)[0]["spec"]["devices"][0]
    assert (device["name"], device["attributes"]["colour"]) == ("toy0", {"string": "red"})
    assert device["capacity"]["memory"] == {"value": "1Gi"}

    claim = api.allocate("c", "toy0", driver="example.com")
    assert not driver.prepare(claim)[claim.uid].error
    (spec,) = (node.tree.root / "cdi").glob("*.json")
    assert f"{node.tree.root}/dev/toy0" in spec.read_text()
    command(node, "cordon", "toy1")
    assert next(each for each in driver.health() if each.faults["toy1"]).faults["toy0"] is None
