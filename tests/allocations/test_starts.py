"""A container starts on a GPU that is its to use, or not at all."""

import json
import shutil
import signal

import pytest

from fastdp.testing import Refused

from fakes import FIRST, SECOND, on_a_disk_that_can_hang
from harness import I915, healthy, run, until
from nvidia_node import GPU
from pods import PodKubelet

A, B = "0000:03:00.0", "0000:04:00.0"
TWO = f"resources: [{{name: a.io/a, drm: {{addresses: '{A}'}}}}, {{name: a.io/b, drm: }}]"
ONLY_A = f"resources: [{{name: a.io/a, drm: {{addresses: '{A}'}}}}]"
each_way = pytest.mark.parametrize("flags", [[], ["--cdi"], ["--bypath=links"]], ids=str)


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.fixture
def gpus(node):
    node.touch("/proc/sys/kernel/random/boot_id").write_text("first")
    return [node.tree.plug(A), node.tree.plug(B)]


def replug(node, gpus, *numbers):
    """Takes the new card and render numbers of A and B."""
    for gpu in gpus:
        node.tree.unplug(gpu)
    pairs = zip((A, B), numbers, strict=True)
    gpus[:] = [node.tree.plug(each, card=card, render=render) for each, (card, render) in pairs]


def swap(node, gpus):
    replug(node, gpus, (1, 129), (0, 128))


def hold(node, pod, resource, *ids):
    """Returns once the daemon has stored the allocation."""
    until(lambda: set(ids) <= set(node.kubelet.healthy(resource)))
    uid = node.kubelet.run(pod, resource, *ids).uid
    records = node.tree.root / "state/allocations-v1"
    until(lambda: any(uid in each.read_text() for each in records.glob("*.json")))


def reboot(node, change, *flags):
    node.processes[-1].stop(signal.SIGKILL)
    node.kubelet.restart()
    node.touch("/proc/sys/kernel/random/boot_id").write_text("second")
    change()
    node.start(*flags).wait_for_log("is listening")


def lose_the_record(node, change, *flags):
    """As after an update from 0.2.0, or a disk that hung."""
    node.processes[-1].stop(), shutil.rmtree(node.tree.root / "state/allocations-v1")
    change()
    return node.start(*flags)


def refusal(kubelet, pod):
    try:
        kubelet.start_container(pod)
    except Refused as error:
        return str(error)
    return ""


@each_way
def test_not_on_another_resources_gpu(node, kubelet, gpus, flags):
    node.start("--config", node.configure(TWO), *flags)
    hold(node, "job", "a.io/a", "card0-0")
    swap(node, gpus)
    until(lambda: "a.io/b: withholding card0" in node.processes[0].log)
    assert "delete the pod" in refusal(kubelet, "job")
    replug(node, gpus, (0, 128), (1, 129))
    until(lambda: not refusal(kubelet, "job"))


@each_way
def test_not_on_a_cordoned_gpu_unless_it_was_there_before(node, kubelet, gpus, flags):
    daemon = node.start(*flags)
    hold(node, "job", I915, "card0-0"), hold(node, "other", I915, "card1-0")
    assert run("cordon", B, *node.flags()).returncode == 0
    assert (refusal(kubelet, "job"), refusal(kubelet, "other")) == ("", "")
    swap(node, gpus)
    until(lambda: "card0 may be another GPU now, and is cordoned" in refusal(kubelet, "job"))
    daemon.stop(), node.start(*flags).wait_for_log("is listening")
    assert "may be another GPU now" in refusal(kubelet, "job")

    assert refusal(kubelet, "other") == ""  # It is at home on A from here on.
    assert run("cordon", A, *node.flags()).returncode == 0
    assert refusal(kubelet, "other") == ""


def test_not_on_a_cordoned_gpu_that_it_is_not_known_to_have_had(node, kubelet, gpus):
    node.start()
    hold(node, "job", I915, "card0-0")
    cordon = node.touch(f"/state/cordon-v1/{B}")
    lose_the_record(node, lambda: swap(node, gpus)).wait_for_log("is listening")
    assert "may be another GPU now" in refusal(kubelet, "job")
    cordon.unlink()
    until(lambda: not refusal(kubelet, "job"))


@pytest.mark.parametrize("config", [TWO, ONLY_A], ids=["another's", "nobody's"])
def test_without_a_record_only_on_a_gpu_of_its_resource(node, kubelet, gpus, config):
    flags = "--config", node.configure(config)
    node.start(*flags)
    hold(node, "job", "a.io/a", "card0-0")
    lose_the_record(node, lambda: swap(node, gpus), *flags).wait_for_log("a.io/a: registered")
    assert "is not one of a.io/a" in refusal(kubelet, "job")


