"""XIDs, recovery actions, memory errors and the fabric, on the stand-in library."""

import json
import signal

import pytest

from fastdp.testing import Refused

from fakes import published
from harness import I915, Queried, healthy, listed, released, run, until
from nvidia_node import GPU, SERVE, only, serve
from pods import PodKubelet


@pytest.fixture
def gpus(nvidia):
    return [nvidia.plug(), nvidia.plug()]


def faults(node, gpu):
    """By check, as `fastdp status` has them."""
    devices = json.loads(run("status", "--json", *node.flags()).stdout)["devices"]
    found = next(each["faults"] for each in devices if each["address"] == gpu.address)
    return {each["check"]: (each["loses_work"], each["cure"]) for each in found}


def after_a_look(daemon, nvidia, gpu):
    """Returns once the daemon has taken in all that was done before. It is noted as a warning."""
    count = daemon.log.count("less than its full bandwidth")
    nvidia.say(gpu, "fabric", "0 3 0 1 0")
    daemon.wait_for_log("less than its full bandwidth", count + 1)


def saved(node):
    return list(node.tree.root.glob("state/wedged/*.json"))


def test_an_xid_takes_out_every_replica_at_once(node, nvidia, gpus):
    daemon = node.start(*SERVE, "--shared-dev-num=3", "--health-hold-down=10m")
    node.kubelet.wait_for(GPU, lambda devices: len(devices.healthy) == 6)
    for application_error in 13, 31, 43, 45, 68:
        nvidia.xid(gpus[1], application_error)
    nvidia.xid(gpus[0], 48)
    node.kubelet.wait_for(GPU, healthy(*(f"{gpus[1].uuid}::{n}" for n in range(3))))
    assert [len(each.healthy) for each in node.kubelet.lists(GPU)] == [6, 3]
    daemon.wait_for_log("nvidia1 (0000:3b:00.0) is unhealthy: XID 48: a double-bit ECC error")


def test_the_variables_choose_the_xids(node, nvidia, gpus, monkeypatch):
    monkeypatch.setenv("DP_DISABLE_HEALTHCHECKS", "all")
    monkeypatch.setenv("DP_ENABLE_HEALTHCHECKS", "31")
    serve(node, gpus, "--health-hold-down=10m")
    nvidia.xid(gpus[0], 48)
    nvidia.xid(gpus[1], 31)
    only(node, gpus[0])


@pytest.mark.parametrize("cure", ["clear", "rebind", "reboot"])
def test_with_an_old_driver_an_xid_lasts_until_it_is_cured(node, nvidia, gpus, cure):
    nvidia.install("-DOLD_DRIVER")
    daemon = serve(node, gpus)
    nvidia.xid(gpus[0], 79)
    only(node, gpus[1])
    node.kubelet.restart()
    until(lambda: saved(node))
    daemon.stop(signal.SIGKILL)
    node.kubelet.restart()
    if cure == "reboot":
        node.touch("/proc/sys/kernel/random/boot_id").write_text("another")
    node.start(*SERVE).wait_for_log("is listening")
    if cure != "reboot":
        assert node.kubelet.wait_for(GPU).healthy == [gpus[1].uuid]
    if cure == "clear":
        cleared = run("clear", gpus[0].uuid, *node.flags()).stdout
        assert cleared == "cleared nvidia1 (0000:3b:00.0): XID 79: the GPU has fallen off the bus\n"
        until(lambda: not saved(node))
    elif cure == "rebind":
        nvidia.bind(gpus[0])
    only(node, *gpus)
    nvidia.xid(gpus[1], 48)
    only(node, gpus[0])


def test_a_node_that_goes(node, gpus):
    daemon = serve(node, gpus, "--health-period=10m")
    gpus[0].node.unlink()
    node.kubelet.wait_for(GPU, listed({gpus[0].uuid: False, gpus[1].uuid: True}))
    daemon.wait_for_log("nvidia1 was removed")
    gpus[0].node.touch()
    only(node, *gpus)


