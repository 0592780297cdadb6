"""`--heal evict`: which pods go, and which stay."""

import json
import signal
import threading
import time

import pytest

from fastdp.cluster.events import timestamp
from fastdp.heal.store import file_name
from fastdp.testing import Refused

from fakes import FIRST, published
from harness import I915, Queried, healthy, locked, until
from healing import LEASE, OWNED, QUICK
from nvidia_node import GPU
from tenants import PODS


def test_only_the_failed_gpus_pods_go_and_the_story_is_told(ward):
    bad, _, _ = ward.plug(3)
    queried = Queried(ward, "--heal=evict", "--shared-dev-num=3", *QUICK, *ward.api.flags)
    doomed = [ward.run("a", "card0-0"), ward.run("b", "card0-1", "card1-0")]
    doomed.append(ward.run("init", "card0-2", containers=["init"]))
    ward.run("bystander", "card1-1")
    bad.nodes[0].unlink()
    ward.waits(bad, "team/a is ending; team/b is ending; team/init is ending")
    assert sorted(ward.api.evicted) == doomed
    assert (ward.api.reasons("a"), ward.api.reasons("bystander")) == (["GpuEvicted"], [])
    assert "card0 was removed" in ward.api.events[0]["message"]
    assert queried.metric("heal_state", device="card0", state="draining") == [1]
    assert "card0 (0000:03:00.0) is draining: team/a is ending" in ward.cli("status").stdout
    for pod in "a", "b", "init":
        ward.end(pod)
    until(lambda: queried.metric("heal_move_seconds_count") == [1])
    assert queried.metric("heal_evictions_total") == [3]
    until(lambda: ward.node_events("DeviceDrained"))
    assert ward.node_events("PodsEvicted")
    assert len(ward.api.evicted) == 3


def test_pods_that_are_left_alone(ward):
    bad, _ = ward.plug(2)
    ward.heal("evict", "--shared-dev-num=8")
    mirror = {"annotations": {"kubernetes.io/config.mirror": "x"}}
    spared = {
        "bare": ({"labels": {}}, "no controller"),
        "out": ({"annotations": {"heal.fastdp/evict": "false"}, **OWNED}, "opted out"),
        "typo": ({"annotations": {"heal.fastdp/evict": "flase"}, **OWNED}, "opted out"),
        "static": (mirror | OWNED, "static pod"),
        "late": ({"creationTimestamp": timestamp(time.time() + 600), **OWNED}, "already out"),
        "guarded": (OWNED, "disruption budget"),
    }
    uids = {
        pod: ward.run(pod, f"card0-{n}", **its) for n, (pod, (its, _)) in enumerate(spared.items())
    }
    ward.api.protected.add("guarded")
    ward.run("renamed", "card0-6")
    ward.api.add_pod("renamed", "its-successor", **OWNED)
    plain = ward.run("plain", "card0-7")
    bad.nodes[0].unlink()
    ward.waits(bad, "team/plain is ending")
    assert ward.api.evicted == [plain]
    told = {each["involvedObject"]["name"]: each["message"] for each in ward.api.events}
    assert [pod for pod, (_, why) in spared.items() if why not in told[pod]] == []
    ward.api.protected.clear()
    ward.api.add_pod("out", uids["out"], **OWNED)
    until(lambda: sorted(ward.api.evicted) == sorted([plain, uids["guarded"], uids["out"]]))
    assert ward.api.reasons("bare") == ["GpuEvictionBlocked"]


def test_what_evicts_nobody(ward):
    """The last GPU is the marker. Its fault is polled, and so takes the longest."""
    cordoned, hot, ras, marker, _ = ward.plug(5, driver="amdgpu", vendor=0x1002)
    (ras.sysfs / "ras").mkdir(), (hot.sysfs / "hwmon/hwmon0").mkdir(parents=True)
    (ras.sysfs / "ras/umc_err_count").write_text("ue: 0\n")
    ward.heal("evict", "--resource=amd.com/gpu", "--health-management", "--health-hold-down=1h")
    uids = [ward.run(f"p{n}", f"card{n}-0", resource="amd.com/gpu") for n in range(4)]
    ward.cli("cordon", cordoned.name)
    (hot.sysfs / "hwmon/hwmon0/temp1_input").write_text("120000\n")
    (ras.sysfs / "ras/umc_err_count").write_text("ue: 1\n")
    ward.kubelet.wait_for("amd.com/gpu", healthy("card0-0", "card3-0", "card4-0"))
    (marker.sysfs / "config").write_bytes(b"\xff" * 64)
    until(lambda: ward.condition().get("reason") == "RebootRequired")
    ward.waits(marker, "is ending")
    assert ward.api.evicted == uids[3:]


