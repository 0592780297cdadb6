"""/healthz fails when a restart would help, and only then."""

import os
import sys
import threading

from fastdp.testing import Kubelet, Refused

from fakes import on_a_disk_that_can_hang
from harness import I915, Node, fetch, free_port, until

STUCK_PLUGIN = """
import sys, threading, fastdp
scans = iter([[fastdp.Device("a")]])
def hang(*_):
    threading.Event().wait()
def scan():
    return next(scans, None) or hang()
plugin = fastdp.Plugin("a.b/c", scan, rescan_period=0.1, pre_start=hang)
fastdp.serve(plugin, args=sys.argv[1:])
"""


def test_it_names_what_is_stuck_but_forgives_what_is_only_down(node, api):
    """One test, since both halves have to wait out the watchdog's limit."""
    gpu, stuck_port, fine_port = node.tree.plug(), free_port(), free_port()
    os.mkfifo(node.tree.plug(driver="xe").sysfs / "config")  # A sensor that never answers.
    api.down = True
    with Kubelet() as absent:
        absent.stop()
        other = Node(node.tree, absent)
        other.processes = node.processes
        other.command = on_a_disk_that_can_hang(node.tree.root / "cdi")
        xe = "resources: [{name: gpu.intel.com/xe, drm: {driver: xe}}, %s]"
        flags = "--config", node.configure(xe % ""), "--dra", "--cdi", "--node-labels=", *api.flags
        fine = other.start("--query-port", fine_port, *flags)
        fine.wait_for_log("cannot publish")
        node.touch("/cdi.hang")
        node.configure(xe % "{name: a.b/i915, drm: {driver: i915}, api: device-plugin}")
        fine.wait_for_log("the disk hangs")

        node.command = [sys.executable, "-c", STUCK_PLUGIN]
        node.start("--query-port", stuck_port, "--resource", I915)
        node.kubelet.wait_for(I915), node.kubelet.wait_for("a.b/c")
        assert fetch(stuck_port, "/healthz")[0] == 200

        def allocate():
            try:
                node.kubelet.allocate("a.b/c", ["a"])
            except Refused:
                return

        threading.Thread(target=allocate, daemon=True).start()
        fine.freeze()  # Its own scanner must not meet the file that never opens.
        (gpu.sysfs / "numa_node").unlink()
        os.mkfifo(gpu.sysfs / "numa_node")
        gpu.nodes[0].chmod(0o600)
        with (gpu.sysfs / "numa_node").open("w"):  # This returns once the scanner is reading it.
            (gpu.sysfs / "numa_node").unlink()
            fine.thaw()
            until(lambda: len(fetch(stuck_port, "/healthz")[1].splitlines()) == 3, 60, 0.2)
            status, text = fetch(stuck_port, "/healthz")
        assert status == 503
        assert "drm: a scan for cards has not finished in 3" in text
        assert "custom: a scan has not finished" in text
        assert "admitting a container to a.b/c" in text
        assert fetch(fine_port, "/healthz") == (200, "ok\n")
