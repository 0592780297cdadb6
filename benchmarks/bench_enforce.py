"""What enforcement does to the daemon's main job."""

from fakes import Proc
from harness import I915, Queried, until
from measure import GPUS, dra_loser, lose_and_return

XE = "gpu.intel.com/xe"
PODS = 40


def run_pods(node, gpus):
    """Yields each pod's name and GPU. They have 1,000 processes, and keep to their shares."""
    proc = Proc(node)
    for pid in range(25 * PODS):
        pod, gpu = f"pod{pid // 25}", gpus[pid // 25 % GPUS]
        proc.spawn(pid + 1, pod)
        if pid % 25 == 0:
            fdinfo = f"drm-client-id: {pid}\ndrm-engine-render: 1 ns\ndrm-total-local0: 1 MiB\n"
            proc.open(pid + 1, 5, f"/dev/dri/{gpu.nodes[1].name}", fdinfo)
            node.give_vram(gpu, 16 << 30)
            yield pod, gpu


def wait_until_enforced(queried, *means):
    until(lambda: [use["enforced_by"] for use in queried.json("usage")] == [list(means)] * PODS)


def test_evict(node, bench, pod_resources, api):
    gpus, others = ([node.tree.plug(driver=d) for _ in range(GPUS)] for d in ("i915", "xe"))
    for index, (pod, gpu) in enumerate(run_pods(node, gpus)):
        pod_resources.hold(pod, I915, f"{gpu.name}-{index // GPUS}")
    shares = "--shared-dev-num", PODS // GPUS
    on = Queried(node, "--resource", I915, *shares, "--enforce", "evict,compute", *api.flags)
    Queried(node, "--resource", XE, *shares)
    wait_until_enforced(on, "evict", "compute")
    medians = bench.compare(
        lambda: lose_and_return(node, gpus[3].nodes[0]),
        lambda: lose_and_return(node, others[3].nodes[0], XE),
        rounds=300,
    )
    bench.ratio("GPU lost -> list, --enforce evict,compute / off", medians, at_most=1.2)


def test_everything_under_dra(node, bench, pod_resources, api):
    gpus, others = ([node.tree.plug(driver=d) for _ in range(GPUS)] for d in ("i915", "xe"))
    regions = [f"drm/{gpu.address}/vram0" for gpu in gpus]
    capacity = "".join(f"{region} {16 << 30}\n" for region in regions)
    node.touch("/sys/fs/cgroup/dmem.capacity").write_text(capacity)
    pods = list(run_pods(node, gpus))
    common = "--dra", "--share-mode", *api.flags
    on = Queried(node, *common, "--resource", I915, "--enforce", "limit,evict,compute")
    Queried(node, *common, "--resource", XE, "--dra-driver", "off.example.com")

    def prepare(driver, pod, gpu):
        device = gpu.address.replace(":", "-").replace(".", "-") + "-0x56a0"
        share = {"shareID": pod, "consumedCapacity": {"millicores": "100"}}
        claim = api.allocate(pod, device, driver=driver, **share)
        status = api.objects[f"namespaces/team/resourceclaims/{pod}"]["status"]
        status["reservedFor"][0]["uid"] = pod
        if driver == "gpu.intel.com":  # The fake lists every claim under that driver.
            pod_resources.hold_claim(pod, pod, device)
        assert not node.kubelet.wait_for_driver(driver).prepare(claim)[claim.uid].error

    for pod, gpu in pods:
        node.touch(f"/sys/fs/cgroup/kubepods/pod{pod}/dmem.max")
        prepare("gpu.intel.com", pod, gpu)
        # Each loss makes a daemon rewrite its claims' specs, so both sides need as many claims.
        prepare("off.example.com", f"off-{pod}", others[gpus.index(gpu)])
    wait_until_enforced(on, "limit", "evict", "compute")

    medians = bench.compare(
        dra_loser(node, "gpu.intel.com", gpus[3].nodes[0]),
        dra_loser(node, "off.example.com", others[3].nodes[0]),
        rounds=300,
    )
    bench.ratio("GPU lost -> DRA health stream, every means / off", medians, at_most=1.2)
