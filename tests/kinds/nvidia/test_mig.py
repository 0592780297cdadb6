"""MIG slices on the stand-in library."""

import pytest

from harness import healthy, listed, run, until
from nvidia_node import GPU, SERVE

SMALL, LARGE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"


@pytest.fixture
def gpus(nvidia):
    return [nvidia.plug(), nvidia.plug()]


def all_healthy(*ids):
    return listed(dict.fromkeys(ids, True))


def test_mixed_follows_the_layout(node, nvidia, gpus):
    wait_for = node.kubelet.wait_for
    node.start(*SERVE, "--mig-strategy=mixed", "--pass-device-specs", "--device-id-strategy=index")
    wait_for(GPU, all_healthy(gpus[0].uuid, gpus[1].uuid))

    small, large, media = nvidia.divide(gpus[0], "1g.10gb", "3g.40gb", "1g.10gb+me")
    wait_for(GPU, all_healthy(gpus[1].uuid))
    for resource, uuid in (SMALL, small), (LARGE, large), (f"{SMALL}.me", media):
        wait_for(resource, all_healthy(uuid))
    got = node.kubelet.allocate(LARGE, [large])
    assert got.env == {"NVIDIA_VISIBLE_DEVICES": "0:1"}
    assert [each.host_path.partition("/dev/")[2].rpartition("/dev/")[2] for each in got.nodes] == [
        *("nvidia1", "nvidia-caps/nvidia-cap156", "nvidia-caps/nvidia-cap157"),
        *("nvidiactl", "nvidia-uvm"),
    ]

    wait_for(LARGE, all_healthy(*nvidia.divide(gpus[0], "3g.40gb", "3g.40gb")))
    until(lambda: not node.kubelet.lists(SMALL)[-1].health)
    nvidia.change(gpus[0], mig=0, slices={})
    wait_for(GPU, all_healthy(gpus[0].uuid, gpus[1].uuid))
    until(lambda: not node.kubelet.lists(LARGE)[-1].health)


def test_single_offers_slices_only_while_all_are_alike(node, nvidia, gpus):
    first = nvidia.divide(gpus[0], "1g.10gb", "1g.10gb")
    daemon = node.start(*SERVE, "--mig-strategy=single")
    node.kubelet.wait_for(GPU, all_healthy(gpus[1].uuid))
    daemon.wait_for_log("single needs every GPU in MIG mode")
    node.kubelet.wait_for(GPU, all_healthy(*first, *nvidia.divide(gpus[1], "1g.10gb")))
    nvidia.divide(gpus[1], "3g.40gb")
    node.kubelet.wait_for(GPU, all_healthy())


def test_none_offers_the_gpu_whole_with_its_slices_faults(node, nvidia, gpus):
    nvidia.divide(gpus[0], "1g.10gb")
    node.start(*SERVE, "--health-hold-down=10m")
    node.kubelet.wait_for(GPU, all_healthy(gpus[0].uuid, gpus[1].uuid))
    nvidia.xid(gpus[0], 95, gi=1)
    node.kubelet.wait_for(GPU, healthy(gpus[1].uuid))


def test_what_reaches_a_slice(node, nvidia, gpus):
    one, two = nvidia.divide(gpus[0], "1g.10gb", "1g.10gb")
    node.start(*SERVE, "--mig-strategy=mixed", "--health-hold-down=10m")

    def after(*command, left):
        assert run(*command, *node.flags()).returncode == 0
        node.kubelet.wait_for(SMALL, healthy(*left))

    node.kubelet.wait_for(SMALL, healthy(one, two))
    nvidia.xid(gpus[0], 95, gi=2)
    node.kubelet.wait_for(SMALL, healthy(one))
    after("clear", two, left=[one, two])
    after("cordon", one, left=[two])
    after("uncordon", one, left=[one, two])
    after("cordon", gpus[0].address, left=[])
    after("uncordon", gpus[0].address, left=[one, two])
    nvidia.xid(gpus[0], 79)
    node.kubelet.wait_for(SMALL, healthy())
    after("clear", gpus[0].uuid, left=[one, two])
    nvidia.unbind(gpus[0])
    node.kubelet.wait_for(SMALL, listed({one: False, two: False}))


