"""`--enforce limit` on a fake cgroup tree, and what a container is told of its shares."""

import json
from pathlib import Path

import pytest

from harness import Queried, until

FIRST, SECOND = "0000-03-00-0-0x56a0", "0000-04-00-0-0x56a0"
ONE, TILE0, TILE1 = "drm/0000:03:00.0/vram0", "drm/0000:04:00.0/vram0", "drm/0000:04:00.0/vram1"
GI = 1 << 30


class Rig:
    """Two GPUs of 16Gi, the second with two tiles, and a daemon that limits their shares."""

    def __init__(self, node, api, pod_resources):
        self._node, self._api, self._pod_resources = node, api, pod_resources
        self.gpus = [node.tree.plug(driver="xe"), node.tree.plug(driver="xe")]
        self.capacity = node.touch("/sys/fs/cgroup/dmem.capacity")
        self.capacity.write_text(f"{ONE} {16 * GI}\n{TILE0} {8 * GI}\n{TILE1} {8 * GI}\n")

    def start(self, *flags):
        flags = flags or ("--enforce", "limit")
        self.queried = Queried(self._node, "--dra", "--share-mode", *self._api.flags, *flags)
        self.driver = self._node.kubelet.wait_for_driver("gpu.intel.com")

    def cgroup(self, path="kubepods/podp-1", *, has_dmem=True):
        """Returns its dmem.max. Writes pile up in this plain file, where a kernel would merge."""
        for parent in Path(path).parents:
            self._node.touch(f"/sys/fs/cgroup/{parent}/cgroup.subtree_control")
        limit = self.capacity.parent / path / "dmem.max"
        limit.parent.mkdir()
        if has_dmem:
            self.reset(limit)
        return limit

    def reset(self, limit):
        limit.with_name("new").write_text(f"{ONE} max\n{TILE0} max\n{TILE1} max\n")
        limit.with_name("new").rename(limit)

    def reserve(self, claim, *pods):
        users = [{"resource": "pods", "name": pod, "uid": f"{pod}-1"} for pod in pods]
        self._api.objects[f"namespaces/team/resourceclaims/{claim}"]["status"]["reservedFor"] = (
            users
        )
        for pod in pods:
            self._pod_resources.join(pod, claim)

    def prepare(self, *arguments, **options):
        assert not self.refusal(*arguments, **options)

    def refusal(self, name, *devices, pod="p", admin=False, **consumed):
        share = {"shareID": name, "consumedCapacity": {"millicores": "250"} | consumed}
        claim = self._api.allocate(name, *devices, **({"adminAccess": True} if admin else share))
        self.reserve(name, pod)
        held = self._pod_resources.pods[pod].containers[0].dynamic_resources[-1].claim_resources
        for device in devices:
            held.add(driver_name="gpu.intel.com", device_name=device)
        return self.driver.prepare(claim)[claim.uid].error

    def has_spec(self, claim):
        return any(self._node.tree.root.glob(f"cdi/*_{claim}-uid.json"))

    def shown(self):
        """The first pod on the first GPU, as /devices has it."""
        return until(lambda: self.queried.json("devices")[0]["pods"])[0]

    def edits(self, claim):
        (spec,) = (self._node.tree.root / "cdi").glob(f"*_{claim}-uid.json")
        return json.loads(spec.read_text())["devices"][0]["containerEdits"]


@pytest.fixture
def rig(node, api, pod_resources):
    return Rig(node, api, pod_resources)


def limits(file):
    latest = dict(line.split() for line in file.read_text().splitlines())
    return {region: int(size) for region, size in latest.items() if size != "max"}


def test_the_limit_is_set_when_prepare_returns_in_every_layout(rig):
    rig.start()
    for index, layout in enumerate(
        [
            "kubelet/kubepods/burstable/pod{}-1",
            "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{}_1.slice",
            "kubepods/pod{}-1",
            "kubepods/burstable/pod{}-1",
            "kubepods/besteffort/pod{}-1",
            "kubepods.slice/kubepods-pod{}_1.slice",
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}_1.slice",
            "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{}_1.slice",
        ]
    ):
        limit = rig.cgroup(layout.format(f"p{index}"))
        rig.prepare(f"c{index}", FIRST, pod=f"p{index}", memory="1Gi")
        assert limits(limit) == {ONE: GI}, layout
    assert (rig.shown()["enforced_by"], rig.shown()["memory_limit_bytes"]) == (["limit"], GI)
    assert rig.queried.metric("container_share_enforced", pod="p0", by="limit") == [1]


def test_a_pods_claims_add_up_on_each_gpu(rig):
    limit, neighbour = rig.cgroup(), rig.cgroup("kubepods/podq-1")
    rig.start()
    rig.prepare("a", FIRST, SECOND, memory="2Gi")
    assert limits(limit) == {ONE: 2 * GI, TILE0: GI, TILE1: GI}
    rig.prepare("b", FIRST)  # It names no memory, so it has its quarter of the GPU's.
    assert limits(limit) == {ONE: 6 * GI, TILE0: GI, TILE1: GI}
    rig.prepare("c", SECOND, admin=True)
    assert (limits(limit), limits(neighbour)) == ({ONE: 6 * GI}, {})


