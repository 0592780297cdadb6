"""Offers each /dev/widget* as an example.com/widget, and resets it before each container starts.

Usage: python widgets.py [DEV_DIR [DEVICE_PLUGIN_PATH]]
"""

import sys
from pathlib import Path

import fastdp

dev = Path(sys.argv[1] if sys.argv[1:] else "/dev").absolute()
sockets = sys.argv[2] if sys.argv[2:] else "/var/lib/kubelet/device-plugins"


def scan():
    for path in sorted(dev.glob("widget*")):
        yield fastdp.Device(path.name, nodes=[fastdp.Node(path)], env={"WIDGETS": str(path)})


def reset(devices):
    for device in devices:
        with (dev / device.name).open("r+") as widget:
            widget.write("reset\n")


plugin = fastdp.Plugin("example.com/widget", scan, watch=[dev], pre_start=reset)
fastdp.serve(plugin, device_plugin_path=sockets)
