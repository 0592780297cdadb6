"""The names that the kubelet, the API server and pods keep. CDI names are in test_state.py."""

import itertools
import re
import sys

import grpc
import pytest

from fastdp import Mount, Node

from harness import I915, Queried, listed, until

DUMMY = "example.com/a-long_dummy.name"
GPU = "0000-03-00-0-0x56a0"


@pytest.mark.parametrize(
    ("mode", "folder"), [("kubelet", "device-plugins"), ("watcher", "plugins_registry")]
)
def test_ids_variables_and_sockets(node, kubelet, mixed, assert_has, mode, folder):
    node.start(*mixed, "--registration", mode)
    assert kubelet.wait_for(I915).health == {"card0-0": True}
    assert kubelet.wait_for(DUMMY).health == {"Dev_1": False}
    assert kubelet.wait_for("example.com/fuse").health == {
        "a68db766f638034740111848aafee2d2dcd6b642": True,
        "e599ef874758d327fa12ad6d44bcd43b1af19dfb": True,
    }
    got, dri = kubelet.allocate(I915, ["card0-0"]), node.tree.root / "dev/dri"
    assert got.nodes == [Node(dri / "card0"), Node(dri / "renderD128")]
    assert got.mounts == [Mount(dri / f"by-path/pci-0000:03:00.0-{x}") for x in ("card", "render")]
    variables = "FASTDP_RENDER_NODES", "FASTDP_RENDER_NODES_GPU_INTEL_COM_I915"
    assert_has(got.env, dict.fromkeys(variables, f"{dri}/renderD128"))
    sockets = (str(path.relative_to(kubelet.root)) for path in node.sockets())
    assert [re.sub(r"-[0-9a-f]{6}\.sock$", "", each) for each in sockets] == [
        f"{folder}/fastdp-{slug}"
        for slug in ("alongdum-b81eebf9", "fuse-9cde481d", "i915-bd618a55")
    ]


PROGRAM = """
import sys, fastdp
devices = [fastdp.Device("a"), fastdp.Device("b", fault="hot")]
plugin = fastdp.Plugin("a.io/b", lambda: devices, pre_start=lambda _: 1 / 0)
fastdp.serve(plugin, device_plugin_path=sys.argv[1], kubelet_dir=sys.argv[2])
"""


def test_refusal_codes(node, kubelet):
    node.spawn([sys.executable, "-c", PROGRAM, kubelet.device_plugin_path, kubelet.root])
    kubelet.wait_for("a.io/b", listed({"a": True, "b": False}))
    with grpc.insecure_channel(f"unix:{node.sockets()[0]}") as channel:
        for method, request, code in [  # The last byte of each request is the ID.
            ("Allocate", b"\n\x03\n\x01z", "NOT_FOUND"),
            ("Allocate", b"\n\x03\n\x01b", "FAILED_PRECONDITION"),
            ("PreStartContainer", b"\n\x01a", "INTERNAL"),
        ]:
            with pytest.raises(grpc.RpcError) as raised:
                channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")(request, timeout=20)
            assert raised.value.code().name == code


def test_the_names_of_polled_checks(node):
    errors, counts = "ras/umc_err_count", itertools.count()
    gpu = node.tree.plug(driver="amdgpu", vendor=0x1002)
    node.touch("/sys/class/drm/card0/device/hwmon/hwmon0/temp1_input").write_text("101000")
    node.touch(f"/sys/class/drm/card0/device/{errors}", "/state/cordon-v1/0000:03:00.0")
    (gpu.sysfs / "config").write_bytes(b"\xff" * 64)
    (gpu.sysfs / "survivability_mode").touch()
    flags = "--resource", "amd.com/gpu", "--health-management", "--health-period", "10ms"
    queried = Queried(node, *flags)

    def checks():
        (gpu.sysfs / errors).write_text(f"ue: {next(counts)}\n")
        return {fault["check"] for each in queried.json("devices") for fault in each["faults"]}

    until(lambda: checks() == {"bus", "survivability", "ras", "temperature", "cordon"})