def test_a_pod_that_joins_later_and_a_limit_that_is_reset(rig):
    first = rig.cgroup()
    rig.start()
    rig.prepare("a", FIRST, memory="3Gi")
    rig.reserve("a", "p", "late")
    late = rig.cgroup("kubepods/podlate-1")
    until(lambda: limits(late) == {ONE: 3 * GI})
    rig.reset(first)
    until(lambda: limits(first) == {ONE: 3 * GI})


def test_a_damaged_record_lowers_no_limit(node, rig):
    limit = rig.cgroup()
    rig.start()
    rig.prepare("a", FIRST, memory="3Gi"), rig.prepare("b", FIRST, memory="1Gi")
    node.damage(node.tree.root / "state/claims/gpu.intel.com/a-uid.json")
    rig.prepare("c", FIRST, memory="1Gi")
    assert limits(limit) == {ONE: 5 * GI}


def test_a_claim_from_the_last_release_gets_its_limit(node, rig):
    limit = rig.cgroup()
    rig.start("--v", "0")
    rig.prepare("a", FIRST, memory="3Gi")
    rig.queried.daemon.stop()
    assert not limits(limit)
    file = node.tree.root / "state/claims/gpu.intel.com/a-uid.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "pods"})
    )
    rig.start()
    until(lambda: limits(limit) == {ONE: 3 * GI})


def test_no_pod_starts_until_its_limit_is_set(rig):
    rig.start()
    assert "none of its pods has a cgroup" in rig.refusal("a", FIRST, memory="3Gi")
    limit = rig.cgroup(has_dmem=False)
    assert "cannot write dmem.max" in rig.refusal("a", FIRST, memory="3Gi")
    assert (rig.shown()["enforced_by"], limit.exists()) == ([], False)
    for parent in limit.parents[1], limit.parents[2]:
        assert "+dmem" in (parent / "cgroup.subtree_control").read_text()

    limit.symlink_to("/dev/null")  # It takes every write and keeps none.
    assert "did not take the limit" in rig.refusal("a", FIRST, memory="3Gi")
    until(lambda: not rig.has_spec("a"))
    rig.reset(limit)
    rig.prepare("a", FIRST, memory="3Gi")
    assert (limits(limit), rig.has_spec("a")) == ({ONE: 3 * GI}, True)


def test_a_gpu_that_can_have_no_limit_takes_only_whole_claims(rig):
    rig.capacity.unlink()
    rig.cgroup(), rig.start()
    assert "no dmem region for it; add `evict`" in rig.refusal("a", FIRST, memory="3Gi")
    rig.prepare("whole", SECOND, millicores="1k")


def test_no_region_is_said_once(rig):
    rig.capacity.unlink()
    limit = rig.cgroup()
    rig.start("--enforce", "limit,evict")
    rig.prepare("a", FIRST, memory="3Gi"), rig.prepare("b", FIRST, memory="1Gi")
    assert (rig.shown()["enforced_by"], limits(limit)) == ([], {})
    assert "no dmem region" in rig.shown()["enforcement_notes"][0]
    rig.queried.daemon.wait_for_log("get no limit")
    rig.queried.daemon.stop()
    assert rig.queried.daemon.log.count("card0 (0000:03:00.0) get no limit") == 1


def test_a_container_with_several_claims_is_told_of_each_and_gets_all_links(rig):
    def links(claim):
        (mount,) = rig.edits(claim)["mounts"]
        return {link.name for link in Path(mount["hostPath"]).iterdir()}

    first, second = ({link.name for link in gpu.links} for gpu in rig.gpus)
    rig.start("--bypath", "links")
    rig.prepare("a", FIRST, memory="3Gi"), rig.prepare("other", SECOND, pod="q")
    assert (links("a"), links("other")) == (first, second)
    rig.prepare("b", SECOND, millicores="500")
    assert links("a") == links("b") == first | second

    env = dict(each.split("=", 1) for claim in "ab" for each in rig.edits(claim)["env"])
    one, two = (":".join(map(str, gpu.nodes)) for gpu in rig.gpus)
    assert {name: value for name, value in env.items() if "_SHARE_" in name} == {
        "FASTDP_SHARE_A_UID_0": f"claim=a,request=gpu,device={FIRST},nodes={one},"
        f"millicores=250,memory_bytes={3 * GI}",
        "FASTDP_SHARE_B_UID_0": f"claim=b,request=gpu,device={SECOND},nodes={two},millicores=500",
    }

    rig.reserve("other", "q", "late")  # The kubelet prepares only this pod's own claim.
    rig.prepare("own", FIRST, pod="late")
    assert links("other") == links("own") == first | second


def test_a_damaged_record_lowers_no_limit_after_a_restart(node, rig):
    limit = rig.cgroup()
    rig.start()
    rig.prepare("a", FIRST, memory="8Gi"), rig.prepare("b", FIRST, memory="1Gi")
    rig.queried.daemon.stop()
    (node.tree.root / "state/claims/gpu.intel.com/a-uid.json").write_text("{")
    rig.start()
    until(lambda: "keeps the higher limit" in str(rig.shown()["enforcement_notes"]))
    assert limits(limit) == {ONE: 9 * GI}


