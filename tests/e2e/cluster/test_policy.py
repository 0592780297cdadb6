"""What the token of fastdp's pod may write, with a second Node that has no kubelet."""

import contextlib
import json
import os
import ssl
from http.client import HTTPSConnection

import pytest

from claims import plug, slices

NODE, OTHER = os.environ.get("NODE_NAME"), "other-node"
ON = {"enabled": True}
PODS, EVENTS = "/api/v1/namespaces/default/pods", "/api/v1/namespaces/default/events"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"


@pytest.fixture
def other_node(cluster):
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": OTHER}}
    cluster.kubectl("create", "-f-", manifest=node)
    yield
    cluster.kubectl("delete", "pods", f"--field-selector=spec.nodeName={OTHER}", "--force")
    cluster.kubectl("delete", "resourceslices", f"--field-selector=spec.nodeName={OTHER}")
    cluster.kubectl("delete", "node", OTHER)


def pod(name, node):
    spec = {
        "nodeName": node,
        "containers": [{"name": "main", "image": "localhost/busybox:lab"}],
        "terminationGracePeriodSeconds": 1,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def slice_of(node, pool):
    pool = {"name": pool, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": "slice"},
        "spec": {"driver": "example.com", "nodeName": node, "pool": pool},
    }


def event(host, kind, name):
    namespace = {"namespace": "default"} if kind != "Node" else {}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "event", "namespace": "default"},
        "involvedObject": {"kind": kind, "name": name, **namespace},
        "source": {"component": "fastdp", "host": host},
    }


def test_the_token_writes_only_to_its_own_node(cluster, other_node):
    plug(cluster)
    values = {"dra": ON, "nodeLabels": ON, "events": ON, "deleteRejectedPods": True}
    cluster.install(**values, enforce={"means": ["evict"]})
    (own_slice,) = cluster.until(lambda: slices(cluster))
    token = cluster.in_plugin("cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
    tls = ssl.create_default_context(cafile=f"{os.environ['LAB']}/ca.crt")

    def refusal(method, path, body=None, token=token):
        """Empty if the lab's API server would do it. kubectl would need the right to read first."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
        with contextlib.closing(HTTPSConnection("127.0.0.1", context=tls)) as api:
            api.request(method, f"{path}?dryRun=All", body and json.dumps(body), headers)
            reply = api.getresponse()
            return json.load(reply)["message"] if reply.status >= 300 else ""

    def patch(node, token=token, **change):
        return refusal(
            "PATCH", f"/api/v1/nodes/{node}" + "/status" * ("status" in change), change, token
        )

    label = {"labels": {"rack": "r2"}}
    condition = {"conditions": [{"type": "DevicesUnhealthy", "status": "Unknown"}]}
    cluster.until(lambda: "only its own node" in patch(OTHER, metadata=label))
    assert "only its own node" in patch(OTHER, status=condition)
    assert patch(NODE, metadata=label) == patch(NODE, status=condition) == ""
    assert patch(NODE, metadata={"annotations": {"report.fastdp/v1": "{}"}}) == ""
    for change in (
        {
            "metadata": {
                "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": None}
            }
        },
        {"metadata": {"annotations": {"request.fastdp/v1-a": "{}"}}},
        {"spec": {"unschedulable": True}},
        {"metadata": {"annotations": {"cordon.fastdp/card0": ""}}},
        {"status": {"capacity": {"example.com/x": "1"}}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
    ):
        assert "only its node's labels" in patch(NODE, **change)
    unbound = cluster.kubectl("-n", "kube-system", "create", "token", "fastdp").strip()
    assert "a pod on a node" in patch(NODE, unbound, metadata=label)

    assert refusal("POST", SLICES, slice_of(NODE, NODE)) == ""
    assert "own node's ResourceSlices" in refusal("POST", SLICES, slice_of(OTHER, OTHER))
    assert refusal("POST", SLICES, slice_of(NODE, f"{NODE}/gpu")) == ""
    for pool in OTHER, f"{NODE}2/gpu":
        assert "own node's ResourceSlices" in refusal("POST", SLICES, slice_of(NODE, pool))
    cluster.kubectl("create", "-f-", manifest=slice_of(OTHER, OTHER))
    theirs = cluster.get("resourceslice", "slice")
    assert "own node's ResourceSlices" in refusal("PUT", f"{SLICES}/slice", theirs)
    assert "own node's ResourceSlices" in refusal("DELETE", f"{SLICES}/slice")
    assert refusal("DELETE", f"{SLICES}/{own_slice['metadata']['name']}") == ""

    cluster.kubectl("create", "-f-", manifest=pod("here", NODE))
    cluster.kubectl("create", "-f-", manifest=pod("there", OTHER))
    rejected = json.dumps({"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}})
    cluster.kubectl("patch", "pod", "there", "--subresource=status", "-p", rejected)
    for name in ("here", "there"):
        assert "its own node has rejected" in refusal("DELETE", f"{PODS}/{name}")

    assert refusal("POST", EVENTS, event(NODE, "Node", NODE)) == ""
    for wrong in (OTHER, "Node", NODE), (NODE, "Node", OTHER), (NODE, "Service", "kubernetes"):
        assert "only Events from its own node" in refusal("POST", EVENTS, event(*wrong))
    cluster.kubectl(
        "create", "-f-", manifest=event(OTHER, "Pod", "there") | {"metadata": {"name": "theirs"}}
    )
    taken = {"source": {"host": NODE}}
    assert "only Events from its own node" in refusal("PATCH", f"{EVENTS}/theirs", taken)

    # The docs say that this is not confined.
    assert refusal("POST", EVENTS, event(NODE, "Pod", "there")) == ""

    def evict(name, by="fastdp"):
        metadata = {"name": name, "labels": {"app.kubernetes.io/managed-by": by}}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        return refusal("POST", f"{PODS}/{name}/eviction", eviction)

    cluster.until(lambda: evict("here") == "")
    assert "only pods of its own node" in evict("there")
    assert "must have its label" in evict("there", by="another")
    cluster.kubectl("drain", OTHER, "--force", "--dry-run=server")
    assert "ValidatingAdmissionPolicy" not in cluster.plugin_log()
