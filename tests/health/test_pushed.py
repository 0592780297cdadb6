"""Faults that the kernel announces. It relays these uevents, in a private network namespace."""

import json
import signal

import pytest

from fastdp.testing import Refused

from harness import I915, healthy, until


class Rig:
    """card0 is the subject. card1 is a marker: once its uevent shows, earlier ones were read."""

    def __init__(self, node, uevents):
        self.node, self.uevents = node, uevents
        self.gpu, self.marker = node.tree.plug(), node.tree.plug()
        self.record = node.tree.root / f"state/wedged/{self.gpu.address}.json"

    def start(self, *flags):
        self.daemon = self.node.start(*flags, under=self.uevents.inside)
        self.daemon.wait_for_log("is listening")
        self.node.kubelet.wait_for(I915)

    def restart(self, *flags):
        """Whether card0 is healthy in the very first list."""
        if self.daemon.popen.poll() is None:
            self.wait_until_saved()
        self.daemon.stop(signal.SIGKILL)
        self.node.kubelet.restart()
        before = len(self.node.kubelet.lists(I915))
        self.start(*flags)
        return self.node.kubelet.lists(I915)[before].health["card0-0"]

    def wait_until_saved(self):
        """Records are written in order, so the marker's shows that earlier ones are there."""
        record = self.record.with_name(f"{self.marker.address}.json")
        for event, saved in ("BEGIN", True), ("SUCCESSFUL", False):
            self.uevents.send("change", self.marker.sysfs, "pci", f"ERROR_EVENT={event}_RECOVERY")
            until(lambda saved=saved: record.exists() == saved)

    def drm(self, *fields, **options):
        self.uevents.about_card("change", self.gpu, *fields, **options)

    def aer(self, event):
        self.uevents.send("change", self.gpu.sysfs, "pci", f"ERROR_EVENT={event}_RECOVERY")

    def rebind(self):
        self.node.tree.unplug(self.gpu)
        self.gpu = self.node.tree.plug(self.gpu.address)

    def is_healthy(self):
        for event, health in (("BEGIN", False), ("SUCCESSFUL", True)):
            self.uevents.send("change", self.marker.sysfs, "pci", f"ERROR_EVENT={event}_RECOVERY")
            latest = self.node.kubelet.wait_for(I915, lambda d, h=health: d.health["card1-0"] == h)
        return latest.health["card0-0"]


@pytest.fixture
def rig(node, uevents):
    return Rig(node, uevents)


def test_a_wedge_lasts_until_the_driver_is_bound_again(rig, node):
    rig.start("--shared-dev-num", 4, "--health-hold-down", 0, "--health-period", "10ms")
    for _ in range(2):
        rig.drm("WEDGED=rebind,bus-reset")
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) < 8)
    assert len(node.kubelet.lists(I915)[1].healthy) == 4
    with pytest.raises(Refused, match=r"wedged \(recovery: rebind,bus-reset\)"):
        node.kubelet.allocate(I915, ["card0-3"])
    rig.drm("WEDGED=none")
    rig.gpu.nodes[0].chmod(0o600)
    assert not rig.is_healthy()
    rig.daemon.wait_for_log("card1 (0000:04:00.0) is healthy again")
    assert rig.daemon.log.count("card0 (0000:03:00.0) is unhealthy") == 1
    rig.rebind()
    node.kubelet.wait_for(I915, lambda devices: len(devices.healthy) == 8)


@pytest.mark.parametrize(
    "fields", ["WEDGED=none", "HOTPLUG=1", "L3_PARITY_ERROR=1", "SYNTH_UUID=0 WEDGED=rebind"]
)
def test_what_is_no_fault(rig, fields):
    rig.start()
    rig.drm(fields)
    assert rig.is_healthy()


def test_a_process_cannot_pose_as_the_kernel(rig):
    rig.start()
    rig.drm("WEDGED=rebind", sender="process")
    assert rig.is_healthy()
    rig.drm("WEDGED=rebind", sender="kernel")
    assert not rig.is_healthy()


def test_a_reset_and_a_recovery_at_once(rig, node):
    rig.start()
    rig.drm("ERROR=1"), rig.drm("RESET=1"), rig.aer("BEGIN")
    assert not rig.is_healthy()
    with pytest.raises(Refused, match="resetting it; PCIe error recovery is under way"):
        node.kubelet.allocate(I915, ["card0-0"])
    rig.drm("ERROR=0")
    assert not rig.is_healthy()
    rig.aer("SUCCESSFUL")
    assert rig.is_healthy()


