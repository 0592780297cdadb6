"""ResourceSlices, against a small API server."""

import threading

import pytest

from fakes import FIRST, SECOND, published
from harness import REPO, Queried, fetch, free_port, until


def wait_for(api, *names):
    return until(lambda: (found := published(api)) and found.keys() == set(names) and found)


def assert_at_rest(api):
    """Two more looks at the slices write nothing."""
    writes = len(api.writes())
    for _ in range(2):
        calls = len(api.calls)
        until(lambda calls=calls: api.touch() or len(api.calls) > calls, period=0.02)
    assert len(api.writes()) == writes


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1"])
def test_a_gpu_as_intels_users_know_it(node, api, version):
    api.versions = ["v1alpha3", version]
    node.touch("/usr/share/misc/pci.ids").write_text("8086  Intel\n\t56a0  DG2 [Arc A770]\n")
    node.give_vram(node.tree.plug(numa_node=1, vfs=0), 16 << 30)
    node.start("--dra", *api.flags)
    device = wait_for(api, FIRST)[FIRST]
    assert {key: next(iter(value.values())) for key, value in device["attributes"].items()} == {
        "model": "A770",
        "family": "Arc",
        "series": "Arc A-Series",
        "driver": "i915",
        "sriov": True,
        "type": "gpu",
        "pciId": "0x56a0",
        "health": "Healthy",
        "numaNode": 1,
        "resource": "gpu.intel.com/i915",
        "resource.kubernetes.io/pciBusID": "0000:03:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
        **dict.fromkeys(("uuid", "parentUUID", "profile", "driverVersion", "partitionMode"), ""),
        **dict.fromkeys(("computeMajor", "computeMinor"), 0),
    }
    assert device["capacity"] == {"memory": {"value": "16Gi"}, "millicores": {"value": "1k"}}
    (stored,) = api.slices()
    assert stored["apiVersion"] == f"resource.k8s.io/{version}"
    assert ("basic" in stored["spec"]["devices"][0]) == (version == "v1beta1")
    assert stored["metadata"]["ownerReferences"][0]["uid"] == "n1-uid"
    assert_at_rest(api)


def test_says_so_if_the_server_has_no_dra(node, api):
    api.versions, port = [], free_port()
    node.tree.plug()
    node.start("--dra", *api.flags, "--query-port", port)
    until(lambda: "--dra needs Kubernetes 1.34" in fetch(port, "/readyz")[1])
    api.versions = ["v1"]
    until(lambda: fetch(port, "/readyz")[0] == 200)


def test_true_through_plugs_deletions_outages_and_restarts(node, api):
    node.tree.plug()
    daemon = node.start("--dra", *api.flags)
    wait_for(api, FIRST)
    api.wipe()
    wait_for(api, FIRST)

    api.down = True
    gpu = node.tree.plug()
    daemon.wait_for_log("cannot publish")
    api.down = False
    wait_for(api, FIRST, SECOND)
    node.tree.unplug(gpu)
    (taint,) = until(lambda: published(api)[SECOND].get("taints"))
    assert (taint["key"], taint["effect"]) == ("gpu.intel.com/unhealthy", "NoSchedule")
    node.tree.plug(gpu.address, card=9)
    until(lambda: "taints" not in published(api)[SECOND])

    daemon.stop()
    writes = len(api.writes())
    Queried(node, "--dra", *api.flags)
    assert_at_rest(api)
    assert len(api.writes()) == writes


def test_a_deletion_just_before_a_watch_begins_is_not_missed(node, api):
    node.tree.plug()
    daemon, wiped = node.start("--dra", *api.flags), []
    wait_for(api, FIRST)
    assert_at_rest(api)
    api.down = True
    api.touch()
    daemon.wait_for_log("cannot watch")
    api.before_watch = lambda: wiped or wiped.append(api.wipe())
    api.down = False
    until(lambda: wiped)
    wait_for(api, FIRST)


