"""Faults that have to be read from sysfs."""

import itertools
import os
import time

import psutil
import pytest

from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.host.devscan import Tree
from fastdp.kinds.drm.sensors import Sensors

from harness import I915, healthy, listed, until

QUICKLY = "--health-period", "10ms", "--health-hold-down", "30ms"
ONES, ALIVE = b"\xff" * 64, b"\x86\x80\xa0\x56" + bytes(60)


def put(gpu, name, content):
    """Replaces a sysfs file in one step, as the kernel's values change."""
    path = gpu.sysfs / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("new").write_bytes(content if isinstance(content, bytes) else content.encode())
    path.with_name("new").rename(path)


def sensors(tree, *flags):
    card = Tree(f"{tree.root}/sys", f"{tree.root}/dev").scan()[-1]
    return Sensors(card, f"{tree.root}/sys", to_config(Flags(flags)).health)


def faults(tree, *flags):
    """A function that polls the last card once."""
    read = sensors(tree, *flags).read
    return lambda: {check: reason for check, reason in read().items() if reason}


@pytest.mark.parametrize(
    ("check", "file", "bad", "reason"),
    [
        ("bus", "config", ONES, "it has fallen off the bus"),
        ("survivability", "survivability_mode", "Runtime\n", "it is in survivability mode"),
        ("temperature", "hwmon/hwmon3/temp1_input", "100500\n", "temp1 reached 100.5 C"),
    ],
    ids=["bus", "survivability", "temperature"],
)
def test_a_fault_comes_and_goes_for_all_shares(node, check, file, bad, reason):
    gpu = node.tree.plug()
    daemon = node.start(*QUICKLY, "-health-management", "--shared-dev-num", 4)
    node.kubelet.wait_for(I915)
    put(gpu, file, bad)
    node.kubelet.wait_for(I915, healthy())
    assert faults(node.tree, "-health-management")().keys() == {check}
    assert faults(node.tree, "-health-management", "--disable-checks", check)() == {}
    (gpu.sysfs / file).unlink()
    daemon.wait_for_log("is healthy again")
    node.kubelet.wait_for(I915, lambda devices: devices.healthy)
    assert [len(each.healthy) for each in node.kubelet.lists(I915)] == [4, 0, 4]
    assert daemon.log.count(f"is unhealthy: {reason}") == 1


def test_the_hold_down_is_kept(node):
    gpu = node.tree.plug()
    put(gpu, "config", ONES)
    node.start("--health-period", "10ms", "--health-hold-down", "0.5")
    node.kubelet.wait_for(I915, healthy())
    mended = time.perf_counter()
    put(gpu, "config", ALIVE)
    assert node.kubelet.wait_for(I915, healthy("card0-0")).received >= mended + 0.5


def test_a_new_card_is_polled_at_once_and_a_rebound_one_starts_afresh(node):
    node.start("--resource", I915, "--health-period", "60m", "--health-hold-down", "60m")
    node.kubelet.wait_for(I915)
    gpu = node.tree.plug(driver="other")
    node.tree.unplug(gpu)
    put(gpu, "config", ONES)
    gpu = node.tree.plug()
    node.kubelet.wait_for(I915, listed({"card0-0": False}))
    node.tree.unplug(gpu)
    put(gpu, "config", ALIVE)
    node.tree.plug()
    node.kubelet.wait_for(I915, listed({"card0-0": True}))


def test_a_stuck_read_delays_neither_events_nor_other_gpus(node):
    stuck, other, unplugged = (node.tree.plug() for _ in range(3))
    os.mkfifo(stuck.sysfs / "config")
    daemon = node.start(*QUICKLY)
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0", "card2-0"))
    threads = psutil.Process(daemon.pid).num_threads()
    put(other, "config", ONES)
    node.tree.unplug(unplugged)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    daemon.wait_for_log("a health read of 0000:03:00.0 is stuck")
    assert psutil.Process(daemon.pid).num_threads() <= threads + 6  # after a hundred polls
    assert daemon.stop() == 0


def test_new_uncorrectable_errors_only(tree):
    gpu = tree.plug(driver="amdgpu")
    poll, switched_off = faults(tree), faults(tree, "--disable-checks=ras")
    for text, new in [
        ("ue: 3\nce: 0\nde: 0\n", False),  # from before we started
        ("ue: 3\nce: 9\nde: 0\n", False),
        ("ue: 3\nce: 9\nde: 1\n", True),
        ("Query currently inaccessible\n", False),
        ("ue: 4\nce: 9\n", True),
        ("ue: 4\nce: 9\n", False),
        ("ue: 0\nce: 0\n", False),
        ("ue: 1\nce: 0\n", True),
    ]:
        put(gpu, "ras/umc_err_count", text)
        assert poll() == ({"ras": "new uncorrectable errors in umc"} if new else {})
        assert switched_off() == {}


