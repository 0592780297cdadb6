"""`--enforce evict`, with the real daemon, fdinfo fixtures and a fake API server."""

import itertools
import json
import shutil

import pytest

from fakes import Proc
from harness import I915, Queried, healthy, refusal, run, until
from nvidia_node import GPU, SERVE
from tenants import PODS, EvictingServer

RENDER = "/dev/dri/renderD128"
DEVICE = "0000-03-00-0-0x56a0"
QUICK = ["--sample-period", "50ms", "--enforce-grace", "100ms"]


@pytest.fixture
def api(tree):
    api = EvictingServer(tree.root)
    yield api
    api.close()


class Gpu:
    """One GPU of 16Gi in eight shares, and the pods on it."""

    def __init__(self, node, api, pod_resources):
        self._node, self._api, self._pod_resources = node, api, pod_resources
        self._proc, self._pids, self._ids = Proc(node), {}, (f"card0-{n}" for n in range(8))
        node.give_vram(node.tree.plug(), 16 << 30)

    def add(self, pod, gibibytes, shares=1, **metadata):
        self._pids[pod] = 10 + len(self._pids)
        self._api.add_pod(pod, **metadata)
        self._proc.spawn(self._pids[pod], pod)
        self._pod_resources.hold(pod, I915, *itertools.islice(self._ids, shares))
        self.use(pod, gibibytes)

    def use(self, pod, gibibytes, more="", descriptor=5, client=None):
        client = client or f"{self._pids[pod]}{descriptor}"
        fdinfo = f"drm-client-id:\t{client}\ndrm-total-vram0:\t{gibibytes << 10} MiB\n{more}"
        self._proc.open(self._pids[pod], descriptor, RENDER, fdinfo)

    def remove(self, pod):
        shutil.rmtree(self._node.tree.root / f"proc/{self._pids[pod]}")
        del self._api.objects[f"{PODS}/{pod}"]

    def start(self, means="evict", *flags):
        flags = flags or ("--shared-dev-num", 8)
        return Queried(self._node, "--enforce", means, *QUICK, *self._api.flags, *flags)


@pytest.fixture
def gpu(node, api, pod_resources):
    return Gpu(node, api, pod_resources)


def usage(queried, pod):
    return next((use for use in queried.json("usage") if use["pod"] == pod), {})


def wait_for_note(queried, pod, text):
    until(lambda: any(text in note for note in usage(queried, pod).get("enforcement_notes", ())))


def test_one_pod_at_a_time_and_the_worst_first(gpu, api):
    gpu.add("bad", 3), gpu.add("worst", 9), gpu.add("exact", 4, shares=2)
    queried = gpu.start()
    wait_for_note(queried, "bad", "waiting for team/worst to leave the GPU")
    assert api.evicted == ["worst-uid"]
    gpu.remove("worst")
    until(lambda: api.reasons("bad") == ["GpuShareExceeded", "GpuShareEvicted"])
    assert (api.evicted, api.reasons("exact")) == (["worst-uid", "bad-uid"], [])
    assert "uses 9Gi of card0's memory and holds 2Gi" in api.events[0]["message"]

    exact = usage(queried, "exact")
    assert (exact["memory_limit_bytes"], exact["enforced_by"]) == (4 << 30, ["evict"])
    assert queried.metric("container_memory_limit_bytes", pod="exact") == [4 << 30]
    assert queried.metric("container_share_enforced", pod="exact") == [0, 1, 0]
    assert queried.metric("evictions_total", device="card0") == [0, 2]
    assert [each["pod"] for each in json.loads(queried.get("/usage"))["evictions"]] == [
        "worst",
        "bad",
    ]
    text = " ".join(run("status", "--query-port", queried.port).stdout.split())
    assert "team/exact main card0 25% - 4Gi 4Gi evict" in text
    assert "team/worst card0 memory 20" in text


def test_a_budget_spares_its_own_pod_only(gpu, api):
    gpu.add("guarded", 9), gpu.add("bad", 3)
    api.protected.add("guarded")
    queried = gpu.start()
    until(lambda: api.evicted)
    queried.daemon.wait_for_log("not evicted: its disruption budget")
    assert api.evicted == ["bad-uid"]
    gpu.remove("bad"), api.protected.clear()
    until(lambda: api.evicted == ["bad-uid", "guarded-uid"])


def test_pods_that_are_left_alone(gpu, api, pod_resources):
    gpu.add("monitor", 5, shares=0)
    pod_resources.hold("monitor", "gpu.intel.com/monitoring", "all")
    gpu.add("namesake", 5, container="f" * 64)
    gpu.add("static", 5, annotations={"kubernetes.io/config.mirror": "1"})
    gpu.add("lender", 5), gpu.add("borrower", 0)
    gpu.use("borrower", 5, client="135")
    gpu.add("sharer", 0)  # Two files have the same buffer of 2Gi.
    for descriptor in (5, 6):
        gpu.use("sharer", 2, "drm-shared-vram0:\t2048 MiB\n", descriptor)
    gpu.add("bad", 3)
    queried = gpu.start()
    until(lambda: api.evicted)
    wait_for_note(queried, "monitor", "lists no share")
    wait_for_note(queried, "namesake", "no such pod with the containers")
    wait_for_note(queried, "static", "static pod")
    wait_for_note(queried, "lender", "another pod has one of its GPU files open")
    assert api.evicted == ["bad-uid"]
    assert {each["involvedObject"]["name"] for each in api.events} == {"bad"}


