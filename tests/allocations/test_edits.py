"""CDI specs and by-path links: the files behind a reply."""

import json
import os
import shutil
from pathlib import Path

import pytest

from fastdp import Node

from harness import I915, healthy, until


def resolve(node, names):
    """The edits that a runtime would find for these CDI devices."""
    try:
        specs = [json.loads(path.read_text()) for path in (node.tree.root / "cdi").glob("*.json")]
    except FileNotFoundError:  # it went as we looked
        specs = []
    known = {f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]}
    return {key: value for name in names for key, value in known.get(name, {}).items()}


def node_paths(edits):
    return tuple(Path(each["path"]) for each in edits.get("deviceNodes", ()))


def test_an_old_reply_follows_its_card(node):
    gpu = node.tree.plug()
    daemon = node.start("--cdi")
    node.kubelet.wait_for(I915)
    reply = node.kubelet.allocate(I915, ["card0-0"])
    assert (reply.nodes, reply.mounts) == ([], [])
    edits = resolve(node, reply.cdi_devices)
    assert node_paths(edits) == gpu.nodes
    assert [Path(mount["hostPath"]) for mount in edits["mounts"]] == list(gpu.links)

    node.tree.unplug(gpu)
    until(lambda: not resolve(node, reply.cdi_devices))
    gpu = node.tree.plug(render=131)
    until(lambda: node_paths(resolve(node, reply.cdi_devices)) == gpu.nodes)
    assert f"FASTDP_RENDER_NODES={gpu.nodes[1]}" in resolve(node, reply.cdi_devices)["env"]

    daemon.stop()  # a reboot: the specs are wiped and the numbers change
    shutil.rmtree(node.tree.root / "cdi")
    node.tree.unplug(gpu)
    gpu = node.tree.plug(render=140)
    node.start("--cdi").wait_for_log("is listening")
    assert node_paths(resolve(node, reply.cdi_devices)) == gpu.nodes
    assert len(os.listdir(node.tree.root / "cdi")) == 1


def test_allocate_puts_back_a_deleted_spec(node):
    gpu = node.tree.plug()
    node.start("--cdi")
    node.kubelet.wait_for(I915)
    shutil.rmtree(node.tree.root / "cdi")
    assert (
        node_paths(resolve(node, node.kubelet.allocate(I915, ["card0-0"]).cdi_devices)) == gpu.nodes
    )


def test_plain_nodes_still_work_when_specs_cannot_be_written(node):
    gpu = node.tree.plug()
    node.touch("/cdi")
    daemon = node.start("--cdi")
    node.kubelet.wait_for(I915)
    for _ in range(2):
        reply = node.kubelet.allocate(I915, ["card0-0"])
        assert (reply.nodes, reply.cdi_devices) == ([Node(path) for path in gpu.nodes], [])
    daemon.stop()
    assert daemon.log.count("giving plain device nodes instead") == 1


@pytest.mark.parametrize(("flags", "version"), [([], "0.5.0"), (["--cdi-render-group"], "0.7.0")])
def test_the_render_group_is_added_on_request(node, flags, version):
    gpu = node.tree.plug()
    node.start("--cdi", *flags)
    node.kubelet.wait_for(I915)
    names = node.kubelet.allocate(I915, ["card0-0"]).cdi_devices
    group = os.getegid() or 106
    os.chown(gpu.nodes[1], -1, group)  # as udev does, a little later
    until(lambda: resolve(node, names).get("additionalGids") == ([group] if flags else None))
    (spec,) = (node.tree.root / "cdi").glob("*.json")
    assert json.loads(spec.read_text())["cdiVersion"] == version


def links(folder):
    try:
        return {link.name: os.readlink(link) for link in Path(folder).iterdir()}
    except FileNotFoundError:  # it changed as we looked
        return None


def test_links_are_real_for_the_allocated_gpus_only_and_stay_true(node):
    node.tree.plug(links=False)
    gpu = node.tree.plug(links=False)
    daemon = node.start("--bypath", "links")
    node.kubelet.wait_for(I915)
    (mount,) = node.kubelet.allocate(I915, ["card1-0"]).mounts
    assert ":" not in mount.host_path + mount.container_path
    assert (mount.container_path, mount.read_only) == (f"{node.tree.root}/dev/dri/by-path", True)
    assert links(mount.host_path) == {
        "pci-0000:04:00.0-card": "../card1",
        "pci-0000:04:00.0-render": "../renderD129",
    }
    (both,) = node.kubelet.allocate(I915, ["card1-0", "card0-0"]).mounts
    assert len(links(both.host_path)) == 4

    daemon.stop()
    node.tree.unplug(gpu)
    gpu = node.tree.plug("0000:09:00.0", render=150)
    node.start("--bypath", "links")
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    moved = {"pci-0000:09:00.0-card": "../card1", "pci-0000:09:00.0-render": "../renderD150"}
    until(lambda: links(mount.host_path) == moved)
    node.tree.unplug(gpu)
    node.tree.plug("0000:09:00.0", render=151)
    until(lambda: "../renderD151" in (links(mount.host_path) or {}).values())