@pytest.mark.parametrize(
    ("flags", "hot"),
    [
        ("", None),
        ("-temp-limit=90", None),
        ("-temp-limit=89", "mem reached 90 C, above the limit of 89 C"),
        ("-gpu-temp-limit=85", None),
        ("-gpu-temp-limit=79", "junction reached 80 C, above the limit of 79 C"),
        ("-memory-temp-limit=70", "mem reached 90 C, above the limit of 70 C"),
        ("-temp-limit=85 -memory-temp-limit=95", "mem reached 90 C, above the limit of 85 C"),
        ("-temp-limit=1 -health-management=false", None),
    ],
)
def test_temperature_limits(tree, flags, hot):
    gpu = tree.plug()
    for number, (label, degrees) in enumerate([("edge", 60), ("junction", 80), ("mem", 90)], 1):
        put(gpu, f"hwmon/hwmon0/temp{number}_label", f"{label}\n")
        put(gpu, f"hwmon/hwmon0/temp{number}_input", f"{degrees}000\n")
    assert faults(tree, "-health-management", *flags.split())().get("temperature") == hot


@pytest.mark.parametrize("flag", ["-temp-limit=110", "-gpu-temp-limit=110"])
def test_one_flag_raises_a_limit(tree, flag):
    put(tree.plug(), "hwmon/hwmon0/temp1_input", "105000")
    assert faults(tree, "-health-management", flag)() == {}


def test_a_sleeping_gpu_is_not_touched(tree):
    gpu = tree.plug(driver="amdgpu")
    put(gpu, "power/runtime_status", "suspended\n")
    for name in ("config", "ras/umc_err_count", "hwmon/hwmon0/temp1_input"):
        (gpu.sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(gpu.sysfs / name)  # opening one would hang the test
    assert faults(tree, "-health-management")() == {}


def test_a_healthy_vf_is_on_the_bus(tree):
    vf = tree.plug(pf=tree.plug(vfs=1))
    put(vf, "config", b"\xff" * 4 + bytes(60)), put(vf, "enable", "1\n")
    assert faults(tree)() == {}
    put(vf, "config", ONES)
    assert faults(tree)().keys() == {"bus"}


def test_a_gpu_that_a_link_reset_left_without_addresses(tree):
    """These are the bytes of an emulated GPU, before and after a fatal PCIe error."""
    before = bytes.fromhex("f41a5010 07051000 01008003" + "0" * 16 + "000020fe" + "0" * 16)
    before += bytes.fromhex("0c0080fe") + bytes(28)
    after = bytes.fromhex("f41a5010 00001000 01008003" + "0" * 40 + "0c") + bytes(31)
    not_decoding = before[:4] + after[4:6] + before[6:]  # The VGA arbiter may do this.
    gpu = tree.plug()
    for config, enable, is_faulty in [
        (before, "1\n", False),
        (after, "1\n", True),
        (after, "0\n", False),
        (not_decoding, "1\n", False),
    ]:
        put(gpu, "config", config), put(gpu, "enable", enable)
        assert ("link was reset" in str(faults(tree)().get("bus"))) == is_faulty


@pytest.mark.parametrize(("control", "is_read_again"), [("on", True), ("auto", False)])
def test_an_idle_amdgpu_is_given_time_to_suspend(tree, control, is_read_again):
    gpu = tree.plug(driver="amdgpu")
    put(gpu, "power/control", control), put(gpu, "config", ALIVE)
    poll = faults(tree)
    assert poll() == {}
    put(gpu, "config", ONES)
    assert ("bus" in poll()) == is_read_again


@pytest.mark.parametrize("driver", ["i915", "amdgpu"])
def test_a_bus_fault_ends_even_if_the_gpu_then_goes_to_sleep(tree, driver):
    gpu = tree.plug(driver=driver)
    put(gpu, "power/control", "auto\n"), put(gpu, "config", ONES)
    read = sensors(tree).read
    assert read()["bus"]
    put(gpu, "power/runtime_status", "suspended\n"), put(gpu, "config", ALIVE)
    assert read()["bus"] is None
    assert "bus" not in read()


def test_an_amdgpu_that_sleeps_has_finished_its_reset(tree):
    gpu = tree.plug(driver="amdgpu")
    put(gpu, "power/control", "auto\n"), put(gpu, "power/runtime_status", "suspended\n")
    assert sensors(tree).read()["reset"] is None


def test_unreadable_files_are_no_fault(tree):
    gpu = tree.plug(driver="amdgpu")
    (gpu.sysfs / "config").mkdir()
    put(gpu, "ras", "")
    put(gpu, "hwmon/hwmon0/temp1_input", b"\xff error")
    assert faults(tree, "-health-management")() == {}


def test_the_memory_errors_of_an_mi300_count_under_their_later_name(node):
    counts = node.tree.plug(driver="amdgpu", vendor=0x1002).sysfs / "ras/aca_umc"
    counts.parent.mkdir(), counts.write_text("ue: 0\nce: 0\nde: 0\n")
    daemon = node.start("--resource=amd.com/gpu", "--health-period=10ms")
    errors = itertools.count(1)

    def is_reported():
        counts.with_name("new").write_text(f"ue: {next(errors)}\nce: 0\nde: 0\n")
        counts.with_name("new").rename(counts)
        return "new uncorrectable errors in umc" in daemon.log

    until(is_reported)