def test_a_claim_that_cannot_be_read_gives_no_pod_too_low_a_limit(rig, api):
    rig.cgroup(), rig.cgroup("kubepods/podq-1")
    rig.start()
    rig.prepare("big", FIRST, memory="8Gi"), rig.prepare("other", SECOND, pod="q", memory="2Gi")
    answer = api.answer
    api.answer = lambda verb, path, *more: (
        (500, {"message": "etcd"}) if path.endswith("/big") else answer(verb, path, *more)
    )
    rig.reserve("big", "p", "late"), rig.reserve("other", "q", "joiner")
    late, joiner = rig.cgroup("kubepods/podlate-1"), rig.cgroup("kubepods/podjoiner-1")
    assert "500 etcd" in rig.refusal("own", FIRST, pod="late", memory="1Gi")
    until(lambda: not rig.has_spec("big"))  # Nor can it start with the claim that it has joined.
    assert not limits(late)
    until(lambda: limits(joiner) == {TILE0: GI, TILE1: GI})
    until(lambda: "unconfirmed" in str(rig.queried.json("devices")[0]["pods"]))
    api.answer = answer
    rig.prepare("own", FIRST, pod="late", memory="1Gi")
    assert limits(late) == {ONE: 9 * GI}
    until(lambda: rig.has_spec("big"))


def test_a_pod_that_comes_after_an_outage_has_its_limit_when_prepare_returns(rig, api):
    rig.cgroup(), rig.start()
    rig.prepare("a", FIRST, memory="3Gi")
    api.down = True
    rig.reserve("a", "p", "joiner"), rig.cgroup("kubepods/podjoiner-1")
    rig.queried.daemon.wait_for_log("cannot find pods that share a claim")
    api.down = False
    limit = rig.cgroup("kubepods/podnew-1")
    rig.prepare("b", FIRST, pod="new", memory="1Gi")
    assert limits(limit) == {ONE: GI}


def test_a_pod_with_no_gpu_costs_no_call_and_one_that_joins_costs_one(rig, api, pod_resources):
    rig.start()
    for number in range(20):
        rig.cgroup(f"kubepods/podp{number}-1")
        rig.prepare(f"c{number}", FIRST, pod=f"p{number}", memory="100Mi")
    reads = []
    api.intercept = lambda _, path: reads.append(path) if "resourceclaims" in path else None
    for number in range(3):
        looks = pod_resources.calls
        rig.cgroup(f"kubepods/podplain{number}-1")
        until(lambda looks=looks: pod_resources.calls > looks)
    rig.reserve("c7", "p7", "late")
    late = rig.cgroup("kubepods/podlate-1")
    until(lambda: limits(late))
    assert {path.rpartition("/")[2] for path in reads} == {"c7"}


def test_the_pods_of_a_pod_group_get_their_limits(rig, api, pod_resources):
    def add(pod):
        api.objects[f"/api/v1/namespaces/team/pods/{pod}"] = {"metadata": {"uid": f"{pod}-1"}}
        pod_resources.join(pod, "c")
        return rig.cgroup(f"kubepods/pod{pod}-1")

    claim = api.allocate("c", FIRST, shareID="c", consumedCapacity={"memory": "3Gi"})
    group = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "g", "uid": "g-1"}
    api.objects["namespaces/team/resourceclaims/c"]["status"]["reservedFor"] = [group]
    first = add("first")
    rig.start()
    assert not rig.driver.prepare(claim)[claim.uid].error
    assert limits(first) == {ONE: 3 * GI}
    second = add("second")
    until(lambda: limits(second) == {ONE: 3 * GI})


def test_claims_from_templates_are_read_once(node, rig, api):
    rig.start("--bypath", "links")
    reads = []
    api.intercept = lambda _, path: reads.append(path) if "resourceclaims/c" in path else None
    for name in ("c1", "c2", "c3"):
        claim = api.allocate(name, FIRST, shareID=name, consumedCapacity={"millicores": "10"})
        rig.reserve(name, f"pod-{name}")
        metadata = api.objects[f"namespaces/team/resourceclaims/{name}"]["metadata"]
        metadata["ownerReferences"] = [{"kind": "Pod", "name": f"pod-{name}"}]
        assert not rig.driver.prepare(claim)[claim.uid].error
    assert len(reads) == 3


def test_links_cover_the_gpus_of_several_resources(node, rig):
    def links(claim):
        (mount,) = rig.edits(claim)["mounts"]
        return {link.name for link in Path(mount["hostPath"]).iterdir()}

    other = node.tree.plug("0000:05:00.0", driver="i915")
    rig.start("--bypath", "links")
    rig.prepare("a", FIRST), rig.prepare("b", "0000-05-00-0-0x56a0")
    both = {link.name for gpu in (rig.gpus[0], other) for link in gpu.links}
    assert links("a") == links("b") == both
    rig.queried.daemon.stop(), rig.start("--bypath", "links")
    rig.prepare("c", SECOND, pod="q")
    assert links("a") == links("b") == both