def published(api):
    with api.lock:
        return api.devices()


def attributes(**values):
    kinds = {str: "string", int: "int", bool: "bool"}
    return {"attributes": {key: {kinds[type(value)]: value} for key, value in values.items()}}


def test_dra_devices(node, api, mixed, assert_has):
    node.tree.plug("fb000000.gpu", vendor=None, driver="panthor")
    node.tree.plug("0000:05:00.1", pf=node.tree.plug("0000:05:00.0", vfs=1))
    node.tree.plug("0000:00:0b.0", npu=True, driver="intel_vpu", device=0x7D1D)
    others = "--resource a.io/soc --driver panthor --resource a.io/npu --driver intel_vpu"
    node.start(*mixed, *others.split(), *api.flags, "--dra", "--dra-driver", "a.io", "--share-mode")
    gpu = attributes(
        resource=I915, health="Healthy", numaNode=1, type="gpu", model="A770", family="Arc",
        driver="i915", sriov=False, pciId="0x56a0",
        **{"resource.kubernetes.io/pciBusID": "0000:03:00.0"},
        **{"resource.kubernetes.io/pcieRoot": "pci0000:00"},
    )  # fmt: skip
    millicores = {"default": "1k", "validRange": {"min": "10", "step": "10"}}
    memory = {"default": "0", "validRange": {"min": "0", "step": "1Mi"}}
    capacity = {
        "millicores": {"value": "1k", "requestPolicy": millicores},
        "memory": {"value": "16Gi", "requestPolicy": memory},
    }
    path = attributes(resource="example.com/fuse", health="Healthy", type="path", name="/dev/fuse")
    dummy = attributes(resource=DUMMY, health="Unhealthy", type="dummy", name="Dev_1")
    taint = {"key": "a.io/unhealthy", "value": "source", "effect": "NoSchedule"}
    wanted = {
        GPU: gpu | {"capacity": capacity, "allowMultipleAllocations": True},
        "0000-05-00-1-0x56a0": attributes(type="vf"),
        "0000-00-0b-0-0x7d1d": attributes(type="npu"),
        "fb000000-gpu-7810d27d": attributes(type="gpu", driver="panthor"),
        "fuse-e9aef990": path,
        "fuse-0aa18115": path,
        "dev-1-3d763975": dummy | {"taints": [taint]},
    }
    assert_has(until(lambda: len(found := published(api)) == len(wanted) and found), wanted)


def test_a_slice_has_an_owner_and_stays_on_exit(node, api, assert_has):
    gpu = node.tree.plug()
    daemon = node.start(*api.flags, "--dra", "--dra-evict")
    until(lambda: published(api))
    node.tree.unplug(gpu)
    until(lambda: "NoExecute" in str(published(api)))  # Only a fault that lasts evicts.
    assert daemon.stop() == 0
    taint = {"key": "gpu.intel.com/unhealthy", "value": "presence", "effect": "NoExecute"}
    spec = {"driver": "gpu.intel.com", "nodeName": "n1", "pool": {"name": "n1"}}
    owner = {"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": "n1-uid"}
    assert_has(api.slices(), [{"metadata": {"ownerReferences": [owner]}, "spec": spec}])
    assert_has(published(api), {GPU: {"taints": [taint]}})


def test_node_labels_and_their_field_manager(node, api, mixed, assert_has):
    answer, patches = api.answer, []

    def record(method, path, query, body):
        if method == "PATCH":
            patches.append(query | body["metadata"]["labels"])
        return answer(method, path, query, body)

    api.answer = record
    node.start(*mixed, *api.flags, "--node-labels=")
    labels = {f"{I915}.count": "1", f"{I915}.model": "Arc-A770", f"{I915}.vram": "16384"}
    patch = until(lambda: next((each for each in patches if f"{I915}.count" in each), None))
    assert_has(patch, labels | {"fieldManager": "fastdp"})