def test_a_path_cannot_have_a_gpu_whose_slices_are_offered(node, nvidia):
    (piece,) = nvidia.divide(nvidia.plug(), "1g.10gb")
    device = "{name: raw, groups: [{paths: [{path: /dev/nvidia1}]}]}"
    daemon = node.start(*SERVE, "--mig-strategy=mixed", "--device", device)
    node.kubelet.wait_for(SMALL, all_healthy(piece))
    assert not node.kubelet.wait_for("squat.ai/raw").health
    daemon.wait_for_log(f"nvidia1 is {SMALL} in pieces, so not squat.ai/raw")


def test_time_slicing_and_labels_of_a_profile(node, nvidia, gpus, api):
    (piece,) = nvidia.divide(gpus[0], "1g.10gb")
    config = node.configure("""
        flags: {migStrategy: mixed}
        sharing: {timeSlicing: {resources: [{name: mig-1g.10gb, rename: tiny, replicas: 2}]}}
    """)
    node.start(*SERVE, "--config-file", config, *api.flags, "--node-labels=")
    node.kubelet.wait_for("nvidia.com/tiny", all_healthy(f"{piece}::0", f"{piece}::1"))
    labels = until(lambda: api.objects["/api/v1/nodes/n1"]["metadata"].get("labels"))
    assert [labels[f"{SMALL}.{key}"] for key in ("count", "memory", "replicas", "product")] == [
        *("1", "9856", "2", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb")
    ]
    assert labels["nvidia.com/mig.strategy"] == "mixed"


def test_the_strategy_can_change_before_a_gpu_is_divided(node, nvidia, gpus):
    node.start(*SERVE, "--config-file", node.configure("version: v1"))
    node.kubelet.wait_for(GPU)
    node.configure("flags: {migStrategy: mixed, plugin: {deviceIDStrategy: index}}")
    until(lambda: "1" in node.kubelet.allocate(GPU, [gpus[1].uuid]).env.values())
    node.kubelet.wait_for(SMALL, all_healthy(*nvidia.divide(gpus[0], "1g.10gb")))


@pytest.mark.parametrize("change", ["layout", "off"])
def test_the_xid_of_a_slice_that_goes_stays_with_its_gpu(node, nvidia, gpus, change):
    nvidia.install("-DOLD_DRIVER")
    one, two = nvidia.divide(gpus[0], "1g.10gb", "1g.10gb")
    node.start(*SERVE, "--mig-strategy=mixed")
    node.kubelet.wait_for(SMALL, healthy(one, two))
    nvidia.xid(gpus[0], 48, gi=1)
    node.kubelet.wait_for(SMALL, healthy(two))
    if change == "layout":
        resource, (heir,), others = SMALL, nvidia.divide(gpus[0], "1g.10gb"), {}
    else:
        nvidia.change(gpus[0], mig=0, slices={})
        resource, heir, others = GPU, gpus[0].uuid, {gpus[1].uuid: True}
    node.kubelet.wait_for(resource, listed({heir: False, **others}))
    assert not any(heir in each.healthy for each in node.kubelet.lists(resource))
    assert "XID 48" in run("clear", gpus[0].uuid, *node.flags()).stdout
    node.kubelet.wait_for(resource, all_healthy(heir, *others))


def test_a_profile_does_not_depend_on_the_slices_name(node, nvidia, gpus):
    profiles = "1g.10gb", "1g.10gb+me", "1g.20gb", "1c.3g.40gb"
    nvidia.divide(gpus[0], *profiles)
    listing = node.listing(*SERVE, "--mig-strategy=mixed")
    assert [listing[f"nvidia1-gi{gi}-ci0"]["resource"] for gi in range(1, 5)] == [
        f"nvidia.com/mig-{profile.replace('+', '.')}" for profile in profiles
    ]


def test_slices_that_may_not_be_seen_say_what_the_pod_lacks(node, nvidia, gpus):
    nvidia.divide(gpus[0], "1g.10gb")
    nvidia.change(gpus[0], state="closed")
    reason = node.listing(*SERVE, "--mig-strategy=mixed")["nvidia1"]["skipped"]
    assert "run fastdp privileged, or with SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES" in reason