def test_a_pod_that_holds_the_whole_gpu_is_left_alone(gpu):
    gpu.add("whole", 17, shares=8)
    queried = gpu.start()
    wait_for_note(queried, "whole", "holds the whole GPU")
    assert usage(queried, "whole")["enforced_by"] == []


def test_the_last_figures_of_a_suspended_gpu_are_no_ground(node, gpu, api):
    gpu.add("idle", 1)
    queried = gpu.start()
    until(lambda: usage(queried, "idle").get("enforced_by"))
    node.touch("/sys/class/drm/card0/device/power/runtime_status").write_text("suspended\n")
    wait_for_note(queried, "idle", "the GPU is suspended")
    assert usage(queried, "idle")["enforced_by"] == []


def test_a_pod_that_is_replaced_at_the_last_moment_is_not_evicted(gpu, api):
    def replace(_method, path):
        if path.endswith("/eviction"):
            api.add_pod("web", uid="new-uid", container="f" * 64)

    gpu.add("web", 9)
    api.intercept = replace
    gpu.start().daemon.wait_for_log("does not match")
    assert not api.evicted


def test_nothing_happens_while_the_kubelet_is_silent(gpu, api, pod_resources):
    gpu.add("bad", 9)
    pod_resources.server.stop(None).wait()
    wait_for_note(gpu.start(), "bad", "the kubelet has not said who holds what")
    assert not api.events


def test_of_two_instances_only_one_evicts(gpu, api):
    gpu.add("bad", 1)
    old = gpu.start()
    until(lambda: usage(old, "bad").get("enforced_by"))
    old.daemon.freeze()
    new = gpu.start()
    gpu.use("bad", 9)
    until(lambda: usage(new, "bad")["memory_bytes"] == {"vram0": 9 << 30})
    wait_for_note(new, "bad", "another instance does the evicting")
    assert not api.events
    old.daemon.stop(9)
    until(lambda: api.evicted == ["bad-uid"])


def test_only_the_instance_in_charge_evicts(node, gpu, api):
    old = gpu.start()
    until(lambda: any(node.tree.root.glob("state/evict-v1/*")))
    gpu.start()
    old.daemon.wait_for_log("another instance does the evicting")
    gpu.add("within", 1), gpu.add("bad", 9)
    node.kubelet.allocate(I915, ["card0-0"])
    until(lambda: api.evicted)
    assert (api.evicted, api.reasons("within")) == (["bad-uid"], [])
    assert "team/bad" not in old.daemon.log


@pytest.mark.parametrize(
    ("refused", "status", "message"),
    [
        ("Event", 403, "exceeded quota"),
        ("Eviction", 400, 'admission webhook "guard" denied the request'),
        ("Eviction", 422, "ValidatingAdmissionPolicy 'a' with binding 'b' denied request"),
    ],
)
def test_a_pod_whose_namespace_refuses_shields_no_other(gpu, api, refused, status, message):
    def refuse(method, path, query, body):
        if body and body.get("kind") == refused and "worst" in json.dumps(body):
            return status, {"message": message}
        return answer(method, path, query, body)

    gpu.add("worst", 9), gpu.add("bad", 3)
    answer, api.answer = api.answer, refuse
    queried = gpu.start()
    until(lambda: api.evicted == ["bad-uid"])
    queried.daemon.wait_for_log(message)


def test_a_failing_server_is_no_reason_to_pass_over_the_worst_pod(gpu, api):
    """The name of this pod is in each error about it."""

    def fail(method, path, query, body):
        if path.endswith("/webhook/eviction"):
            failures.append(path)
            return 500, {"message": "etcdserver: request timed out"}
        return answer(method, path, query, body)

    gpu.add("webhook", 9), gpu.add("bad", 3)
    answer, api.answer, failures = api.answer, fail, []
    gpu.start()
    until(lambda: len(failures) > 3)
    assert not api.evicted


def test_compute_counts_only_while_another_holder_is_short(gpu, api):
    gpu.add("hog", 1), gpu.add("other", 1, shares=4)
    queried, ticks, cycles = gpu.start("evict,compute"), itertools.count(), {"hog": 0, "other": 0}

    def work(**percent):
        total = f"drm-total-cycles-rcs:\t{100 * next(ticks)}\n"
        for pod in cycles:
            cycles[pod] += percent[pod]
            gpu.use(pod, 1, f"drm-cycles-rcs:\t{cycles[pod]}\n{total}")
        return usage(queried, "hog")

    for _ in range(20):
        until(lambda: work(hog=90, other=0).get("over_share") == ["compute"])
    assert not api.events
    until(lambda: work(hog=90, other=10) and api.evicted == ["hog-uid"])
    assert "uses 90% of card0 and holds 12%" in api.events[0]["message"]


