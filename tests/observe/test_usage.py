"""Usage per pod, from fdinfo fixtures."""

import itertools
import os
import shutil

import pytest

from fastdp.host import Host, rota
from fastdp.host.devscan import Tree
from fastdp.kinds.drm import fdinfo
from fastdp.kinds.drm.usage import Meter
from fastdp.observe.usage import Sampler

from fakes import Proc
from harness import I915, Queried, run, until

RENDER = "/dev/dri/renderD128"
I915_INFO = """drm-driver:\ti915\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0
drm-total-local0:\t64 MiB\ndrm-resident-local0:\t32 MiB\ndrm-total-system0:\t0
drm-engine-render:\t{0} ns\ndrm-engine-video:\t{0} ns\ndrm-engine-capacity-video:\t2
"""
AMD_INFO = """drm-driver:\tamdgpu\ndrm-client-id:\t7\npasid:\t32770
drm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t4 KiB
drm-engine-gfx:\t{0} ns\ndrm-engine-enc_1:\t0 ns
"""


def xe_info(client, busy, elapsed, vram="8 MiB"):
    return (
        f"drm-driver:\txe\ndrm-client-id:\t{client}\ndrm-total-vram0:\t{vram}\n"
        f"drm-cycles-rcs:\t{busy}\ndrm-total-cycles-rcs:\t{elapsed}\n"
    )


@pytest.mark.parametrize(
    ("text", "engines", "memory"),
    [
        (I915_INFO, {"render": 0.5, "video": 0.25}, {"local0": 32 << 20, "system0": 0}),
        (AMD_INFO, {"gfx": 0.5, "enc_1": 0}, {"vram": 2 << 20, "gtt": 4096}),
        (xe_info(1, "{0}", "{0}0"), {"rcs": 0.1}, {"vram0": 8 << 20}),
    ],
    ids=["i915", "amdgpu", "xe"],
)
def test_each_drivers_format(text, engines, memory):
    before, after = fdinfo.parse(text.format(100), 1000), fdinfo.parse(text.format(600), 2000)
    assert (fdinfo.busy_shares(before, after), after.memory) == (engines, memory)
    assert not any(fdinfo.busy_shares(after, before).values())


def test_a_driver_that_says_nothing():
    assert fdinfo.parse("pos:\t0\nflags:\t02\n", 0) is None


@pytest.fixture
def sample(node):
    node.tree.plug()
    host = Host(str(node.tree.root))
    sampler = Sampler(host, Meter(host, Tree(host.sys, host.dev).scan).read)
    return lambda: sampler.sample() or {use.container.pod: use for use in sampler.uses}


@pytest.mark.parametrize(
    "cgroup",
    [
        "0::/kubepods/burstable/pod1-2/{}\n",
        "0::/../../kubepods-pod1_2.slice/crio-{}.scope/container\n",
        "4:memory:/user.slice\n3:devices:/kubepods/pod1-2/{0}\n0::/\n",
        "3:cpu:/system.slice/containerd.service/kubepods-pod1_2.slice:cri-containerd:{}\n",
    ],
)
def test_finds_the_container_in_any_cgroup_layout(node, sample, cgroup):
    proc = Proc(node)
    proc.spawn(10, "pod", cgroup)
    proc.spawn(11, "host", "0::/system.slice/xorg.service\n")
    for pid in (10, 11):
        proc.open(pid, 5, RENDER, xe_info(pid, 0, 0))
    assert [use[:2] for use in sample().values()] == [(("team", "pod", "main"), "0000:03:00.0")]


def test_each_client_counts_once(node, sample):
    proc = Proc(node)
    for pid, pod in ((10, "a"), (11, "a"), (20, "b")):
        proc.spawn(pid, pod)
    for tick in (0, 1):
        for pid, descriptor, client in ((10, 5, 1), (10, 6, 1), (11, 5, 1), (11, 7, 2), (20, 5, 3)):
            proc.open(pid, descriptor, RENDER, xe_info(client, tick * 25, tick * 100))
        uses = sample()
    assert uses["a"][2:4] == ({"rcs": 0.5}, {"vram0": 16 << 20})
    assert uses["b"][2:4] == ({"rcs": 0.25}, {"vram0": 8 << 20})


