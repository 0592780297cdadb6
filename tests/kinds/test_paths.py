"""Device nodes by path and USB ID, in generic-device-plugin's format."""

import hashlib
import json
import shutil

from fastdp import Mount, Node

from harness import I915, REPO, healthy, listed, refusal

THING = "squat.ai/thing"


def sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


def device(*groups, name="thing"):
    return "--device", json.dumps({"name": name, "groups": groups})


def paths(*globs):
    return {"paths": [{"path": each} if isinstance(each, str) else each for each in globs]}


def test_the_serial_example(node):
    serial = "squat.ai/serial"
    node.tree.plug()
    usb = node.touch("/dev/ttyUSB0")
    node.start("--config", REPO / "examples/serial.yaml")
    first = sha1("0/dev/ttyUSB0")
    node.kubelet.wait_for(serial, listed({first: True}))
    assert node.kubelet.allocate(serial, [first]).nodes == [Node(usb, permissions="mrw")]
    node.touch("/dev/ttyACM3")
    node.kubelet.wait_for(serial, healthy(first, sha1("0/dev/ttyACM3")))
    usb.unlink()
    node.kubelet.wait_for(serial, listed({sha1("0/dev/ttyACM3"): True}))
    assert len(node.sockets()) == 1  # and none for the GPU


def test_the_fuse_example(node):
    node.touch("/dev/fuse")
    node.start("--config", REPO / "examples/fuse.yaml", "--domain", "example.com")
    node.kubelet.wait_for("example.com/fuse", healthy(*(sha1(f"{n}/dev/fuse") for n in range(10))))


def test_the_nvidia_example(node):
    controls = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    node.touch(*(f"/dev/{name}" for name in ["nvidia0", "nvidia1", *controls]))
    node.start("--config", REPO / "examples/nvidia.yaml")
    got = node.kubelet.allocate("nvidia.com/gpu", node.kubelet.wait_for("nvidia.com/gpu").healthy)
    assert [each.host_path for each in got.nodes] == [
        f"{node.tree.root}/dev/{name}" for name in ["nvidia0", "nvidia1", *controls]
    ]
    cuda = Mount("/usr/lib/x86_64-linux-gnu/libcuda.so.1", "/usr/local/nvidia/lib64/libcuda.so.1")
    assert cuda in got.mounts
    assert got.env == {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}


def test_pairing_limits_options_and_mounts(node):
    node.touch("/dev/a1", "/dev/a10", "/dev/a2", "/dev/b0", "/dev/lib")
    group = paths(
        {"path": "/dev/a*", "mountPath": "/dev/in/", "permissions": "r"},
        {"path": "/dev/b*", "mountPath": "/dev/b", "limit": 2},
        {"path": "/dev/c*", "optional": True},
        {"path": "/dev/lib", "type": "Mount", "readOnly": True, "limit": 9},
    )
    node.start(*device(group, paths("/dev/a1", "/dev/absent")))
    ids = [sha1(f"0/dev/{name}/dev/b0/dev/lib") for name in ("a1", "a10")]
    node.kubelet.wait_for(THING, healthy(*ids))
    got, dev = node.kubelet.allocate(THING, ids[1:]), node.tree.root / "dev"
    assert got.nodes == [
        Node(dev / "a10", "/dev/in/a10", permissions="r"),
        Node(dev / "b0", "/dev/b", permissions="mrw"),
    ]
    assert got.mounts == [Mount(dev / "lib")]


def test_wildcards_in_directories_that_come_later(node):
    node.start(*device(paths("/dev/dvb/adapter*/front[^x]")))
    node.kubelet.wait_for(THING, listed({}))
    for _ in range(2):
        node.touch(
            "/dev/dvb/adapter0/frontx", "/dev/dvb/adapter0/front0", "/dev/dvb/adapter1/front0"
        )
        both = [sha1(f"0/dev/dvb/adapter{n}/front0") for n in (0, 1)]
        node.kubelet.wait_for(THING, healthy(*both))
        sent = len(node.kubelet.lists(THING))
        (node.tree.root / "dev/dvb/adapter0/front0").unlink()
        node.kubelet.wait_for(THING, healthy(both[1]))
        assert len(node.kubelet.lists(THING)) == sent + 1
        shutil.rmtree(node.tree.root / "dev/dvb")
        node.kubelet.wait_for(THING, listed({}))


