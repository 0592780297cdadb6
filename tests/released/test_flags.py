"""The command line and the config file."""

import json
import os
import re

import psutil
import pytest

from fastdp import Mount, Node

from harness import fetch, free_port, run, until

SWITCHES = """
    enable-monitoring cdi cdi-render-group dra share-mode dra-evict health-management usage
    delete-rejected-pods version help json watch logtostderr alsologtostderr wsl
"""
DEFAULTS = """
    domain=squat.ai monitoring-mode=single shared-dev-num=1 allocation-policy=none bypath=single
    health-period=5s health-hold-down=15s temp-limit=100 gpu-temp-limit=100 memory-temp-limit=100
    query-addr=127.0.0.1 sample-period=1s allocation-check-period=30s registration=kubelet v=0
    device-plugin-path=/var/lib/kubelet/device-plugins kubelet-dir=/var/lib/kubelet
    state-dir=/var/lib/fastdp cdi-dir=/var/run/cdi
"""
OTHERS = """
    resource=a.io/b driver=i915 resource=a.io/c driver=xe dummy-devices= config= allow-ids=0x56a0
    device={"name":"d","groups":{"paths":{"path":"/dev/d"}}} deny-ids= dra-driver= probe-port=1
    device={"name":"e","groups":{"paths":{"path":"/dev/e"}}} query-port=2 node-labels=a=b
    disable-checks=wedge,reset,aer,bus,survivability,ras,temperature,cordon kubeconfig= dev-root=
    hostname-override=n1 prefix= reason=why stderrthreshold=INFO vmodule=a=1 xpumd-endpoint=
"""


@pytest.mark.parametrize(("dash", "off", "gap"), [("--", "--no{}", " "), ("-", "-{}=false", "=")])
def test_every_flag_is_accepted(node, dash, off, gap):
    pairs = [each.split("=", 1) for each in (DEFAULTS + OTHERS).split()]
    assert len({*dict(pairs), *SWITCHES.split()}) == 55
    words = [word for name, value in pairs for word in f"{dash}{name}{gap}{value}".split(" ")]
    node.tree.plug(), node.tree.plug(driver="xe"), node.touch("/dev/d", "/dev/e")
    # The last value wins, so the node's own places replace the defaults.
    result = run("list", *words, *map(off.format, SWITCHES.split()), *node.flags(), f"{dash}json")
    assert result.returncode == 0, result.stderr
    found = {device["resource"] for device in json.loads(result.stdout)["devices"]}
    assert found == {"a.io/b", "a.io/c", "squat.ai/d", "squat.ai/e"}


def test_help_shows_the_commands_and_the_defaults():
    text = run("--help").stdout
    for command in ("list", "status", "cordon", "uncordon", "demo"):
        assert f"fastdp {command} " in text
    shown = re.findall(r"^ +--?([a-z-]+) .*\[(.+)\]$", text, re.MULTILINE)
    assert set(DEFAULTS.split()) <= set(map("=".join, shown))


@pytest.mark.parametrize(
    "choices",
    [
        "--allocation-policy balanced --bypath all --monitoring-mode split --registration watcher",
        "--allocation-policy packed --bypath links --query-addr *",
        "--bypath none --dra --dra-driver a.io --share-mode --dra-evict --hostname-override n1",
    ],
)
def test_every_choice_is_accepted(node, choices):
    node.tree.plug(driver="xe")
    assert node.listing(*choices.split())["card0"]["resource"] == "gpu.intel.com/xe"


def test_the_environment_names_the_node_and_the_probe_address(node, api):
    port, env = free_port(), {**os.environ, "NODE_NAME": "n1", "POD_IP": "127.0.0.1"}
    flags = "--kubeconfig", api.kubeconfig, "--node-labels", "a=b", "--probe-port", port
    daemon = node.start(*flags, env=env)
    until(lambda: api.objects["/api/v1/nodes/n1"]["metadata"].get("labels") == {"a": "b"})
    until(lambda: fetch(port, "/healthz")[0] == 200)
    sockets = psutil.Process(daemon.pid).net_connections("tcp")
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]


