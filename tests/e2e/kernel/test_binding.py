"""fastdp against a real kernel's DRM devices."""

import os
import subprocess

import pytest

from fastdp.host.devscan import Tree
from fastdp.testing import Refused

from harness import FASTDP, healthy, until
from pods import PodKubelet


def test_unbind_and_bind_both_gpus(guest):
    first, second = guest.addresses
    ids = [guest.id(first), guest.id(second)]
    guest.start()
    for _ in range(2):
        guest.wait_for({ids[0]: True, ids[1]: True})
        guest.unbind(first)
        guest.wait_for({ids[0]: False, ids[1]: True})
        guest.unbind(second)
        guest.wait_for({ids[0]: False, ids[1]: False})
        assert not os.path.exists("/dev/dri")
        guest.bind(first)
        guest.wait_for({ids[0]: True, ids[1]: False})
        guest.bind(second)
    guest.wait_for({ids[0]: True, ids[1]: True})
    assert guest.allocated(second) == guest.nodes(second)


def test_numbers_change_while_a_node_is_held_open(guest):
    first, second = guest.addresses
    old_id, old_nodes = guest.id(first), guest.nodes(first)
    guest.start()
    with open(old_nodes[1], "rb", buffering=0):
        guest.unbind(first)
        guest.wait_for({old_id: False, guest.id(second): True})
        guest.bind(first)
        assert set(guest.nodes(first)).isdisjoint(old_nodes)
        guest.wait_for({guest.id(first): True, guest.id(second): True})
        assert guest.allocated(first) == guest.nodes(first)


def test_scan_tells_gpus_from_decoys(guest):
    subprocess.run(["modprobe", "-a", "vgem", "bochs"], check=True)
    try:
        cards = {card.driver: card for card in Tree("/sys", "/dev").scan()}
        assert cards.keys() == {"virtio-pci", "bochs-drm", None}
        assert (cards[None].address, cards[None].vendor) == ("vgem", None)
        assert len(cards["bochs-drm"].nodes) == 1
        gpu = cards["virtio-pci"]
        assert (gpu.vendor, gpu.device_id, gpu.ancestry[0]) == (0x1AF4, 0x1050, "pci0000:00")
        assert f"/sys{gpu.devpath}" == os.path.realpath(guest.sysfs(gpu.address))
        guest.start()
        guest.wait_for({guest.id(address): True for address in guest.addresses})
    finally:
        subprocess.run(["modprobe", "-r", "vgem", "bochs"], check=True)


def test_two_resources_swap_numbers_under_a_held_allocation(guest):
    first, second = guest.addresses
    config = guest.kubelet.root / "config.yaml"
    entries = (
        f"{{name: a.io/{n}, drm: {{addresses: '{a}'}}}}"
        for n, a in zip("ab", guest.addresses, strict=True)
    )
    config.write_text(f"resources: [{', '.join(entries)}]")

    def bind_in_order(*addresses):
        for address in addresses:
            guest.unbind(address)
        for address in addresses:
            guest.bind(address)

    bind_in_order(first, second)
    with PodKubelet() as kubelet:
        places = "--device-plugin-path", kubelet.device_plugin_path, "--kubelet-dir", kubelet.root
        daemon = guest.spawn(
            [*FASTDP, *places, "--state-dir", kubelet.root / "state", "--config", config]
        )
        until(lambda: daemon.log.count("is listening") == 2, timeout=120)
        held = [
            node.host_path for node in kubelet.run("job", "a.io/a").containers["main"].reply.nodes
        ]
        assert held == guest.nodes(first)

        bind_in_order(second, first)
        assert held == guest.nodes(second)
        with pytest.raises(Refused):  # This is before the daemon can have heard of it all.
            kubelet.start_container("job")
        daemon.wait_for_log("a.io/b: withholding")
        with pytest.raises(Refused, match="no longer a node of its GPU"):
            kubelet.start_container("job")

        bind_in_order(first, second)
        kubelet.wait_for("a.io/b", healthy(guest.id(second)))
        kubelet.wait_for("a.io/a", healthy(guest.id(first)))
        assert [node.host_path for node in kubelet.start_container("job").nodes] == held
        daemon.stop()