def test_usb(node):
    def plug(port, number, product, serial):
        values = {"idVendor": "0403", "idProduct": product, "busnum": 1, "devnum": number}
        for name, value in {**values, "serial": serial}.items():
            node.touch(f"/sys/bus/usb/devices/{port}/{name}").write_text(f"{value}\n")
        return node.touch(f"/dev/bus/usb/001/{number:03}")

    node.touch("/sys/bus/usb/devices/1-1:1.0/bInterfaceClass")
    usb = "[{vendor: 0403, product: 6001, serial: 0010}, {vendor: '0403', product: 000F}]"
    node.start("--device", f"name: thing\ngroups:\n- usb: {usb}")
    node.kubelet.wait_for(THING, listed({}))
    plug("1-1", 4, "6001", "8")
    nodes = [plug("1-2", 12, "6001", "0010"), plug("1-3", 5, "000f", "")]
    both = sha1("0/dev/bus/usb/001/012/dev/bus/usb/001/005")
    node.kubelet.wait_for(THING, listed({both: True}))
    assert node.kubelet.allocate(THING, [both]).nodes == [Node(path) for path in nodes]
    nodes[0].unlink()  # while sysfs still lists it
    node.kubelet.wait_for(THING, listed({sha1("0/dev/bus/usb/001/005"): True}))


def test_a_link_that_comes_late_never_shares_its_node(node):
    zigbee, serial, port = "squat.ai/zigbee", "squat.ai/serial", sha1("0/dev/ttyUSB0")
    link = node.tree.root / "dev/zigbee"
    daemon = node.start(
        *device(paths("/dev/zigbee"), name="zigbee"), *device(paths("/dev/ttyUSB*"), name="serial")
    )
    node.kubelet.wait_for(zigbee), node.kubelet.wait_for(serial)
    usb = node.touch("/dev/ttyUSB0")
    link.symlink_to("ttyUSB0")
    node.kubelet.wait_for(zigbee, healthy(sha1("0/dev/zigbee")))
    usb.unlink()  # which leaves the link dangling
    node.kubelet.wait_for(zigbee, listed({}))

    link.unlink()
    node.touch("/dev/ttyUSB0")
    node.kubelet.wait_for(serial, healthy(port))
    link.symlink_to("ttyUSB0")
    daemon.wait_for_log("ttyUSB0 is squat.ai/zigbee, so not squat.ai/serial")
    node.kubelet.wait_for(serial, listed({}))
    node.kubelet.wait_for(zigbee, healthy(sha1("0/dev/zigbee")))


def test_a_gpus_nodes_and_their_folder_are_one_device(node):
    node.tree.plug()
    found = node.listing(
        *device(paths("/dev/dri/card*"), name="cards"),
        *device(paths("/dev/dri/renderD*"), paths("/dev/dri"), name="rest"),
    )
    assert [name for name, each in found.items() if each["resource"]] == ["/dev/dri/card0"]


def test_a_pf_whose_vfs_may_go_is_not_given_away_by_path(node):
    node.tree.plug(vfs=2)
    found = node.listing("--resource", I915, *device(paths("/dev/dri/renderD*")))
    assert found["/dev/dri/renderD128"]["skipped"] == f"0000:03:00.0 is {I915}, so not {THING}"


def test_all_of_dev_can_be_a_mount(node):
    assert list(node.listing(*device(paths({"path": "/dev", "type": "Mount"})))) == ["/dev"]


def test_a_list_that_is_too_long_is_refused(node):
    node.touch("/dev/ttyUSB0", "/dev/ttyUSB1")
    line = refusal(*node.flags(), *device({"count": 50_000, **paths("/dev/ttyUSB*")}))
    assert f"{THING}: a list of 100000 IDs could pass the kubelet's limit" in line


def test_a_node_joins_one_resource_under_any_name(node):
    node.touch("/dev/ttyUSB0", "/dev/snd/controlC0", "/dev/snd/pcmC0D0c", "/dev/snd/pcmC0D0p")
    (node.tree.root / "dev/zigbee").symlink_to("ttyUSB0")
    node.tree.plug(), node.tree.plug(driver="xe")
    found = node.listing(
        *device(paths("/dev/zigbee"), name="zigbee"),
        *device(paths("/dev/ttyUSB*"), name="serial"),
        *device(paths("/dev/snd/controlC0", "/dev/snd/pcm*c"), name="capture"),
        *device(paths("/dev/snd/controlC0", "/dev/snd/pcm*p"), name="play"),
        *device(paths("/dev/dri/renderD*"), paths("/dev/dri"), name="dri"),
        *("--resource", I915),
    )
    assert {name: each["resource"] for name, each in found.items()} == {
        "card0": I915,
        "card1": None,
        "/dev/zigbee": "squat.ai/zigbee",
        "/dev/ttyUSB0": None,
        "/dev/snd/controlC0+/dev/snd/pcmC0D0c": "squat.ai/capture",
        "/dev/snd/controlC0+/dev/snd/pcmC0D0p": "squat.ai/play",
        "/dev/dri/renderD128": None,
        "/dev/dri/renderD129": "squat.ai/dri",
        "/dev/dri": None,
    }
    assert found["/dev/ttyUSB0"]["skipped"] == "ttyUSB0 is squat.ai/zigbee, so not squat.ai/serial"
