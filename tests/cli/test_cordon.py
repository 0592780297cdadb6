import os
import signal

import pytest

from fastdp.health.cordons import Cordons

from harness import I915, healthy, listed, refusal, run


def command(node, *words):
    result = run(*words, *node.flags())
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_cordon_follows_its_gpu_across_restarts_and_numbers(node):
    node.tree.plug()
    gpu = node.tree.plug()
    daemon = node.start()
    node.kubelet.wait_for(I915)
    assert command(node, "cordon", "card1", "--reason", "fan\n\x1b[2J") == "cordoned 0000:04:00.0\n"
    node.kubelet.wait_for(I915, healthy("card0-0"))
    daemon.wait_for_log("is unhealthy: cordoned: fan \\x1b[2J")
    assert f"{I915} (cordoned: fan" in command(node, "list")

    daemon.stop(signal.SIGKILL)
    node.tree.unplug(gpu)
    node.tree.plug(gpu.address, card=5)
    node.start()
    node.kubelet.wait_for(I915, listed({"card0-0": True, "card5-0": False}))
    assert not any(each.health.get("card5-0") for each in node.kubelet.lists(I915))
    assert command(node, "uncordon", gpu.address) == "uncordoned 0000:04:00.0\n"
    node.kubelet.wait_for(I915, healthy("card0-0", "card5-0"))
    assert command(node, "uncordon", gpu.address) == "0000:04:00.0 was not cordoned\n"


@pytest.mark.parametrize(
    "name", ["4D:00.0", "renderD128", "/dev/dri/card0", "card0-3", "0000-4d-00-0-0x56a0"]
)
def test_ways_to_name_a_gpu(node, name):
    node.tree.plug("0000:4d:00.0")
    assert command(node, "cordon", name) == "cordoned 0000:4d:00.0\n"


def test_a_gpu_that_was_pulled_can_be_uncordoned(node):
    gpu = node.tree.plug()
    command(node, "cordon", "card0")
    node.tree.unplug(gpu)
    assert refusal("uncordon", "card0", *node.flags()).endswith(f"cordons on {gpu.address}")
    assert command(node, "uncordon", gpu.address).startswith("uncordoned")


def test_an_unbound_gpu_can_be_cordoned_but_not_its_audio(node):
    node.touch("/sys/bus/pci/devices/0000:03:00.0/class").write_text("0x030000\n")
    node.touch("/sys/bus/pci/devices/0000:03:00.1/class").write_text("0x040300\n")
    assert command(node, "cordon", "03:00.0") == "cordoned 0000:03:00.0\n"
    assert "no GPU '03:00.1'" in refusal("cordon", "03:00.1", *node.flags())


def test_another_tool_writes_the_file(node):
    """The format as released. Later formats must keep this passing."""
    node.tree.plug("0000:4d:00.0")
    daemon = node.start()
    node.kubelet.wait_for(I915)
    node.touch("/state/cordon-v1/card0")
    daemon.wait_for_log("ignoring")
    file = node.touch("/state/cordon-v1/0000:4D:00.0")
    node.kubelet.wait_for(I915, healthy())
    file.write_bytes("ECC errors\r\n".encode("utf-8-sig"))
    daemon.wait_for_log("is unhealthy: cordoned: ECC errors\n")
    file.unlink()
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_an_unreadable_reason_still_cordons(node):
    node.touch("/state/cordon-v1/03:00.0").write_bytes(b"\xff" * 10000)
    assert Cordons(f"{node.tree.root}/state").read()["0000:03:00.0"].reason == "cordoned"


def test_a_reason_is_shown_in_a_locale_that_lacks_its_letters(node):
    node.tree.plug()
    run("cordon", "card0", "--reason", "café", *node.flags())
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"cordoned: caf\xe9" in run("list", *node.flags(), env=ascii_only).stdout


def test_can_be_switched_off(node):
    node.tree.plug()
    command(node, "cordon", "card0")
    node.start("--disable-checks", "cordon")
    assert node.kubelet.wait_for(I915).healthy == ["card0-0"]
    assert node.listing("--disable-checks", "cordon")["card0"]["cordon"] is None


def test_refusals(node):
    node.tree.plug()
    assert "this node has card0 (0000:03:00.0)" in refusal("cordon", "09:00.0", *node.flags())
    assert "--reason" in refusal("cordon", "card0", "--reason", "x" * 5000, *node.flags())
    node.touch("/state")
    assert "--state-dir" in refusal("cordon", "card0", *node.flags())