def test_polled_faults(node, nvidia, gpus):
    daemon = serve(node, gpus, "--health-management", "--temp-limit=90")
    config = gpus[0].sysfs / "config"
    for reason, fail, repair in [
        ("fallen off the bus", {"config": b"\xff" * 64}, {"config": bytes(64)}),
        ("NVML cannot reach it: GPU is lost", {"state": "lost"}, {"state": "ok"}),
        ("the GPU reached 91 C", {"degrees": 91}, {"degrees": 60}),
    ]:
        for change, left in (fail, gpus[1:]), (repair, gpus):
            if "config" in change:
                config.write_bytes(change["config"])
            else:
                nvidia.change(gpus[0], **change)
            only(node, *left)
        daemon.wait_for_log(reason)


def test_a_gpu_that_recovers_and_goes_to_sleep_comes_back(node, gpus):
    serve(node, gpus)
    (gpus[0].sysfs / "config").write_bytes(b"\xff" * 64)
    only(node, gpus[1])
    (gpus[0].sysfs / "power").mkdir()
    (gpus[0].sysfs / "power/runtime_status").write_text("suspended\n")
    (gpus[0].sysfs / "config").write_bytes(bytes(64))
    only(node, *gpus)


def test_pcie_error_recovery(node, gpus, uevents):
    serve(node, gpus, under=uevents.inside)
    uevents.send("change", gpus[0].sysfs, "pci", "ERROR_EVENT=BEGIN_RECOVERY")
    only(node, gpus[1])
    uevents.send("change", gpus[0].sysfs, "pci", "ERROR_EVENT=SUCCESSFUL_RECOVERY")
    only(node, *gpus)


@pytest.fixture(params=[(), ("-DOLD_DRIVER",)], ids=["new", "old"])
def either_driver(request, nvidia):
    nvidia.install(*request.param)


def test_harmless_xids_leave_a_gpu_in_service(node, nvidia, gpus, either_driver):
    serve(node, gpus)
    for number in 63, 92, 93, 106, 121, 8, 32, 69, 94, 144, 154, 163:
        nvidia.xid(gpus[0], number)
    nvidia.xid(gpus[1], 109)
    only(node, gpus[0])
    assert all(gpus[0].uuid in each.healthy for each in node.kubelet.lists(GPU))


def test_each_xid_says_whether_work_is_lost_and_what_would_cure_it(node, nvidia, either_driver):
    cases = {(48,): (True, "reset"), (48, 79): (True, "reboot"), (54,): (False, "service")}
    cases[999,] = False, "reset"
    gpus = [nvidia.plug() for _ in cases]
    daemon = serve(node, gpus)
    for gpu, numbers in zip(gpus, cases, strict=True):
        for number in numbers:
            nvidia.xid(gpu, number)
    daemon.wait_for_log("XID 999")
    assert [faults(node, gpu)["xid"] for gpu in gpus] == list(cases.values())


def test_an_xid_outlasts_a_driver_that_needs_no_recovery(node, nvidia):
    *gpus, witness = (nvidia.plug() for _ in range(5))
    daemon = serve(node, [*gpus, witness], "--health-hold-down=0")
    for gpu, number in zip(gpus, (48, 64, 74, 95), strict=True):
        nvidia.xid(gpu, number)
    only(node, witness)
    after_a_look(daemon, nvidia, witness)
    assert node.kubelet.wait_for(GPU).healthy == [witness.uuid]


@pytest.mark.parametrize("while_down", [False, True])
def test_an_xid_ends_with_the_reset_that_the_driver_asked_for(node, nvidia, gpus, while_down):
    daemon = serve(node, gpus)
    nvidia.xid(gpus[0], 95)
    nvidia.change(gpus[0], recovery=1)
    until(lambda: saved(node) and "wanted a reset" in saved(node)[0].read_text())
    if while_down:
        daemon.stop(), node.kubelet.restart()
    nvidia.change(gpus[0], recovery=0)
    if while_down:
        node.start(*SERVE)
    only(node, *gpus)
    until(lambda: not saved(node))


def test_clear_does_not_overrule_the_driver(node, nvidia, gpus):
    daemon = serve(node, gpus, "--health-period=10m")
    nvidia.change(gpus[0], recovery=1)
    nvidia.xid(gpus[0], 13)  # Any XID brings the next look forward.
    only(node, gpus[1])
    nvidia.xid(gpus[0], 95)
    daemon.wait_for_log("XID 95")
    cleared = run("clear", "nvidia1", *node.flags())
    assert "stays out of service: the driver asks for a reset" in cleared.stdout