def test_work_that_may_finish_is_waited_for_and_a_slices_fault_is_its_own(ward, nvidia):
    whole, divided = nvidia.plug(), nvidia.plug()
    first, second = nvidia.divide(divided, "3g.40gb", "3g.40gb")
    ward.heal("evict", f"--resource={GPU}", "--mig-strategy=mixed")
    ward.run("finishing", whole.uuid, resource=GPU)
    uids = [ward.run(each, each, resource="nvidia.com/mig-3g.40gb") for each in (first, second)]
    nvidia.change(whole, recovery=4)
    until(lambda: ward.case(whole)["state"] == "faulted")
    nvidia.xid(divided, 48, gi=1)
    ward.waits(divided, "is ending")
    assert ward.api.evicted == uids[:1]


def test_on_a_full_node_it_waits_until_the_scheduler_knows(ward):
    bad, _ = ward.plug(2)
    ward.api.node["status"] = status = {"allocatable": {I915: "2"}}
    ward.api.intercept = lambda method, path: 0 if path.endswith("/status") else None
    ward.heal("evict")
    uid, _ = ward.run("a", "card0-0"), ward.run("b", "card1-0")
    bad.nodes[0].unlink()
    ward.waits(bad, "the scheduler has yet to hear")
    assert not ward.api.evicted
    status["allocatable"][I915] = "1"
    until(lambda: ward.api.evicted == [uid])


def test_under_dra(ward):
    api, (bad, _) = ward.api, ward.plug(2)
    daemon = ward.heal("evict", "--dra", "--share-mode")
    ward.driver_of(daemon)
    claims = {pod: api.share(f"{pod}-gpu", FIRST, pod=pod) for pod in ("own", "named", "late")}
    for pod in claims:
        api.add_pod(pod, **OWNED)
    api.objects[f"{PODS}/named"]["spec"]["resourceClaims"] = [{"resourceClaimName": "named-gpu"}]
    ward.kubelet.run_claim("own", claims["own"]), ward.kubelet.run_claim("named", claims["named"])
    may_publish = threading.Event()
    api.intercept = lambda method, path: (
        may_publish.wait(20) and None if method == "PUT" and "slices" in path else None
    )
    bad.nodes[0].unlink()
    ward.waits(bad, "the scheduler has yet to hear")
    with pytest.raises(Refused, match="unhealthy"):  # The scheduler has just given it the GPU.
        ward.kubelet.run_claim("late", claims["late"])
    assert not api.evicted
    may_publish.set()
    until(lambda: sorted(api.evicted) == ["late-uid", "own-uid"])
    assert published(api)[FIRST]["taints"]
    ward.waits(bad, "Use a ResourceClaimTemplate")


def test_no_lost_reply_or_restart_evicts_a_pod_twice(ward):
    bad, other, *_ = ward.plug(5)
    ward.api.loses_replies = True
    first = ward.heal("evict")
    uids = [ward.run("a", "card0-0"), ward.run("b", "card1-0"), ward.run("c", "card2-0")]
    bad.nodes[0].unlink()
    until(lambda: ward.api.evicted)
    first.stop(signal.SIGKILL)
    ward.heal("evict")
    other.nodes[0].unlink()
    ward.waits(other, "team/b is ending"), ward.waits(bad, "team/a is ending")
    assert ward.api.evicted == uids[:2]


@pytest.mark.parametrize("is_vf", [False, True])
def test_a_lost_gpus_pod_is_still_evicted_after_a_restart(ward, is_vf):
    bad, _ = ward.plug(1, vfs=int(is_vf))[0], ward.tree.plug()
    vfs = [ward.tree.plug("0000:03:00.1", pf=bad)] if is_vf else []
    daemon = ward.heal("evict")
    uid = ward.run("a", f"{[bad, *vfs][-1].name}-0")
    ward.api.protected.add("a")
    until(lambda: any(uid in p.read_text() for p in ward.tree.root.glob("state/alloc*/*.json")))
    daemon.freeze()
    for gpu in (*vfs, bad):
        ward.tree.unplug(gpu)
    daemon.thaw()
    ward.waits(bad, "disruption budget")
    daemon.stop()
    ward.api.protected.clear()
    ward.heal("evict")
    until(lambda: ward.api.evicted == [uid])


