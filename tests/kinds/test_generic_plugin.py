"""generic-device-plugin's deployments, as people really run them."""

import pytest

from fastdp.testing import Refused

from harness import fetch, free_port, refusal, until

FUSE = "{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"


def device(name, *paths):
    return "--device", f"{{name: {name}, groups: {{paths: {[{'path': each} for each in paths]}}}}}"


def test_its_flags_and_routes(node):
    node.touch("/dev/fuse")
    port, config = free_port(), node.configure(f"devices: [{FUSE}]")
    daemon = node.start(
        *("--log-level=info", f"--config={config}", "--domain=devic.es"),
        *(f"--listen=127.0.0.1:{port}", "--device-plugin-path=/no/such"),
        f"--plugin-directory={node.kubelet.device_plugin_path}/",
    )
    assert node.kubelet.wait_for("devic.es/fuse").healthy
    assert fetch(port, "/health") == (200, "ok\n")
    assert 'device="/dev/fuse"' in fetch(port, "/metrics")[1]
    assert fetch(port, "/devices")[0] == 404
    daemon.stop()
    assert [line for line in daemon.log.splitlines() if line.startswith("W")] == []


@pytest.mark.parametrize(("level", "kinds"), [("all", "IW"), ("WARN", "W"), ("none", "")])
def test_log_levels(node, level, kinds):
    node.touch("/dev/fuse")
    daemon = node.start("--device", FUSE, "--log-level", level)
    node.kubelet.allocate("squat.ai/fuse", node.kubelet.wait_for("squat.ai/fuse").healthy)
    with pytest.raises(Refused, match="unknown device"):
        node.kubelet.allocate("squat.ai/fuse", ["x"])
    daemon.stop()
    assert {line[0] for line in daemon.log.splitlines()} == set(kinds)
    assert ("allocated" in daemon.log) == (level == "all")


@pytest.mark.parametrize("flag", ["--listen=8080", "--listen=:http", "--log-level=loud"])
def test_bad_values(node, flag):
    assert flag.partition("=")[0] in refusal(*node.flags(), flag)


def test_its_default_config_file(node):
    node.touch("/dev/fuse")
    node.touch("/etc/generic-device-plugin/config.yaml").write_text(f"devices: [{FUSE}]")
    assert node.listing()["/dev/fuse"]["resource"] == "squat.ai/fuse"


def test_one_warning_names_both_domains(node):
    daemon = node.start(*device("a", "/dev/a"), *device("b", "/dev/b"))
    daemon.wait_for_log(
        "offered as squat.ai/NAME; generic-device-plugin 0.2 and later say devic.es"
    )
    daemon.stop()
    assert daemon.log.count("devic.es") == 1


def test_resources_that_name_a_node_outright_share_it(node):
    node.touch("/dev/rga", "/dev/mali0", "/dev/rknpu")
    node.tree.plug()
    flags = [
        *device("a", "/dev/rga", "/dev/mali0", "/dev/dri/renderD128"),
        *device("b", "/dev/rga", "/dev/rknpu", "/dev/dri/renderD128"),
        *device("c", "/dev/rg*"),
    ]
    node.start(*flags)
    assert [len(node.kubelet.wait_for(f"squat.ai/{name}").healthy) for name in "abc"] == [1, 1, 0]
    found = node.listing(*flags, "--resource", "gpu.intel.com/i915")
    assert [name for name, each in found.items() if each["resource"]] == ["card0", "/dev/rga"]


def test_an_edit_may_add_a_resource_that_shares_a_node(node):
    node.touch("/dev/fuse")
    daemon = node.start("--config", node.configure(f"devices: [{FUSE}]"))
    node.kubelet.wait_for("squat.ai/fuse")
    node.configure(f"devices: [{FUSE}, {FUSE.replace('name: fuse', 'name: more')}]")
    daemon.wait_for_log("applied")
    assert node.kubelet.wait_for("squat.ai/more").healthy


def test_two_nodes_at_one_mount_path_get_a_warning(node):
    node.touch("/dev/input/event0", "/dev/input/event1")
    group = "{paths: {path: /dev/input/*, mountPath: /dev/input}}"
    daemon = node.start("--device", f"{{name: input, groups: {group}}}")
    node.kubelet.allocate("squat.ai/input", node.kubelet.wait_for("squat.ai/input").healthy)
    daemon.wait_for_log("both at /dev/input, and so sees only one; end the mountPath with /")


def test_a_usb_group_can_have_the_nodes_of_its_interfaces(node):
    def plug(folder, number, product):
        values = {"idVendor": "1a86", "idProduct": product, "busnum": 1, "devnum": number}
        for name, value in values.items():
            node.touch(f"/sys/devices/usb1/{folder}/{name}").write_text(f"{value}\n")
        link = node.touch("/sys/bus/usb/devices/.keep").with_name(folder.rpartition("/")[2])
        link.symlink_to(f"../../../devices/usb1/{folder}")
        node.touch(f"/dev/bus/usb/001/{number:03}")

    def bind(folder, name):
        node.touch(f"/sys/devices/usb1/{folder}/uevent").write_text(f"MAJOR=1\nDEVNAME={name}\n")
        return node.touch(f"/dev/{name}")

    def nodes():
        ids = node.kubelet.wait_for("squat.ai/x").healthy
        try:
            got = node.kubelet.allocate("squat.ai/x", ids).nodes
        except Refused:  # The set of nodes, and so its ID, has just changed.
            return None
        return [each.host_path.removeprefix(f"{node.tree.root}/dev/") for each in got]

    node.start("--device", "{name: x, groups: {usb: {vendor: 1a86, product: 7523, children: yes}}}")
    node.kubelet.wait_for("squat.ai/x")
    plug("1-1", 4, "7523"), plug("1-1/1-1.2", 5, "0001")
    bind("1-1/1-1.2/1-1.2:1.0/video4linux/video0", "video0")
    tty = bind("1-1/1-1:1.0/ttyUSB0/tty/ttyUSB0", "ttyUSB0")
    bind("1-1/1-1:1.1/input/input3/event3", "input/event3")
    until(lambda: nodes() == ["bus/usb/001/004", "input/event3", "ttyUSB0"])
    tty.unlink()
    until(lambda: nodes() == ["bus/usb/001/004", "input/event3"])