@pytest.mark.parametrize("way", ["envvar", "volume-mounts"])
@pytest.mark.parametrize("by", ["uuid", "index"])
def test_without_a_record_on_the_mig_slice_that_its_id_names(node, kubelet, nvidia, way, by):
    first, second = nvidia.divide(gpu := nvidia.plug(), "1g.10gb", "1g.10gb")
    flags = "--resource", GPU, "--mig-strategy=single", "--pass-device-specs"
    flags += f"--device-list-strategy={way}", f"--device-id-strategy={by}"
    node.start(*flags)
    hold(node, "job", GPU, first)
    lose_the_record(node, lambda: None, *flags).wait_for_log("is listening")
    kubelet.wait_for(GPU, healthy(first, second))
    assert run("cordon", gpu.uuid, *node.flags()).returncode == 0
    assert refusal(kubelet, "job") == ""


def test_a_monitor_does_not_get_another_vendors_gpu(node, kubelet, gpus):
    def change():
        replug(node, gpus, (1, 129), (2, 130))
        node.tree.plug("0000:09:00.0", driver="amdgpu", vendor=0x1002, card=0, render=128)

    node.start("--enable-monitoring")
    hold(node, "exporter", "gpu.intel.com/monitoring", "all")
    assert refusal(kubelet, "exporter") == ""
    change()
    until(lambda: "card0 is a node of another vendor's GPU" in refusal(kubelet, "exporter"))


def test_not_on_a_gpu_that_a_claim_has_followed_to_its_numbers(node, kubelet, api, gpus):
    daemon = node.start("--dra", *api.flags)
    kubelet.wait_for_driver("gpu.intel.com")
    kubelet.run_claim("claimant", api.allocate("c", SECOND))
    daemon.stop(), node.start(*api.flags)
    hold(node, "job", I915, "card0-0")
    swap(node, gpus)
    until(lambda: "card0 is another pod's GPU now" in refusal(kubelet, "job"))


def test_not_with_the_render_node_of_another_pods_gpu(node, kubelet, gpus):
    node.start()
    hold(node, "job", I915, "card0-0"), hold(node, "other", I915, "card1-0")
    replug(node, gpus, (0, 129), (1, 128))
    until(lambda: "renderD128 is no longer a node of its GPU" in refusal(kubelet, "job"))


def test_with_cdi_the_spec_is_right_before_the_container_starts(node, kubelet, gpus):
    node.start("--cdi")
    hold(node, "job", I915, "card0-0")
    (spec,) = node.tree.root.glob("cdi/*.json")
    node.processes[0].freeze()
    replug(node, gpus, (0, 129), (1, 128))
    node.processes[0].thaw()
    until(lambda: "is healthy again" in node.processes[0].log)
    until(lambda: not refusal(kubelet, "job"))
    assert "renderD129" in str(json.loads(spec.read_text())["devices"][0])


def test_not_on_a_gpu_that_no_resource_offers(node, kubelet, gpus):
    node.start("--deny-ids=0x56a1")
    hold(node, "job", I915, "card0-0")
    node.tree.unplug(gpus[0])
    node.tree.plug("0000:09:00.0", device=0x56A1)
    until(lambda: "skipping card0" in node.processes[0].log)
    assert "card0 is gone" in refusal(kubelet, "job")


def test_not_by_a_path_that_leads_to_another_gpu_now(node, kubelet, gpus):
    by_path = "{name: a.io/path, groups: {paths: {path: /dev/dri/renderD128}}}"
    config = f"resources: [{{name: a.io/b, drm: {{addresses: '{B}'}}}}, {by_path}]"
    node.start("--config", node.configure(config))
    hold(node, "job", "a.io/path", *kubelet.wait_for("a.io/path").healthy)
    swap(node, gpus)
    until(lambda: f"renderD128 is a node of card0 ({B}) now" in refusal(kubelet, "job"))


@each_way
def test_after_a_reboot_like_cards_may_trade_places(node, kubelet, gpus, flags):
    node.start(*flags)
    hold(node, "job", I915, "card0-0"), hold(node, "other", I915, "card1-0")
    reboot(node, lambda: swap(node, gpus), *flags)
    kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    assert kubelet.settle() == []
    assert (refusal(kubelet, "job"), refusal(kubelet, "other")) == ("", "")