@pytest.fixture
def crowd(node):
    """So many processes that each is searched only in its turn."""
    proc = Proc(node)
    for pid in range(1, 2 * rota.AT_ONCE + 2):
        proc.spawn(pid, f"pod{pid}")
    return proc


def test_in_a_crowd_a_gpu_that_is_opened_later_is_found_in_its_turn(crowd, sample):
    assert not sample()
    for pid in (pids := range(1, 2 * rota.AT_ONCE + 2)):
        crowd.open(pid, 5, RENDER, xe_info(pid, 0, 0))
    assert [len(sample()) for _ in range(3)] == [rota.AT_ONCE, 2 * rota.AT_ONCE, len(pids)]


def test_in_a_crowd_a_reused_pid_or_descriptor_is_seen_at_once(node, crowd, sample):
    for pid in (pids := range(1, 2 * rota.AT_ONCE + 2)):
        crowd.open(pid, 5, RENDER, xe_info(pid, 0, 0))
    assert len(sample()) == len(pids)
    for pid in pids:
        (node.tree.root / f"proc/{pid}").rename(node.tree.root / f"ended{pid}")
        crowd.spawn(pid, f"new{pid}")
        crowd.open(pid, 6, RENDER, xe_info(1000 + pid, 0, 0))
    assert sample().keys() == {f"new{pid}" for pid in pids}
    for pid in pids:
        (node.tree.root / f"proc/{pid}/fd/6").unlink()
        (node.tree.root / f"proc/{pid}/fd/6").symlink_to("/dev/null")
    assert not sample()


def test_for_eviction_every_process_is_searched_in_every_sample(node, crowd):
    node.tree.plug()
    host, samples = Host(str(node.tree.root)), []
    meter = Meter(host, Tree(host.sys, host.dev).scan, is_thorough=True)
    (sampler := Sampler(host, meter.read, samples.append)).sample()
    for pid in (pids := range(1, 2 * rota.AT_ONCE + 2)):
        if pid % 2:
            crowd.spawn(pid, f"moved{pid}")
        crowd.open(pid, 5, RENDER, xe_info(pid, 0, 0))
    sampler.sample()
    wanted = {f"moved{pid}" if pid % 2 else f"pod{pid}" for pid in pids}
    assert {use.container.pod for use in samples[-1].uses} == wanted


def test_a_sleeping_gpu_is_not_woken(node, sample):
    proc = Proc(node)
    proc.spawn(10, "a")
    proc.open(10, 5, RENDER, xe_info(1, 5, 10))
    sample()
    status = node.touch("/sys/class/drm/card0/device/power/runtime_status")
    status.write_text("suspended\n")
    (node.tree.root / "proc/10/fdinfo/5").unlink()
    os.mkfifo(node.tree.root / "proc/10/fdinfo/5")  # opening it would hang the test
    assert sample()["a"][2:4] == ({"rcs": 0}, {"vram0": 8 << 20})


def test_use_over_a_share_is_reported_and_leaves_with_the_pod(node, pod_resources):
    node.give_vram(node.tree.plug(), 4 << 30)
    proc, ticks = Proc(node), itertools.count()
    for pid, pod in ((10, "greedy"), (20, "modest")):
        proc.spawn(pid, pod)
        pod_resources.hold(pod, I915, f"card0-{pid // 10}")
    queried = Queried(node, "--shared-dev-num", 4, "--usage", "--sample-period", "50ms")

    def work():
        tick = next(ticks)
        proc.open(10, 5, RENDER, xe_info(1, tick * 60, tick * 100, vram="2048 MiB"))
        proc.open(20, 5, RENDER, xe_info(2, tick * 25, tick * 100))
        return {use["pod"]: (use["engines"], use["over_share"]) for use in queried.json("usage")}

    wanted = {"greedy": ({"rcs": 0.6}, ["compute", "memory"]), "modest": ({"rcs": 0.25}, [])}
    until(lambda: work() == wanted)
    assert queried.metric("container_over_share", of="memory") == [1, 0]
    assert queried.metric("container_memory_bytes", pod="greedy", region="vram0") == [2 << 30]
    assert "over its memory share" in run("status", "--query-port", queried.port).stdout
    shutil.rmtree(node.tree.root / "proc/10")
    until(lambda: not queried.metric("container_engine_busy_ratio", pod="greedy"))
    assert queried.metric("container_engine_busy_ratio", pod="modest")
