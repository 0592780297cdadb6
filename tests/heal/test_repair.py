"""`--heal repair`, on a fake driver. tests/e2e/kernel has a real one."""

import os
import signal
import sys

import pytest

from fakes import on_a_disk_that_can_hang
from harness import I915, Queried, Uevents, healthy, until
from healing import QUICK

BOTH = healthy("card0-0", "card1-0")
REBIND = [("unbind", "0000:03:00.0"), ("bind", "0000:03:00.0")]

# It notes each write to sysfs, and takes the signal before the step that has this number.
_STEPPED = """
import os, sys
from fastdp.cli import main
last, number, steps = int(sys.argv.pop(1)), int(sys.argv.pop(1)), []
def hook(event, arguments):
    if event not in ("open", "os.rename", "os.remove"):
        return
    path = str(arguments[event == "os.rename"])
    if "/heal-v1/" in path and event != "open" or "/sys/" in path and arguments[2] & os.O_WRONLY:
        if len(steps) == last:
            os.kill(os.getpid(), number)
        steps.append(path)
        os.write(2, f"step: {os.path.basename(path)}\\n".encode() * ("/sys/" in path))
sys.addaudithook(hook)
main()
"""


def stepped(last=-1, number=signal.SIGKILL):
    return [sys.executable, "-c", _STEPPED, last, int(number)]


def steps(daemon):
    return [line[6:] for line in daemon.log.splitlines() if line.startswith("step: ")]


def allow_bus_reset(gpu):
    (gpu.sysfs / "reset_method").write_text("flr bus\n")
    (gpu.sysfs / "reset").touch()


def test_evicted_then_repaired_once_no_process_has_it(ward):
    bad, good = ward.plug(2)
    daemon = ward.heal("evict")
    ward.run("a", "card0-0"), ward.run("b", "card1-0")
    daemon.stop()
    ward.wedge(bad)
    holders = [ward.open(bad.nodes[1], how) for how in ("open", "map", "thread")]
    ward.open(good.nodes[1])
    queried = Queried(ward, "--heal=evict,repair", *QUICK, *ward.api.flags)
    ward.waits(bad, "team/a is ending")
    ward.end("a")
    for _ in holders:
        ward.waits(bad, "(process")
        (holder,) = (each for each in holders if f" {each.pid})" in ward.case(bad)["note"])
        assert not ward.driver.calls
        holder.stop(signal.SIGKILL)
        until(lambda: f" {holder.pid})" not in ward.case(bad)["note"])  # noqa: B023
    ward.kubelet.wait_for(I915, BOTH)
    assert ward.driver.calls == REBIND
    assert ward.story(bad) == ["PodsEvicted", "DeviceDrained", "RepairStarted", "DeviceRepaired"]
    until(lambda: queried.metric("heal_repair_seconds_count") == [1])
    assert queried.metric("heal_repairs_total", result="passed") == [1]
    assert all(each.health["card1-0"] for each in ward.kubelet.lists(I915) if each.health)


@pytest.mark.parametrize("cure", ["repair", "clear"])
def test_a_wedge_that_returns_gets_a_bus_reset_and_then_a_quarantine(ward, cure):
    if not (uevents := Uevents(ward)).available:
        pytest.skip("this user may not make user namespaces")
    bad, _ = ward.plug(2)
    allow_bus_reset(bad)
    ward.command = stepped()
    flags = "--heal=repair", "--heal-lease=", "--heal-retry=200ms"
    daemon = ward.start(*flags, under=uevents.inside)
    ward.kubelet.wait_for(I915, BOTH)

    def plug_wedged(*address, plug=ward.tree.plug, **options):
        daemon.freeze()
        uevents.about_card("change", gpu := plug(*address, **options), "WEDGED=rebind,bus-reset")
        daemon.thaw()
        return gpu

    ward.tree.plug = plug_wedged
    uevents.about_card("change", bad, "WEDGED=rebind,bus-reset")
    ward.reaches(bad, "DeviceQuarantined")
    del ward.tree.plug
    assert " ".join(steps(daemon)) == "unbind bind reset_method unbind reset bind reset_method"
    assert (bad.sysfs / "reset_method").read_text() == "flr bus\n"
    first_out = [each.health["card0-0"] for each in ward.kubelet.lists(I915)].index(False)
    assert not any(each.health["card0-0"] for each in ward.kubelet.lists(I915)[first_out:])
    if cure == "repair":
        done = ward.cli("repair", "card0")
        assert done.stdout == "card0: applying a bus-reset\ncard0: it has passed its check\n"
    else:
        assert "; a repair follows" in ward.cli("clear", "card0").stdout
    ward.kubelet.wait_for(I915, BOTH)
    assert len(ward.driver.calls) == 6