def test_a_dry_run_only_reports(ward):
    held, idle, off_the_bus, *_ = ward.plug(6)
    daemon = ward.heal("evict")
    ward.run("a", "card0-0")
    daemon.stop()
    ward.wedge(held), ward.wedge(idle, "bus-reset")
    (off_the_bus.sysfs / "config").write_bytes(b"\xff" * 64)
    ward.heal("evict,repair", "--heal-dry-run")
    ward.waits(held, "dry run: it would evict team/a, and then apply a rebind")
    ward.waits(idle, "dry run: it would apply a bus-reset")
    ward.waits(off_the_bus, "only a reboot")
    until(lambda: len(ward.node_events("HealingDryRun")) == 2)
    assert "dry-run" in ward.cli("drain", "card3").stderr
    until(lambda: "3 unhealthy" in ward.condition().get("message", ""))
    assert ward.condition()["reason"] == "DeviceFault"
    assert (ward.api.evicted, ward.driver.calls) == ([], [])
    assert not [path for _, path, _ in ward.api.writes() if "leases" in path]
    assert json.loads(ward.cli("status", "--json").stdout)["healing"]["dry_run"]


def test_a_gpu_that_keeps_losing_pods_is_quarantined_until_cleared(ward):
    flaky, _ = ward.plug(2)
    daemon = ward.heal("evict")
    for count in 1, 2, 3:
        ward.run(f"p{count}", "card0-0")
        flaky.nodes[0].unlink()
        ward.reaches(flaky, "PodsEvicted", count)
        ward.end(f"p{count}")
        flaky.nodes[0].touch()
        until(lambda: ward.case(flaky)["state"] in ("in service", "quarantined"))
    until(lambda: "uid-" not in ward.kubelet.checkpoint.read_text())
    assert "another plugin" not in daemon.log  # A pod that is yet to be recorded is no rival's.
    daemon.stop(signal.SIGKILL)
    ward.touch("/proc/sys/kernel/random/boot_id").write_text("another")
    before = len(ward.kubelet.lists(I915))
    ward.heal("evict")
    until(lambda: ward.kubelet.lists(I915)[before:])
    assert not any("card0-0" in each.healthy for each in ward.kubelet.lists(I915)[before:])
    status = ward.cli("status").stdout
    assert "is quarantined" in status
    assert status.count("evicted team/p") == 3
    assert ward.cli("clear", "card0").stdout == "cleared card0 (0000:03:00.0): it was quarantined\n"
    ward.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))


def test_only_the_instance_in_charge_acts_and_only_with_the_gpus_lock(ward):
    first, second, *_ = ward.plug(5)
    old = ward.heal("evict")
    uids = [ward.run("a", "card0-0"), ward.run("b", "card1-0")]
    new = ward.heal("evict")
    old.wait_for_log("standing by")
    (lock := ward.tree.root / "state/heal-v1/locks" / file_name(first.address)).mkdir()
    with locked(lock):
        first.nodes[0].unlink(), second.nodes[0].unlink()
        ward.waits(second, "is ending")
        assert ward.api.evicted == uids[1:]
    new.wait_for_log("evicted team/a")
    assert "story.py" not in old.log


def test_a_drained_slice_does_not_free_its_sibling_from_the_brakes(ward, nvidia):
    first, second = nvidia.divide(gpu := nvidia.plug(), "3g.40gb", "3g.40gb")
    ward.api.objects[LEASE] = {"metadata": {"annotations": {"heal.fastdp/brake": "stop"}}}
    ward.heal("evict", f"--resource={GPU}", "--mig-strategy=single")
    ward.run("b", second, resource=GPU)
    assert ward.cli("drain", first).returncode == 0
    nvidia.xid(gpu, 48, gi=2)
    ward.waits(gpu, "brake is pulled")
    assert not ward.api.evicted


def test_a_monitor_stays_when_the_last_gpu_goes(ward):
    (gpu,), monitoring = ward.plug(1), "gpu.intel.com/monitoring"
    ward.heal("evict", "--enable-monitoring")
    ward.run("watcher", *until(lambda: ward.kubelet.free(monitoring)), resource=monitoring)
    uid = ward.run("a", "card0-0")
    gpu.nodes[0].unlink()
    ward.kubelet.wait_for(monitoring, healthy())
    ward.waits(gpu, "is ending")
    ward.end("a")
    ward.reaches(gpu, "DeviceDrained")
    assert ward.api.evicted == [uid]