def test_a_driver_with_no_handler_keeps_its_gpu(rig, node):
    rig.start("--health-hold-down", "50ms")
    rig.aer("FAILED")
    rig.daemon.wait_for_log("a PCIe error that its driver does not handle")
    rig.daemon.wait_for_log("is healthy again")
    until(lambda: not rig.record.exists())


def test_a_recovery_that_really_failed_lasts(rig):
    rig.start("--health-hold-down", 0)
    rig.aer("BEGIN"), rig.aer("FAILED")
    assert not rig.is_healthy()
    assert not rig.restart()
    rig.aer("SUCCESSFUL")
    assert rig.is_healthy()
    assert rig.restart()


def test_a_restart_in_the_middle_of_a_recovery(rig):
    rig.start("--health-hold-down", 0)
    rig.aer("BEGIN")
    assert not rig.is_healthy()
    assert not rig.restart("--health-hold-down", 0)
    rig.aer("FAILED")
    rig.daemon.wait_for_log("PCIe error recovery failed")


def test_a_wedge_outlives_the_daemon_but_not_a_rebind(rig):
    rig.start()
    rig.drm("WEDGED=bus-reset")
    assert not rig.is_healthy()
    assert not rig.restart()
    rig.daemon.wait_for_log("wedged (recovery: bus-reset)")
    assert rig.restart("--disable-checks", "wedge")
    assert not rig.restart()
    rig.daemon.stop(signal.SIGKILL)
    rig.rebind()
    assert rig.restart()


def test_a_reboot_clears_a_wedge(rig, node):
    boot_id = node.touch("/proc/sys/kernel/random/boot_id")
    boot_id.write_text("one\n")
    rig.start()
    rig.drm("WEDGED=rebind")
    assert not rig.is_healthy()
    boot_id.write_text("two\n")
    assert rig.restart()


def test_a_wedge_from_before_a_rebind_is_void_however_late_it_is_read(rig, node, uevents):
    rig.start()
    rig.daemon.freeze()
    rig.drm("WEDGED=rebind")
    uevents.about_card("remove", rig.gpu)
    rig.rebind()
    rig.daemon.thaw()
    until(rig.is_healthy)
    assert rig.restart()


def test_a_wedge_read_before_its_card_was_seen(node, uevents):
    daemon = node.start("--resource", I915, under=uevents.inside)
    node.kubelet.wait_for(I915)
    daemon.freeze()
    uevents.about_card("change", node.tree.plug(), "WEDGED=rebind")
    daemon.thaw()
    node.kubelet.wait_for(I915, lambda devices: devices.health == {"card0-0": False})


def test_format_1_opens(rig):
    """The record as released. Later formats must keep this passing."""
    rig.start()
    rig.drm("WEDGED=rebind")
    assert not rig.is_healthy()
    rig.wait_until_saved()
    written = json.loads(rig.record.read_text())
    fault = {"check": "wedge", "reason": "as of format 1", "since": 1798000000.5}
    record = {
        "version": 1,
        "boot_id": written["boot_id"],
        "node": written["node"],
        "faults": [fault],
    }
    rig.record.write_text(json.dumps(record))
    assert not rig.restart()
    rig.daemon.wait_for_log("is unhealthy: as of format 1")


@pytest.mark.parametrize("text", ["", '{"version": 1', '{"version": 1}', "[" * 60000], ids=len)
def test_a_damaged_record_is_set_aside(rig, text):
    rig.record.parent.mkdir(parents=True)
    rig.record.write_text(text)
    rig.start()
    assert rig.is_healthy()
    assert f"{rig.record} is damaged" in rig.daemon.log
    assert rig.record.with_suffix(".json.damaged").read_text() == text


def test_a_later_releases_record_is_left_alone(rig):
    rig.record.parent.mkdir(parents=True)
    rig.record.write_text('{"version": 2}')
    rig.start()
    assert rig.record.exists()
    assert "a later release wrote it" in rig.daemon.log


def test_carries_on_with_no_state_directory(rig, node):
    node.touch("/state")
    rig.start()
    rig.drm("WEDGED=rebind")
    assert not rig.is_healthy()
    rig.daemon.stop()
    assert rig.daemon.log.count("a restart would forget a wedged GPU") == 1


@pytest.mark.parametrize(("check", "fields"), [("wedge", "WEDGED=rebind"), ("reset", "RESET=1")])
def test_checks_can_be_switched_off(rig, check, fields):
    rig.start("--disable-checks", check)
    rig.drm(fields)
    assert rig.is_healthy()


def test_the_aer_check_can_be_switched_off(rig, node, uevents):
    rig.start("--disable-checks", "AER")
    rig.aer("BEGIN")
    uevents.about_card("change", rig.marker, "RESET=1")
    node.kubelet.wait_for(I915, healthy("card0-0"))
