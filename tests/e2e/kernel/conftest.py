"""These tests run inside lab/vm.sh. They break real devices, so they refuse to run elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import FASTDP, REPO, Node, until


class Guest(Node):
    resource = "example.com/gpu"
    addresses = ("0000:01:00.0", "0000:02:00.0")
    driver = Path("/sys/bus/pci/drivers/virtio-pci")

    def start(self, *arguments):
        flags = ["--resource", self.resource, "--driver", "virtio-pci", *arguments]
        flags += ["--state-dir", self.kubelet.root / "state"]
        daemon = self.spawn(
            [*FASTDP, "--device-plugin-path", self.kubelet.device_plugin_path, *flags]
        )
        until(lambda: "is listening" in daemon.log, timeout=120)
        self.kubelet.wait_for(self.resource)
        return daemon

    def sysfs(self, address):
        return Path("/sys/bus/pci/devices", address)

    def nodes(self, address):
        names = os.listdir(self.sysfs(address) / "drm")
        return sorted(f"/dev/dri/{name}" for name in names if not name.startswith("control"))

    def id(self, address):
        return f"{Path(self.nodes(address)[0]).name}-0"

    def unbind(self, address):
        (self.driver / "unbind").write_text(address)

    def bind(self, address):
        (self.driver / "bind").write_text(address)

    def relay(self, uevent):
        command = [sys.executable, REPO / "tests/relay.py"]
        subprocess.run(command, input=f"kernel {uevent}\n", text=True, check=True)

    def wait_for(self, health):
        self.kubelet.wait_for(self.resource, lambda devices: devices.health == health)

    def allocated(self, address):
        nodes = self.kubelet.allocate(self.resource, [self.id(address)]).nodes
        return [node.host_path for node in nodes]


@pytest.fixture
def guest(kubelet):
    assert os.environ.get("FASTDP_GUEST"), "run this through `make e2e`"
    guest = Guest(None, kubelet)
    yield guest
    guest.close()
    for address in guest.addresses:
        if not (guest.driver / address).exists():
            guest.bind(address)
        until(lambda address=address: (guest.sysfs(address) / "drm").exists())