@pytest.mark.parametrize("last", range(1, 12))
def test_a_kill_at_any_step_leaves_nothing_half_done(ward, last):
    bad, _ = ward.plug(2)
    allow_bus_reset(bad)
    ward.wedge(bad, "bus-reset")
    flags = "--heal=repair", "--heal-lease="
    ward.command, plain = stepped(last), ward.command
    assert ward.start(*flags).wait() == -signal.SIGKILL
    ward.command = plain
    ward.start(*flags)
    ward.reaches(bad, "DeviceRepaired")
    ward.kubelet.wait_for(I915, BOTH)
    assert [(bad.sysfs / n).read_text() for n in ("reset", "reset_method")] == ["1\n", "flr bus\n"]
    assert not list(ward.tree.root.glob("state/heal-v1/restore/*.json"))


def test_an_update_lets_the_repair_end(ward):
    bad, _ = ward.plug(2)
    ward.wedge(bad)
    ward.command, plain = stepped(3, signal.SIGTERM), ward.command
    daemon = ward.start("--heal=repair", "--heal-lease=")
    assert daemon.wait() == 0
    ward.command = plain
    ward.heal("repair")
    ward.reaches(bad, "DeviceRepaired")
    assert (ward.story(bad), ward.driver.calls) == (["RepairStarted", "DeviceRepaired"], REBIND)


def test_a_driver_that_will_not_bind_is_tried_again(ward):
    bad, _ = ward.plug(2)
    ward.wedge(bad), allow_bus_reset(bad)
    bind = (bad.sysfs / "driver").resolve() / "bind"
    aside = bind.rename(bind.with_name("aside"))
    daemon = ward.heal("repair", "--heal-retry=1h")
    ward.waits(bad, "kept 3600s apart")
    assert "cannot write 0000:03:00.0 to" in ward.case(bad)["history"][-1]["text"]
    assert "no driver: run `fastdp repair`" in ward.cli("clear", bad.address).stderr
    daemon.stop()
    aside.rename(bind)
    ward.heal("repair", "--heal-retry=100ms")
    ward.kubelet.wait_for(I915, BOTH)


def test_a_hive_waits_for_healthy_work_and_is_fenced_for_the_repair(ward):
    amd, gpus = "amd.com/gpu", ward.plug(4, driver="amdgpu", vendor=0x1002)
    for gpu, hive in zip(gpus, (7, 7, 7, 8), strict=True):
        (gpu.sysfs / "xgmi_hive_info").mkdir()
        (gpu.sysfs / "xgmi_hive_info/xgmi_hive_id").write_text(f"{hive}\n")
    daemon = ward.heal("evict,repair", f"--resource={amd}")
    ward.run("peer", "card1-0", resource=amd), ward.run("other", "card3-0", resource=amd)
    daemon.stop()
    ward.wedge(gpus[0])
    ward.heal("evict,repair", f"--resource={amd}")
    ward.waits(gpus[0], "card1 is held by team/peer")
    ward.kubelet.wait_for(amd, healthy("card1-0", "card2-0", "card3-0"))
    ward.end("peer")
    ward.kubelet.wait_for(amd, healthy("card3-0"))
    ward.kubelet.wait_for(amd, lambda devices: len(devices.healthy) == 4)
    assert (ward.driver.calls, ward.api.evicted) == (REBIND, [])


