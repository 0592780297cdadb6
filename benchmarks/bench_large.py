"""The largest nodes that the manual allows: what watching one costs, and the memory of its list."""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import pytest

from fastdp.allocations.claims import Allotment, Claim
from fastdp.allocations.claimstore import Store
from fastdp.config.commandline import to_config
from fastdp.config.flags import Flags
from fastdp.daemon.survey import survey
from fastdp.host.files import peek
from fastdp.kinds.paths.groups import MAX_COUNT
from fastdp.kinds.paths.units import MAX_IDS
from fastdp.testing import Kubelet

from fakes import ApiServer, PodResources, Proc
from harness import FASTDP, I915, Node, Queried, refusal, released, until
from measure import cpu_time
from pods import PodKubelet

pytestmark = pytest.mark.timeout(600)
DEFAULT_LIMIT = 110  # MiB. The chart gives a daemon with no features this much.
DRA = "--dra", "--share-mode"
FDINFO = """pos:\t0\nflags:\t02100002\nmnt_id:\t26\nino:\t1073
drm-driver:\ti915\ndrm-client-id:\t{0}\ndrm-pdev:\t{1}
drm-total-system0:\t0\ndrm-shared-system0:\t0\ndrm-resident-system0:\t0
drm-total-local0:\t64 MiB\ndrm-shared-local0:\t0\ndrm-resident-local0:\t32 MiB
drm-engine-render:\t{0} ns\ndrm-engine-copy:\t0 ns\ndrm-engine-compute:\t0 ns
"""


def crowd(node, devices, claims):
    """Returns the claims. Each has a pod with two processes, of which one has the GPU open."""
    for number in range(devices):
        gpu = node.tree.plug(f"{number // 128:04x}:{number % 128:02x}:00.0", render=1000 + number)
        node.give_vram(gpu, 16 << 30)
    flags = Flags([f"--prefix={node.tree.root}", "--hostname-override=n1", *DRA])
    items, proc, made = survey(to_config(flags)).placement.items, Proc(node), []
    for number, item in enumerate(items[:claims]):
        name, pid = f"c{number}", 2 * number + 1
        proc.spawn(pid, name), proc.spawn(pid + 1, name)
        proc.open(pid, 5, item.unit.nodes[1], FDINFO.format(pid, item.unit.address))
        share = Allotment("gpu", "n1", item.ids[0], False, name, 10, None, terms=item.terms)
        made.append(Claim(f"{name}-uid", "team", name, (share,), ((f"{name}-uid", name),)))
    return made


@contextlib.contextmanager
def watching(tree, command, claims, period, *flags):
    """A daemon with a kubelet and an API server of its own, which finds the claims prepared."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=tree.root)))
        node = Node(tree, stack.enter_context(Kubelet()))
        api = stack.enter_context(contextlib.closing(ApiServer(folder)))
        pods, store = PodResources(node.kubelet), Store(folder / "state", "gpu.intel.com")
        stack.callback(pods.server.stop, None)
        stack.callback(node.close)
        for claim in claims:
            store.put(claim)
            api.share(claim.name, claim.devices[0].device, pod=claim.name)
            pods.hold_claim(claim.name, claim.name, claim.devices[0].device)
        node.command = command
        own = "--state-dir", folder / "state", "--cdi-dir", folder / "cdi", *api.flags
        queried = Queried(node, *DRA, *own, "--usage", "--sample-period", period, *flags)
        until(lambda: len(list(folder.glob("cdi/*.json"))) >= len(claims), 60, period=0.1)
        until(lambda: sum(bool(use["share"]) for use in queried.json("usage")) == len(claims), 60)
        yield queried


def least_sample(root, clients):
    """The CPU time of just the system calls that one sample cannot do without."""
    start = time.process_time()
    os.listdir(f"{root}/proc"), os.listdir(f"{root}/var/log/containers")
    for pid in range(1, 2 * clients, 2):
        os.readlink(f"{root}/proc/{pid}/fd/5")
        for file in (
            f"proc/{pid}/fdinfo/5",
            f"sys/class/drm/card{pid // 2}/device/power/runtime_status",
        ):
            peek(f"{root}/{file}", 16384)
    return time.process_time() - start


def test_watching_a_crowded_node(node, bench):
    def scraping(queried):
        def sample():
            start = cpu_time(queried.daemon)
            queried.get("/metrics")
            return cpu_time(queried.daemon) - start

        return sample

    @contextlib.contextmanager
    def both(*how):
        with (
            watching(node.tree, FASTDP, claims, *how) as ours,
            watching(node.tree, released(), claims, *how) as theirs,
        ):
            yield ours, theirs

    def sampling(*flags):
        with both("1s", *flags) as pair:
            time.sleep((window := 0.2 if bench.quick else 9) / 3)  # The start's work ends by then.
            before = [cpu_time(each.daemon) for each in pair]
            time.sleep(window)
            return [(cpu_time(q.daemon) - b) / window for q, b in zip(pair, before, strict=True)]

    claims = crowd(node, *((16, 10) if bench.quick else (1280, 1000)))
    with both("3600s") as pair:  # Only the first sample is taken.
        medians = bench.compare(*map(scraping, pair), rounds=5, warmup=1)
    bench.no_slower("CPU of /metrics, 1,280 devices", medians, target=0.2)
    used = sampling()
    bench.no_slower("CPU a second, 2,000 processes", used, target=0.2)
    bench.ratio("  the floor", (least_sample(node.tree.root, len(claims)), used[1]))
    bench.no_slower("the same with --enforce=evict", sampling("--enforce=evict"))


def peak_mebibytes(process):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )


def gpu_shares(node, devices):
    cards = [node.tree.plug(numa_node=-1).nodes[0] for _ in range(devices)]
    most = refusal(*node.flags(), "--shared-dev-num", 10**6).rpartition(" ")[2]
    return I915, cards[-1], ["--shared-dev-num", most]


def path_devices(node, devices):
    port = node.touch(*(f"/dev/serial/tty{index}" for index in range(devices)))
    group = f"{{count: {min(MAX_COUNT, MAX_IDS // devices)}, paths: [{{path: /dev/serial/tty*}}]}}"
    return "squat.ai/serial", port, ["--device", f"{{name: serial, groups: [{group}]}}"]


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("offer", [gpu_shares, path_devices])
def test_the_longest_list(tree, bench, offer, devices):
    if bench.quick and devices == 1:
        pytest.skip("eight devices show that it runs")
    with PodKubelet() as kubelet, contextlib.closing(Node(tree, kubelet)) as node:
        resource, path, flags = offer(node, devices)
        daemon = node.start(*flags, "--allocation-check-period", "0.3s" if bench.quick else "1s")
        count = len(kubelet.wait_for(resource).healthy)

        def wait(is_whole):
            kubelet.wait_for(resource, lambda listed: (len(listed.healthy) == count) == is_whole)

        for number in range(1 if bench.quick else 2):
            kubelet.run(f"pod{number}", resource)
            path.unlink(), wait(False)
            path.touch(), wait(True)
            kubelet.restart(), wait(True), kubelet.settle()
            until(lambda seen=kubelet.audits: kubelet.audits > seen + 1)
        peak = peak_mebibytes(daemon)
        daemon.stop()
        kubelet.restart(), kubelet.settle()
        daemon = node.start(*flags)  # This one finds the list in the kubelet's checkpoint.
        wait(True)
        peak = max(peak, peak_mebibytes(daemon))
        measure = f"peak RSS, {count:,} IDs of {devices} ({offer.__name__})"
        bench.require(measure, bench.judge(measure, peak, "MiB", at_most=DEFAULT_LIMIT))
