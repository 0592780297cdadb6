"""Node labels and rejected pods, against a small API server."""

import copy

from harness import I915, healthy, until

NODE = "/api/v1/nodes/n1"
QUICKLY = "--allocation-check-period", "100ms"


def labels(api):
    return api.objects[NODE]["metadata"].get("labels")


def test_labels_follow_the_gpus(node, api):
    node.touch("/usr/share/misc/pci.ids").write_text("8086  Intel\n\t56a0  DG2 [Arc A770]\n")
    gpus = [node.tree.plug() for _ in range(2)]
    for gpu in gpus:
        node.give_vram(gpu, 16 << 30)
    daemon = node.start(*api.flags, "--node-labels", " rack = r1,oops,a b=c,example.com/x=,")
    fixed = {"rack": "r1", "example.com/x": ""}
    own = {f"{I915}.count": "2", f"{I915}.model": "Arc-A770", f"{I915}.vram": "16384"}
    until(lambda: labels(api) == fixed | own)
    assert daemon.log.count("--node-labels: ignoring") == 2

    gpus.append(node.tree.plug(device=0x9A49))
    until(lambda: labels(api) == fixed | {f"{I915}.count": "3", f"{I915}.model": "mixed"})
    for gpu in gpus:
        node.tree.unplug(gpu)
    until(lambda: labels(api) == fixed)


def test_writes_only_when_something_differs(node, api):
    node.start(*api.flags, *QUICKLY, "--node-labels", "a=b")
    until(lambda: len(api.calls) > 5)
    assert len(api.writes()) == 1
    labels(api).clear()
    until(lambda: labels(api) == {"a": "b"})


def test_an_outage_and_a_new_token_affect_no_device(node, api):
    api.down = True
    node.tree.plug()
    daemon = node.start(*api.flags, *QUICKLY, "--node-labels=", "--delete-rejected-pods")
    daemon.wait_for_log("cannot label the node")
    node.tree.plug()
    node.kubelet.wait_for(I915, healthy("card0-0", "card1-0"))
    api.down, api.impostor = False, True
    daemon.wait_for_log("the reply is not from an API server", 2)
    api.impostor = False
    until(lambda: labels(api))
    api.token = "two"
    api.token_file.write_text("two")
    node.tree.plug()
    until(lambda: labels(api)[f"{I915}.count"] == "3")


REJECTED = {
    "metadata": {"namespace": "team", "ownerReferences": [{"controller": True}]},
    "spec": {"nodeName": "n1", "containers": [{"resources": {"limits": {I915: "1"}}}]},
    "status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"},
}


def test_deletes_only_rejected_pods_that_will_be_replaced(node, api):
    changes = {
        "elsewhere": ("spec", {"nodeName": "n2"}),
        "running": ("status", {"phase": "Running"}),
        "evicted": ("status", {"reason": "Evicted"}),
        "not-ours": ("spec", {"containers": [{"resources": {"limits": {"a.b/c": "1"}}}]}),
        "bare": ("metadata", {"ownerReferences": []}),
        "only-owned": ("metadata", {"ownerReferences": [{"kind": "ConfigMap"}]}),
        "mirror": ("metadata", {"ownerReferences": [{"kind": "Node", "controller": True}]}),
        "rejected": ("spec", {}),
        "rejected-init": (
            "spec",
            {"containers": [{}], "initContainers": REJECTED["spec"]["containers"]},
        ),
    }
    for name, (part, change) in changes.items():
        pod = copy.deepcopy(REJECTED)
        pod[part] |= change
        pod["metadata"] |= {"name": name, "uid": f"{name}-uid"}
        api.objects[f"/api/v1/namespaces/team/pods/{name}"] = pod
    node.start(*api.flags, *QUICKLY, "--delete-rejected-pods")
    until(lambda: len(api.calls) > 5)
    assert [(path.rpartition("/")[2], body["preconditions"]) for _, path, body in api.writes()] == [
        (name, {"uid": f"{name}-uid"}) for name in ("rejected", "rejected-init")
    ]