def test_the_list_of_ignored_xids_applies_to_stored_faults(node, nvidia, gpus, monkeypatch):
    daemon = serve(node, gpus)
    nvidia.xid(gpus[0], 74), nvidia.xid(gpus[1], 74), nvidia.xid(gpus[1], 79)
    until(lambda: len(saved(node)) == 2 and any("XID 79" in p.read_text() for p in saved(node)))
    daemon.stop(), node.kubelet.restart()
    monkeypatch.setenv("DP_DISABLE_HEALTHCHECKS", "74")
    serve(node, gpus[:1]).wait_for_log("is unhealthy: XID 79: the GPU has fallen off the bus\n")


def test_what_the_last_release_stored_is_judged_by_the_catalogue(node, nvidia, gpus):
    nvidia.install("-DOLD_DRIVER")
    old = node.spawn([*released(), *node.flags(), *SERVE])
    only(node, *gpus)
    nvidia.xid(gpus[0], 94), nvidia.xid(gpus[1], 79)
    until(lambda: len(saved(node)) == 2)
    old.stop(), node.kubelet.restart()
    serve(node, gpus[:1])
    assert faults(node, gpus[1]) == {"xid": (True, "reboot")}


def test_no_gpu_is_offered_before_its_first_check(node, nvidia, gpus):
    nvidia.change(gpus[0], recovery=1, state="slow")
    serve(node, gpus[1:])
    nvidia.load(f"{nvidia.module} hung")
    late = nvidia.plug()
    nvidia.change(late, recovery=1, state="slow")
    nvidia.load(nvidia.module.split()[0])
    node.kubelet.wait_for(GPU, lambda devices: late.uuid in devices.health)
    assert all(each.healthy == [gpus[1].uuid] for each in node.kubelet.lists(GPU))


def test_recovery_actions(node, nvidia):
    cases = {1: (True, "reset"), 2: (True, "reboot"), 4: (False, "reset"), 6: (True, "bus-reset")}
    *gpus, imex = (nvidia.plug() for _ in range(5))
    for gpu, action in zip([*gpus, imex], [*cases, 5], strict=True):
        nvidia.change(gpu, recovery=action)
    daemon = serve(node, [imex])
    daemon.wait_for_log("stays in service, but the driver asks for a recovery of the IMEX domain")
    assert [faults(node, gpu)["recovery"] for gpu in gpus] == list(cases.values())
    nvidia.change(gpus[2], recovery=1)
    until(lambda: faults(node, gpus[2]) == {"recovery": (True, "reset")})


def test_only_a_fault_that_loses_work_evicts(node, nvidia, api):
    draining, imex, joining, dead = (nvidia.plug() for _ in range(4))
    nvidia.change(draining, recovery=4), nvidia.change(imex, recovery=5)
    nvidia.say(joining, "fabric", "0 2 0 0 0")
    Queried(node, *SERVE, "--dra", "--dra-evict", *api.flags)
    nvidia.xid(imex, 94), nvidia.xid(dead, 95)

    def effect(gpu):
        return next(iter(published(api)[gpu.uuid.lower()].get("taints", ())), {}).get("effect")

    until(lambda: published(api) and effect(dead) == "NoExecute")
    assert list(map(effect, (draining, imex, joining))) == ["NoSchedule", None, "NoSchedule"]


