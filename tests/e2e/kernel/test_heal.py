"""Repairs by a real kernel. No emulated GPU wedges, so the kernel relays that uevent for us."""

import fcntl
import os

from harness import FASTDP, healthy, until
from pods import PodKubelet

# All that the chart's pod has. Root owns the files in sysfs, so writing them takes no capability.
AS_IN_THE_CHART = "setpriv", "--bounding-set=-all,+sys_ptrace,+dac_read_search"
DRM_IOCTL_VERSION = 0xC0406400


def test_a_wedged_gpu_is_repaired_while_the_other_is_in_use(guest):
    first, second = guest.addresses
    ids, methods = [guest.id(first), guest.id(second)], guest.sysfs(first) / "reset_method"
    usual = methods.read_text()

    def wedge(how):
        card = (guest.sysfs(first) / "drm" / ids[0][:-2]).resolve()
        guest.relay(f"change@/{card.relative_to('/sys')} SUBSYSTEM=drm WEDGED={how}")
        return kubelet.wait_for(guest.resource, healthy(ids[1])).received

    def is_back():
        return kubelet.wait_for(guest.resource, healthy(*ids), timeout=60).received

    with PodKubelet() as kubelet, open(guest.nodes(second)[1], "rb", buffering=0) as in_use:
        flags = ["--resource", guest.resource, "--driver=virtio-pci", "--heal=repair"]
        flags += ["--heal-lease=", "--heal-retry=100ms", "--state-dir", kubelet.root / "state"]
        flags += ["--device-plugin-path", kubelet.device_plugin_path, "--kubelet-dir", kubelet.root]
        daemon = guest.spawn([*AS_IN_THE_CHART, *FASTDP, *flags])
        until(lambda: "is listening" in daemon.log, timeout=120)
        kubelet.run("job", guest.resource, ids[1])

        with open(guest.nodes(first)[1], "rb", buffering=0):
            wedge("bus-reset")
            daemon.wait_for_log(f"(process {os.getpid()}) has {guest.nodes(first)[1]} open")
        is_back()
        assert "applying a bus-reset" in daemon.log
        assert methods.read_text() == usual

        born = os.stat(guest.nodes(first)[0]).st_ino
        wedged_at = wedge("rebind")
        print(f"from the wedge to the offer: {is_back() - wedged_at:.2f} s")
        assert os.stat(guest.nodes(first)[0]).st_ino != born

        assert all(each.health[ids[1]] for each in kubelet.lists(guest.resource))
        assert fcntl.ioctl(in_use, DRM_IOCTL_VERSION, bytearray(64)) == 0
        daemon.stop()