def test_claims_add_up_and_an_unknown_one_stops_the_eviction(node, gpu, api, pod_resources):
    queried = gpu.start("evict", "--dra", "--share-mode", "--allocation-check-period=200ms")
    consumed = {"millicores": "100", "memory": "3Gi"}
    one, two = (api.allocate(n, DEVICE, shareID=n, consumedCapacity=consumed) for n in "ab")
    driver = node.kubelet.wait_for_driver("gpu.intel.com")
    assert not driver.prepare(one)[one.uid].error  # An unknown claim would hold it back.
    gpu.add("pod", 5, shares=0)
    pod_resources.hold_claim("pod", "a", DEVICE)
    held = pod_resources.pods["pod"].containers[0].dynamic_resources
    held.add(claim_name="b", claim_resources=held[0].claim_resources)
    wait_for_note(queried, "pod", "has no readable record")
    assert not driver.prepare(two)[two.uid].error
    until(lambda: usage(queried, "pod")["enforced_by"] == ["evict"])
    gpu.use("pod", 7)
    until(lambda: api.evicted == ["pod-uid"])
    assert "uses 7Gi of card0's memory and holds 6Gi" in api.events[0]["message"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enforce kill", "--enforce 'kill': expected one of limit, evict, compute"),
        ("--enforce limit", "--enforce limit needs --dra and --share-mode"),
        ("--enforce compute", "--enforce compute needs evict"),
        ("--enforce evict --enforce-grace 0", "--enforce-grace '0'"),
        ("--enforce evict --state-dir /dev/null", "--enforce evict needs --state-dir"),
    ],
)
def test_bad_flags(node, api, flags, message):
    assert message in refusal(*node.flags(), *api.flags, *flags.split())


@pytest.mark.parametrize("live", [True, False])
def test_a_pod_keeps_the_share_that_it_was_admitted_with(node, gpu, api, live):
    def configure(shares):
        return node.configure(f"resources: {{name: {I915}, drm: {{}}, shares: {shares}}}")

    gpu.add("whole", 10)
    queried = gpu.start("evict", "--config", configure(1))
    queried.daemon.wait_for_log("team/whole on card0: no eviction: it holds the whole GPU")
    if live:
        configure(4)
    else:
        queried.daemon.stop()
        queried = gpu.start("evict", "--config", configure(4))
    queried.daemon.wait_for_log("withholding card0")
    node.kubelet.restart()
    node.kubelet.wait_for(I915, healthy("card0-0"))
    wait_for_note(queried, "whole", "it holds the whole GPU")
    assert (usage(queried, "whole")["share"], api.reasons("whole")) == (1, [])


def test_a_damaged_record_of_another_container_spares_the_pod(node, gpu, api, pod_resources):
    queried = gpu.start("evict", "--dra", "--share-mode")
    share = {"millicores": "100", "memory": "3Gi"}
    for name in "ab":
        claim = api.allocate(name, DEVICE, shareID=name, consumedCapacity=share)
        node.kubelet.wait_for_driver("gpu.intel.com").prepare(claim)
    gpu.add("pod", 0, shares=0), pod_resources.hold_claim("pod", "a", DEVICE)
    containers = pod_resources.pods["pod"].containers
    devices = containers[0].dynamic_resources[0].claim_resources
    containers.add(name="side").dynamic_resources.add(claim_name="b", claim_resources=devices)
    node.damage(node.tree.root / "state/claims/gpu.intel.com/b-uid.json")
    wait_for_note(queried, "pod", "no readable record")


def test_a_buffer_that_may_be_another_pods_does_not_count(gpu, api):
    shared = "drm-shared-vram0:\t3072 MiB\n"
    gpu.add("producer", 0, shares=4), gpu.add("viewer", 0), gpu.add("bad", 0)
    gpu.use("producer", 6, shared), gpu.use("viewer", 4, shared), gpu.use("bad", 3)
    gpu.start()
    until(lambda: api.evicted)
    assert (api.evicted, api.reasons("viewer")) == (["bad-uid"], [])


def test_a_pod_on_a_time_sliced_nvidia_gpu(node, nvidia, api, pod_resources):
    card = nvidia.plug()
    for replica, (pod, mebibytes) in enumerate([("good", 30_000), ("bad", 50_000)]):
        api.add_pod(pod), Proc(node).spawn(10 + replica, pod)
        pod_resources.hold(pod, GPU, f"{card.uuid}::{replica}")
        nvidia.run(card, 10 + replica, mebibytes=mebibytes, percent=10)
    node.start(*SERVE, "--shared-dev-num=2", "--enforce=evict", *QUICK, *api.flags)
    until(lambda: api.evicted)
    assert (api.evicted, api.reasons("good")) == (["bad-uid"], [])