class TestWithPods:
    @pytest.fixture
    def kubelet(self):
        with PodKubelet() as kubelet:
            yield kubelet

    def test_a_kubelet_restart_spares_work_that_may_finish(self, node, nvidia, gpus):
        daemon = serve(node, gpus)
        node.kubelet.run("job", GPU, gpus[0].uuid)
        nvidia.change(gpus[0], recovery=4), nvidia.change(gpus[1], recovery=4)
        daemon.wait_for_log("drained and reset", 2)
        only(node, gpus[0])
        node.kubelet.restart()
        only(node, gpus[0])
        assert node.kubelet.settle() == []
        assert all(gpus[0].uuid in each.healthy for each in node.kubelet.lists(GPU))

    def test_a_pod_outlives_a_restart_while_nvml_is_down(self, node, nvidia, gpus):
        node.tree.plug()
        daemon = serve(node, gpus, "--resource", I915)
        node.kubelet.run("job", GPU, gpus[0].uuid)
        until(lambda: "job" in run("status", *node.flags()).stdout)
        nvidia.load("590.44"), daemon.stop(), node.kubelet.restart()
        node.start(*SERVE, "--resource", I915).wait_for_log("have different versions")
        only(node, gpus[0])
        assert node.kubelet.settle() == []
        with pytest.raises(Refused, match="its GPU's driver does not answer"):
            node.kubelet.start_container("job")


@pytest.mark.parametrize(
    ("chip", "ecc", "fault", "warning"),
    [
        ("9 0", "1 0 1", (True, "service"), None),
        ("9 0", "1 1 0", None, "it has set failed memory aside"),
        ("8 9", "1 1 0", (True, "reset"), None),
        ("7 0", "2 0 0", (True, "reset"), None),
    ],
)
def test_memory_errors_from_before_the_start(
    node, nvidia, gpus, either_driver, chip, ecc, fault, warning
):
    nvidia.say(gpus[0], "chip", chip), nvidia.say(gpus[0], "ecc", ecc)
    daemon = serve(node, gpus[bool(fault) :])
    assert len(node.kubelet.lists(GPU)) == 1
    assert faults(node, gpus[0]).get("remap" if ecc.endswith("1") else "ecc") == fault
    if warning:
        daemon.wait_for_log(f"nvidia1 (0000:3b:00.0) stays in service, but {warning}")
    nvidia.say(gpus[0], "ecc", "0 0 0")
    only(node, *gpus)


@pytest.mark.parametrize(
    ("fabric", "reason"),
    [
        ("0 1 0 0 0", "has not joined its NVLink fabric yet"),
        ("27 0 0 0 0", "has not joined its NVLink fabric yet"),
        ("0 3 23 0 0", "failed to join its NVLink fabric"),
        ("0 3 0 16 0", "routes in the NVLink fabric are unhealthy"),
        ("0 3 0 1024 0", "NVLink fabric is set up wrongly"),
    ],
)
def test_a_gpu_waits_for_its_fabric(node, nvidia, gpus, fabric, reason):
    nvidia.say(gpus[0], "fabric", fabric)
    nvidia.say(gpus[1], "fabric", "999 0 0 0 0")  # An error that says nothing hides no GPU.
    node.start(*SERVE).wait_for_log(reason)
    node.kubelet.wait_for(GPU, listed({gpus[0].uuid: False, gpus[1].uuid: True}))
    nvidia.say(gpus[0], "fabric", "0 3 0 298 0")
    only(node, *gpus)


def test_slices_do_not_hide_a_failed_remap(node, nvidia, gpus):
    nvidia.say(gpus[0], "ecc", "1 0 1")
    daemon = serve(node, gpus[1:], "--health-hold-down=0", "--mig-strategy=mixed")
    (piece,) = nvidia.divide(gpus[0], "1g.10gb")
    after_a_look(daemon, nvidia, gpus[1])
    node.kubelet.wait_for(name := "nvidia.com/mig-1g.10gb", listed({piece: False}))
    assert not any(each.healthy for each in node.kubelet.lists(name))


def test_a_disabled_check_sends_nothing(node, nvidia, gpus):
    daemon = serve(node, gpus, "--disable-checks=xid", "-v=1")
    nvidia.xid(gpus[0], 79)
    daemon.wait_for_log("XID 79 leaves")
    assert len(node.kubelet.lists(GPU)) == 1


def test_a_pause_does_not_make_a_lost_gpu_look_better(node, nvidia, gpus):
    serve(node, gpus)
    nvidia.change(gpus[0], state="lost")
    only(node, gpus[1])
    assert run("pause", *node.flags()).returncode == 0
    assert [faults(node, gpu)["nvml"] for gpu in gpus] == [(True, "reboot"), (False, None)]
    assert ", cure: reboot)" in run("status", *node.flags()).stdout