@pytest.mark.parametrize(("flags", "slices"), [([], 4), (["--share-mode"], 7)])
def test_two_hundred_devices(node, api, flags, slices):
    gpus = [node.tree.plug(render=1000 + number) for number in range(200)]
    node.start("--dra", *api.flags, *flags)
    until(lambda: len(published(api) or ()) == 200, timeout=90, period=0.1)
    assert len(api.slices()) == len(api.writes()) == slices
    node.tree.unplug(gpus[100])
    until(lambda: any("taints" in each for each in published(api).values()))
    assert_at_rest(api)
    assert len(api.writes()) == slices + 1
    for added in (1, 2):  # These sort before all the others.
        node.tree.plug(f"0000:00:0{added}.0", card=300 + added, render=2000 + added)
        until(lambda added=added: len(published(api)) == 200 + added)
    assert_at_rest(api)
    assert len(api.writes()) == slices + 3


def test_dropped_fields_cause_one_warning_and_no_loop(node, api):
    api.dropped = ["taints", "allowMultipleAllocations"]
    node.tree.plug()
    gpu = node.tree.plug()
    daemon = node.start("--dra", "--share-mode", *api.flags)
    daemon.wait_for_log("published")
    for _ in range(2):
        assert "requestPolicy" not in wait_for(api, FIRST, SECOND)[FIRST]["capacity"]["millicores"]
        node.tree.unplug(gpu)
        wait_for(api, FIRST)
        assert_at_rest(api)
        gpu = node.tree.plug()
    assert [daemon.log.count(f"drops {field}") for field in api.dropped] == [1, 1]


def test_path_devices_and_dummies_and_config_edits(node, api):
    node.touch("/dev/fuse")
    fuse = "{name: a.io/fuse, groups: {count: 2, paths: {path: /dev/fuse}}}"
    dummy = f"{{name: a.io/dummy, dummy: {REPO}/examples/dummy-devices.json}}"
    node.start("--dra", *api.flags, "--config", node.configure(f"resources: [{fuse}, {dummy}]"))

    def stems():
        return sorted(name.rpartition("-")[0] for name in published(api) or ())

    until(lambda: stems() == ["dev-1", "dev-2", "fuse", "fuse"])
    assert {each["attributes"]["type"]["string"] for each in published(api).values()} == {
        "path",
        "dummy",
    }
    assert {each["spec"]["driver"] for each in api.slices()} == {"a.io"}
    node.configure(f"resources: [{fuse}]")
    until(lambda: stems() == ["fuse", "fuse"])


def test_of_two_instances_that_differ_the_newer_publishes(node, api):
    node.tree.plug()
    node.start("--dra", *api.flags).wait_for_log("published")
    newer = node.start("--dra", "--share-mode", *api.flags)
    newer.wait_for_log("is listening")
    until(lambda: "allowMultipleAllocations" in published(api)[FIRST])
    assert_at_rest(api)
    newer.stop()
    until(lambda: "allowMultipleAllocations" not in published(api)[FIRST])


def test_a_slow_look_at_the_slices_does_not_undo_a_successor(node, api):
    node.tree.plug()
    old = node.start("--dra", *api.flags)
    old.wait_for_log("published")
    assert_at_rest(api)
    first, published_anew = threading.Lock(), threading.Event()

    def delay_one_look(_, path):
        if path.endswith("resourceslices") and first.acquire(blocking=False):
            published_anew.wait()

    api.intercept = delay_one_look
    until(lambda: api.touch() or first.locked())
    node.start("--dra", "--share-mode", *api.flags).wait_for_log("published")
    published_anew.set()
    assert_at_rest(api)
    assert old.log.count("published") == 1


@pytest.mark.parametrize(("kubelet_version", "padding"), [("v1.34.3", 32), ("v1.35.0", 0)])
def test_shareable_gpus_get_padding_only_where_the_scheduler_needs_it(
    node, api, kubelet_version, padding
):
    api.node["status"] = {"nodeInfo": {"kubeletVersion": kubelet_version}}
    node.tree.plug(numa_node=1), node.tree.plug()
    node.start("--dra", "--share-mode", *api.flags)
    gpu = wait_for(api, FIRST, SECOND)[FIRST]
    *pads, first, second = api.slices()[0]["spec"]["devices"]
    assert (len(pads), first["name"], second["name"]) == (padding, FIRST, SECOND)
    driver = node.kubelet.wait_for_driver("gpu.intel.com")
    for pad in pads[:1]:
        assert pad["attributes"].keys() == gpu["attributes"].keys()
        assert "no device" in driver.prepare(api.allocate("a", pad["name"]))["a-uid"].error
    assert_at_rest(api)
