"""NVIDIA's reset, against stand-ins for NVML and nvidia-smi. No real driver has run it."""

import os
import signal
import subprocess

import psutil
import pytest

from harness import FASTDP, REPO, until
from healing import OWNED
from mig_node import DRIVER, DYNAMIC, name
from nvidia_node import GPU, only


class Smi:
    def __init__(self, root):
        self._root = root
        (root / "usr/bin").mkdir(parents=True)
        source, program = REPO / "tests/fake_smi.c", root / "usr/bin/nvidia-smi"
        subprocess.run(["cc", "-static", "-Wall", "-Werror", "-o", program, source], check=True)
        os.mkfifo(root / "question"), os.mkfifo(root / "reply")

    def asked(self):
        return (self._root / "question").read_text().strip()

    def reply(self, text="", status=0):
        (self._root / "reply").write_text(f"{status}{text}")

    def expect(self, question, text="", status=0):
        assert self.asked() == question
        self.reply(text, status)

    def expect_query(self, gpu, mode):
        self.expect(f"-i {gpu.uuid} --query-gpu=persistence_mode --format=csv,noheader", mode)


@pytest.fixture
def smi(nvidia):
    return Smi(nvidia.root)


@pytest.fixture
def start(ward, nvidia):
    """It runs nvidia-smi under the driver's root, which only a root user may change to."""
    under = ["unshare", "-Ur"] if os.geteuid() else []
    if under and subprocess.run([*under, "true"]).returncode:
        pytest.skip("this user may not make user namespaces")
    flags = f"--resource={GPU}", f"--nvidia-driver-root={nvidia.root}"
    return lambda *more: ward.heal("evict,repair", *flags, *more, under=under)


def test_an_xid_is_healed_while_the_other_gpu_stays_on_offer(ward, nvidia, smi, start):
    bad, good, _ = gpus = [nvidia.plug() for _ in range(3)]
    daemon = start()
    uid, _ = ward.run("a", bad.uuid, resource=GPU), ward.run("b", good.uuid, resource=GPU)
    before = len(ward.kubelet.lists(GPU))
    nvidia.xid(bad, 48)
    until(lambda: ward.api.evicted == [uid])
    ward.end("a")
    smi.expect_query(bad, "Enabled")
    smi.expect(f"-i {bad.uuid} -pm 0")
    assert smi.asked() == f"-i {bad.uuid} -r"
    assert [child.name() for child in psutil.Process(daemon.pid).children()] == ["nvidia-smi"]
    smi.reply()
    smi.expect(f"-i {bad.uuid} -pm 1")
    only(ward, *gpus)
    assert all(each.health[good.uuid] for each in ward.kubelet.lists(GPU)[before:])
    nvidia.xid(good, 48)  # NVML is open again.
    until(lambda: len(ward.api.evicted) == 2)


def test_a_kill_or_a_refusal_puts_persistence_back(ward, nvidia, smi, start):
    bad, _ = nvidia.plug(), nvidia.plug()
    nvidia.change(bad, recovery=6)
    daemon = start()
    smi.expect_query(bad, "Enabled")
    smi.expect(f"-i {bad.uuid} -pm 0")
    assert smi.asked() == f"-i {bad.uuid} -r bus"
    daemon.popen.send_signal(signal.SIGKILL)
    smi.reply()
    start()
    smi.expect(f"-i {bad.uuid} -pm 1")
    smi.expect_query(bad, "Enabled")
    smi.expect(f"-i {bad.uuid} -pm 0")
    smi.expect(f"-i {bad.uuid} -r bus", "In use by\nanother client", status=3)
    smi.expect(f"-i {bad.uuid} -pm 1")
    ward.reaches(bad, "DeviceQuarantined")
    assert ward.case(bad)["history"][-2]["text"].endswith("-r bus: In use by another client")


def test_old_nvlink_peers_are_reset_together_and_slices_never(ward, nvidia, smi, start):
    first, second, divided = (nvidia.plug() for _ in range(3))
    nvidia.connect(first, second, 2), nvidia.divide(divided, "3g.40gb")
    for gpu in first, second:
        nvidia.say(gpu, "chip", "7 0")
    start("--mig-strategy=mixed")
    ward.run("peer", second.uuid, resource=GPU)
    nvidia.xid(first, 48), nvidia.xid(divided, 48, gi=1)
    ward.waits(first, "is held by team/peer")
    ward.waits(divided, "a reset would destroy the MIG slices")
    ward.end("peer")
    smi.expect_query(first, "Disabled"), smi.expect_query(second, "Disabled")
    smi.expect(f"-i {first.uuid},{second.uuid} -r")
    ward.reaches(first, "DeviceRepaired")
    assert not ward.api.evicted


def test_a_refused_reset_by_hand_leaves_a_healthy_gpu_and_a_pause_alone(ward, nvidia, smi, start):
    gpu = nvidia.plug()
    start("--heal-retry=100ms")
    only(ward, gpu)
    command = ward.spawn([*FASTDP, "repair", gpu.uuid, *ward.flags()], stdout=subprocess.DEVNULL)
    smi.expect_query(gpu, "Disabled")
    assert smi.asked() == f"-i {gpu.uuid} -r"
    assert ward.cli("pause").returncode == 0
    smi.reply("Not supported", status=3)
    assert command.wait() == 1
    assert ward.cli("resume").returncode == 0
    only(ward, gpu)
    assert ward.story(gpu) == ["RepairRequested", "RepairStarted", "RepairFailed"]


def test_the_xid_of_a_slice_on_demand_evicts_its_pod_alone(ward, nvidia, smi, start):
    gpu, uids = nvidia.plug(), {}
    nvidia.plug(), nvidia.show_capabilities()
    daemon = start("--dra", DYNAMIC)
    for pod, start_at in ("ill", 0), ("well", 4):
        device, pool = name(gpu, "3g.40gb", start_at), f"n1/{name(gpu)}"
        claim = ward.api.allocate(pod, device, driver=DRIVER, pool=pool)
        uids[pod] = ward.kubelet.run_claim(pod, claim, DRIVER).uid
        ward.api.add_pod(pod, uids[pod], **OWNED)
        daemon.wait_for_log(f"offering nvidia1-3g.40gb-{start_at}")
    nvidia.xid(gpu, 48, gi=1)
    until(lambda: ward.api.evicted)
    ward.end("ill")
    daemon.wait_for_log("in a slice that has gone")
    ward.waits(gpu, "is held by team/well")
    ward.end("well")
    smi.expect_query(gpu, "Disabled"), smi.expect(f"-i {gpu.uuid} -r")
    ward.reaches(gpu, "DeviceRepaired")
    assert ward.api.evicted == [uids["ill"]]
