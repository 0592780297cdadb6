"""An empty resource says why, in the log and in `fastdp list`."""

import json

import pytest

from fastdp import Mount, Node

from harness import I915, REPO, run


def wsl(node):
    node.touch("/dev/dxg")
    return "--resource", "amd.com/gpu"


def bound_elsewhere(node):
    device = node.touch("/sys/bus/pci/devices/0000:05:00.0/class").parent
    (device / "class").write_text("0x030000\n"), (device / "vendor").write_text("0x8086\n")
    (device / "driver").symlink_to("../../drivers/vfio-pci")
    return ()


def other_driver(node):
    node.tree.plug(driver="xe")
    return "--resource", I915


def filtered(node):
    node.tree.plug()
    return "--resource", I915, "--allow-ids", "0x56a1"


def mistyped_address(node):
    node.tree.plug()
    return "--config", node.configure(
        "resources: {name: a.b/c, drm: {addresses: [03:00.0, 30:00.0]}}"
    )


def absent_path(node):
    node.touch("/dev/a")
    return "--device", "{name: x, groups: {paths: [{path: /dev/a}, {path: /dev/b*}]}}"


def absent_optional_path(_node):
    return "--device", "{name: x, groups: {paths: {path: /dev/a, optional: true}}}"


def taken(node):
    node.tree.plug()
    return "--config", node.configure(
        "resources: [{name: a.io/a, drm: {}}, {name: a.io/b, drm: {}}]"
    )


def absent_usb(_node):
    return "--device", "{name: x, groups: {usb: {vendor: 1a86, product: 7523}}}"


def empty_dummy_file(node):
    node.touch("/d.json").write_text("[]")
    return "--resource", "a.b/c", "--dummy-devices", node.tree.root / "d.json"


@pytest.mark.parametrize(
    ("set_up", "start", "end"),
    [
        (wsl, "amd.com/gpu has no devices: ", "(see examples/wsl.yaml)"),
        (bound_elsewhere, f"{I915} has no devices: ", "0000:05:00.0 is bound to vfio-pci"),
        (other_driver, f"{I915} has no devices: no card has the driver i915", "the driver xe"),
        (filtered, f"{I915} has no devices: card0 (0000:03:00.0)", "not in --allow-ids"),
        (mistyped_address, "a.b/c lacks some devices: ", "no card at 0000:30:00.0"),
        (absent_path, "squat.ai/x has no devices: ", "nothing matches /dev/b*"),
        (absent_optional_path, "squat.ai/x has no devices: ", "nothing matches /dev/a"),
        (taken, "a.io/b has no devices: ", "card0 went to a.io/a"),
        (absent_usb, "squat.ai/x has no devices: ", "no USB device is 1a86:7523"),
        (empty_dummy_file, "a.b/c has no devices: ", "d.json lists none"),
    ],
)
def test_the_log_and_the_list_say_why(node, set_up, start, end):
    flags = set_up(node)
    lines = run("list", *node.flags(), *flags).stdout.splitlines()
    (line,) = [each for each in lines if each.startswith(start)]
    assert line.endswith(end)
    node.start(*flags).wait_for_log(line)
    first = json.loads(run("list", "--json", *node.flags(), *flags).stdout)["shortfalls"][0]
    assert first["reasons"][-1].endswith(end)


def test_a_resource_that_becomes_empty_says_so_once(node):
    port = node.touch("/dev/ttyUSB0")
    daemon = node.start("--config", REPO / "examples/serial.yaml")
    daemon.wait_for_log("lacks some devices: nothing matches /dev/ttyACM*")
    port.unlink()
    daemon.wait_for_log("has no devices: nothing matches /dev/ttyUSB*")
    node.touch("/dev/ttyACM0")
    daemon.wait_for_log("lacks some devices: nothing matches /dev/ttyUSB*")
    assert daemon.log.count("has no devices") == 1


def test_the_wsl_example(node):
    dxg = node.touch("/dev/dxg")
    node.start("--config", REPO / "examples/wsl.yaml")
    ids = node.kubelet.wait_for("microsoft.com/dxg").healthy
    got = node.kubelet.allocate("microsoft.com/dxg", ids[:1])
    assert (len(ids), got.nodes, got.mounts) == (4, [Node(dxg)], [Mount("/usr/lib/wsl")])
    assert got.env == {"LD_LIBRARY_PATH": "/usr/lib/wsl/lib"}