def test_a_pf_is_one_case_and_gets_its_vfs_back(ward):
    (pf,) = ward.plug(1, vfs=4)
    vfs = [ward.tree.plug(f"0000:03:00.{n}", pf=pf) for n in range(1, 5)]
    for number, vf in enumerate(vfs):
        (pf.sysfs / f"virtfn{number}").symlink_to(vf.sysfs)
    daemon = ward.heal("evict")
    uids = [ward.run(vf.name, f"{vf.name}-0") for vf in vfs[:3]]
    daemon.stop()
    ward.wedge(pf)
    ward.tree.unplug(vfs[3]), ward.tree.bind_pci(vfs[3].address)
    ward.command = stepped()
    daemon = ward.heal("evict,repair", "--heal-node-limit=1")
    until(lambda: sorted(ward.api.evicted) == uids)
    for vf in vfs[:3]:
        ward.end(vf.name)
    ward.waits(pf, "would take its VF 0000:03:00.4 away from vfio-pci")
    ward.tree.bind_pci(vfs[3].address, None)
    ward.reaches(pf, "DeviceRepaired")
    assert steps(daemon) == ["sriov_numvfs", "unbind", "bind", "sriov_numvfs"]
    assert (pf.sysfs / "sriov_numvfs").read_text() == "4\n"


def test_what_it_cannot_see_or_cure_is_left(ward):
    blind, flash, _, _ = ward.plug(4)
    ward.wedge(blind), ward.wedge(flash, "vendor-specific")
    (ward.tree.root / "proc").rmdir()
    ward.heal("repair")
    ward.waits(blind, "cannot tell who has it open")
    ward.waits(flash, "it needs service")
    assert not ward.driver.calls


@pytest.mark.parametrize("trouble", ["a full disk", "a damaged case"])
def test_after_a_kill_the_driver_is_bound_again_despite(ward, trouble):
    bad, _ = ward.plug(2)
    ward.wedge(bad)
    flags, state = ("--heal=repair", "--heal-lease="), ward.tree.root / "state"
    ward.command = stepped(4)
    ward.start(*flags).wait()
    until(lambda: ward.driver.calls == REBIND[:1])
    if trouble == "a full disk":
        ward.touch("/state.fail")
    else:
        next(state.glob("heal-v1/cases/*.json")).write_text("{")
    ward.command = on_a_disk_that_can_hang(state)
    daemon = ward.start(*flags)
    until(lambda: ward.driver.calls[:2] == REBIND)
    if trouble == "a full disk":
        daemon.wait_for_log("No space left")
        until(lambda: "HealingUnavailable" in ward.cli("status").stdout)
        state.with_suffix(".fail").unlink()
    ward.reaches(bad, "DeviceRepaired")


def test_one_repair_at_a_time_and_none_while_pods_are_unknown(ward):
    gpus = ward.plug(4)[:2]
    for gpu in gpus:
        ward.wedge(gpu)
    socket = ward.kubelet.root / "pod-resources/kubelet.sock"
    aside = socket.rename(socket.with_name("aside"))
    ward.heal("repair")
    ward.waits(gpus[0], "the kubelet does not say")
    aside.rename(socket)
    for gpu in gpus:
        ward.reaches(gpu, "DeviceRepaired")
    first, second = sorted([e["unix_time"] for e in ward.case(gpu)["history"][1:]] for gpu in gpus)
    assert first[-1] < second[0]


def test_a_search_that_hangs_stops_no_eviction(ward):
    idle, held, *_ = ward.plug(4)
    ward.wedge(idle)
    for folder in "fd/0", "task/7/fd":
        (ward.tree.root / "proc/7" / folder).mkdir(parents=True)
    os.mkfifo(ward.tree.root / "proc/7/task/7/maps")
    ward.heal("evict,repair")
    uid = ward.run("a", "card1-0")
    held.nodes[0].unlink()
    until(lambda: ward.api.evicted == [uid], timeout=40)
    ward.waits(idle, "a look at process 7 hangs")