CONFIG = """
    domain: a.io
    resources:
    - {name: a.io/ids, drm: {vendor: intel, device_ids: [9a49, 39498], exclude: ["04:00.0"]}}
    - {name: a.io/amd, drm: {vendor: amd}, memory: 8Gi}
    - {name: a.io/nvidia, drm: {vendor: nvidia}}
    - {name: a.io/pf, drm: {sriov: pf, driver: xe}}
    - {name: a.io/vf, drm: {sriov: vf}}
    - {name: a.io/dummy, dummy: dummy.json, shares: 2, policy: packed}
    - name: a.io/extra
      drm: {addresses: ["0000:04:00.0"]}
      extra:
        devices: [/x/a, {path: /x/b, mountPath: /b, permissions: r}]
        mounts: [/x/c, {path: /x/d, mountPath: /d, readOnly: false}]
        env: {A: 1.10}
    - {name: a.io/usb, groups: [{usb: [{vendor: 0403, product: 6001, serial: S1}]}]}
    devices:
    - name: paths
      groups:
      - count: 0
        paths:
        - {path: /dev/p*, mountPath: /in/, type: Device}
        - {path: /dev/q, mountPath: /q, permissions: r, limit: 2}
        - {path: /dev/r, mountPath: /r, type: Mount, limit: 2}
        - {path: /dev/s, mountPath: /s, type: Mount, limit: 2, readOnly: true}
        - {path: /dev/absent, optional: true}
"""


def test_every_config_key_has_its_effect(node, kubelet, assert_has):
    plug, dev = node.tree.plug, node.tree.root / "dev"
    for device in (0x9A49, 0x9A49, 0x9A4A):
        plug(device=device, links=False)
    plug(vendor=0x1002, driver="amdgpu"), plug(vendor=0x10DE, driver="nouveau")
    plug(pf=plug(driver="xe", vfs=1), driver="xe")
    node.touch("/dev/p0", "/dev/p1", "/dev/q", "/dev/r", "/dev/s", "/dev/bus/usb/001/002")
    usb = {"idVendor": "0403", "idProduct": "6001", "busnum": "1", "devnum": "2", "serial": "S1"}
    for name, text in usb.items():
        node.touch(f"/sys/bus/usb/devices/1-1/{name}").write_text(text)
    node.touch("/dummy.json").write_text('[{"name": "d"}, {"NAME": "e", "Health": "healthy"}]')
    flags = "--config", node.configure(CONFIG)
    node.start(*flags)
    for name, ids in {
        "ids": ["card0-0", "card2-0"],
        "extra": ["card1-0"],
        "amd": ["card3-0"],
        "nvidia": ["card4-0"],
        "pf": ["card5-0"],
        "vf": ["card6-0"],
        "dummy": ["d-0", "d-1", "e-0", "e-1"],
        "usb": ["b2958e49b5b8886594a55c1a54f780ed77ed695f"],
        "paths": [
            "d34c1e78fb5bc41501e114042a207cd7e889e5da",
            "e131c65f3513b6bb1118b263f24989ee1ba77ed7",
        ],
    }.items():
        assert sorted(kubelet.wait_for(f"a.io/{name}").healthy) == sorted(ids)
    assert node.listing(*flags)["card3"]["vram_bytes"] == 8 << 30
    assert kubelet.prefer("a.io/dummy", 1, available=["d-0", "d-1", "e-1"]) == ["e-1"]
    assert_has(kubelet.allocate("a.io/dummy", ["d-1", "e-0"]).env, {"DUMMY_DEVICES": "d,e"})
    got = kubelet.allocate("a.io/extra", ["card1-0"])
    assert got.nodes[2:] == [Node("/x/a"), Node("/x/b", "/b", permissions="r")]
    assert got.mounts == [Mount("/x/c"), Mount("/x/d", "/d", read_only=False)]
    assert got.env["A"] == "1.10"
    got = kubelet.allocate("a.io/paths", ["d34c1e78fb5bc41501e114042a207cd7e889e5da"])
    assert got.nodes == [
        Node(dev / "p0", "/in/p0", permissions="mrw"),
        Node(dev / "q", "/q", permissions="r"),
    ]
    assert got.mounts == [Mount(dev / "r", "/r", read_only=False), Mount(dev / "s", "/s")]