@pytest.mark.parametrize("numbers", [[(0, 129), (1, 128)], [(1, 128), (2, 129)]], ids=str)
def test_after_a_reboot_a_pod_that_cannot_start_makes_way_for_a_new_one(
    node, kubelet, gpus, numbers
):
    node.start()
    hold(node, "job", I915, "card0-0"), hold(node, "other", I915, "card1-0")
    reboot(node, lambda: replug(node, gpus, *numbers))
    kubelet.wait_for(I915)
    assert kubelet.settle() == ["job", "other"]
    kubelet.end("job"), kubelet.end("other")
    kubelet.wait_for(I915, healthy(*(f"{gpu.name}-0" for gpu in gpus)))
    kubelet.run("again", I915, f"{gpus[0].name}-0")
    assert [n.host_path for n in kubelet.start_container("again").nodes] == [
        str(each) for each in gpus[0].nodes
    ]


def test_not_by_an_index_that_means_another_gpu_now(node, kubelet, nvidia):
    first, second, _ = nvidia.plug(), nvidia.plug(), nvidia.plug()
    node.start("--resource", GPU, "--device-id-strategy=index", "--health-period=50ms")
    hold(node, "job", GPU, second.uuid)
    nvidia.unbind(first)
    until(lambda: "its reply says 1 for nvidia0, which is 0 now" in refusal(kubelet, "job"))


def test_not_on_an_iommu_group_that_is_another_device_now(node, kubelet):
    def bind(*groups):
        for address, group in zip((A, B), groups, strict=True):
            link = node.tree.root / "sys/bus/pci/devices" / address / "iommu_group"
            link.unlink(missing_ok=True)
            node.tree.bind_pci(address, group=group)

    bind(7, 8)
    config = node.configure(TWO.replace("drm", "vfio"))
    node.start("--config", config)
    hold(node, "vm", "a.io/a", "7")
    reboot(node, lambda: bind(8, 7), "--config", config)
    until(lambda: "7 is no longer a node of its GPU" in refusal(kubelet, "vm"))
    lose_the_record(node, lambda: None, "--config", config)
    until(lambda: "its reply says something else" in refusal(kubelet, "vm"))


def test_a_device_that_is_no_gpu_starts_without_asking_us(node, kubelet):
    node.touch("/dev/fuse")
    daemon = node.start("--device", "{name: fuse, groups: {paths: {path: /dev/fuse}}}")
    kubelet.run("job", "squat.ai/fuse")
    daemon.freeze()
    assert kubelet.start_container("job").nodes


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "starting"])
def test_no_claims_spec_is_wrong_while_the_state_disk_hangs(node, kubelet, api, gpus, is_running):
    def nodes():
        specs = (json.loads(each.read_text()) for each in node.tree.root.glob("cdi/*c-uid.json"))
        edits = (device["containerEdits"] for spec in specs for device in spec["devices"])
        return [each["hostPath"] for one in edits for each in one["deviceNodes"]]

    def has(expected):
        try:
            return nodes() in expected
        except FileNotFoundError:
            return False

    node.command = on_a_disk_that_can_hang(node.tree.root / "state")
    daemon = node.start("--dra", "--bypath=links", *api.flags)
    kubelet.wait_for_driver("gpu.intel.com")
    kubelet.run_claim("job", api.allocate("c", FIRST))
    hang = node.touch("/state.hang")
    if is_running:
        swap(node, gpus)
    else:
        daemon.stop(signal.SIGKILL), swap(node, gpus)
        node.start("--dra", "--bypath=links", *api.flags).wait_for_log("is listening")
    right = list(map(str, gpus[0].nodes))
    until(lambda: has([[], right]))
    hang.unlink()
    until(lambda: has([right]))


def test_a_claim_that_the_kubelet_prepares_twice_gets_other_first_names(node, kubelet, api, gpus):
    """The kubelet keeps both replies, and shows each device under its first name."""
    node.start("--dra", *api.flags)
    driver, claim = kubelet.wait_for_driver("gpu.intel.com"), api.allocate("c", FIRST, SECOND)
    ((_, _, kept),) = kubelet.run_claim("job", claim).claims
    for _ in range(2):
        for spec in node.tree.root.glob("cdi/*"):  # A reboot empties the folder.
            spec.unlink()
        kept += driver.prepare(claim)[claim.uid].devices
    assert len({each["cdi_devices"][0] for each in kept}) == 6
    specs = [json.loads(each.read_text()) for each in node.tree.root.glob("cdi/*.json")]
    defined = {f"{spec['kind']}={each['name']}" for spec in specs for each in spec["devices"]}
    assert {name for each in kept for name in each["cdi_devices"]} == defined
    kubelet.end("job")
    assert list(node.tree.root.glob("cdi/*")) == []
