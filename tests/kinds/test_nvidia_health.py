"""XIDs, recovery, and an NVML that fails, on the stand-in library."""

import signal

import pytest

from harness import I915, healthy, listed, refusal, run, until
from nvidia_node import GPU, SERVE, VERSION


@pytest.fixture
def gpus(nvidia):
    return [nvidia.plug(), nvidia.plug()]


def only(node, *gpus):
    return node.kubelet.wait_for(GPU, healthy(*(gpu.uuid for gpu in gpus)))


def serve(node, gpus, *flags, **options):
    daemon = node.start(*SERVE, *flags, **options)
    only(node, *gpus)
    return daemon


def saved(node):
    return list(node.tree.root.glob("state/wedged/*.json"))


def test_an_xid_takes_out_every_replica_at_once(node, nvidia, gpus):
    daemon = node.start(*SERVE, "--shared-dev-num=3", "--health-hold-down=10m")
    node.kubelet.wait_for(GPU, lambda devices: len(devices.healthy) == 6)
    for application_error in 13, 31, 43, 45, 68, 109:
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


def test_an_xid_clears_when_the_driver_needs_no_recovery(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], recovery=1)
    daemon.wait_for_log("the driver asks for a reset of the GPU")
    nvidia.xid(gpus[0], 95)
    daemon.wait_for_log("XID 95")
    only(node, gpus[1])
    cleared = run("clear", "nvidia1", *node.flags())
    assert "stays out of service: the driver asks for a reset" in cleared.stdout
    nvidia.xid(gpus[0], 94)
    daemon.wait_for_log("XID 94")
    nvidia.change(gpus[0], recovery=0)
    only(node, *gpus)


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


def test_a_hung_call_costs_only_its_gpu(node, nvidia, gpus):
    nvidia.install("-DOLD_DRIVER")
    gpus.append(nvidia.plug())
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="hung")
    gpus[1].node.unlink()
    only(node, gpus[2])
    daemon.wait_for_log("NVML cannot reach it: no answer within 5 s")
    nvidia.xid(gpus[2], 48)
    only(node)
    nvidia.change(gpus[0], state="ok")
    only(node, gpus[0])


def test_a_hung_start_costs_only_the_nvidia_gpus(node, nvidia, gpus):
    nvidia.load(f"{VERSION} hung")
    node.tree.plug()
    daemon = node.start(*SERVE, "--resource", I915)
    daemon.wait_for_log("NVML does not answer")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    nvidia.load(VERSION)
    only(node, *gpus)


def test_a_gpu_that_is_lost_at_the_start_is_offered_once_it_answers(node, nvidia, gpus):
    nvidia.change(gpus[0], state="lost")
    daemon = serve(node, gpus[1:])
    daemon.wait_for_log("NVML cannot read the GPU of index 0: GPU is lost")
    nvidia.change(gpus[0], state="ok")
    only(node, *gpus)


def test_a_missing_library_or_driver_gets_one_line(node, nvidia):
    nvidia.load(None)
    assert refusal(*node.flags(), *SERVE) == "fastdp: cannot use NVML: Driver Not Loaded"
    (nvidia.folder / "libnvidia-ml.so.1").write_text("not a library")
    assert "cannot load libnvidia-ml.so.1" in refusal(*node.flags(), *SERVE)


def test_a_late_driver_and_a_late_gpu(node, nvidia, gpus):
    library = (nvidia.folder / "libnvidia-ml.so.1").rename(nvidia.folder / "elsewhere")
    nvidia.load(None)
    node.tree.plug()
    daemon = node.start(*SERVE, "--resource", I915, "--fail-on-init-error=false")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    library.rename(nvidia.folder / "libnvidia-ml.so.1")
    daemon.wait_for_log("Driver Not Loaded")
    nvidia.load(VERSION)
    only(node, *gpus)
    only(node, *gpus, nvidia.plug())
    assert daemon.log.count("cannot load libnvidia-ml.so.1") == 1


def test_an_upgrade_ends_the_process_so_that_the_new_library_is_loaded(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.load(None)
    only(node)
    nvidia.load("590.1")
    assert daemon.wait() == 1
    assert "exiting to load its new library" in daemon.log
    # With the old library still in place, it waits rather than exit again and again.
    daemon = node.start(*SERVE, "--fail-on-init-error=false")
    daemon.wait_for_log("have different versions")
    nvidia.load(VERSION)
    only(node, *gpus)


def test_a_lost_gpu_does_not_stop_the_polls_of_the_others(node, nvidia, gpus):
    gpus.append(nvidia.plug())
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="lost")
    only(node, *gpus[1:])
    nvidia.change(gpus[1], recovery=1)
    daemon.wait_for_log("the driver asks for a reset of the GPU")
    only(node, gpus[2])
    assert daemon.log.count("NVML cannot reach it") == 1


@pytest.mark.parametrize("define", ["-DNO_REGISTER", "-DREGISTER_FAILS"])
def test_a_gpu_whose_xids_cannot_be_heard_is_still_offered(node, nvidia, gpus, define):
    nvidia.install(define)
    serve(node, gpus).wait_for_log(f"cannot hear the XIDs of {gpus[0].uuid}")
    nvidia.change(gpus[0], state="lost")
    only(node, gpus[1])


def test_a_rebind_during_a_hung_call_ends_the_process_once(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="hung")
    only(node, gpus[1])
    nvidia.bind(gpus[1])
    assert daemon.wait() == 1
    assert f"exiting to find the GPU at {gpus[1].address}" in daemon.log
    node.kubelet.restart()
    serve(node, gpus[1:])
    # The new process goes on working while the call is still stuck.
    nvidia.change(gpus[1], recovery=1)
    only(node)
    nvidia.change(gpus[1], recovery=0)
    nvidia.change(gpus[0], state="ok")
    only(node, *gpus)


@pytest.mark.parametrize("through_link", [False, True])
def test_a_stale_library_that_is_replaced_ends_the_process(node, nvidia, gpus, through_link):
    library, new = nvidia.folder / "libnvidia-ml.so.1", nvidia.folder / "corrected"
    new.write_bytes(library.read_bytes().replace(VERSION.encode(), b"590.159.04"))
    if through_link:
        library.symlink_to(library.rename(nvidia.folder / "stale"))
        target, new = new, nvidia.folder / "link"
        new.symlink_to(target)
    nvidia.load("590.159.04")
    daemon = node.start(*SERVE, "--fail-on-init-error=false")
    daemon.wait_for_log("have different versions")
    new.rename(library)
    assert daemon.wait() == 1
    assert "has been replaced: exiting" in daemon.log
    serve(node, gpus)
