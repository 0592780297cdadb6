"""Pods with claims, for the tests of DRA in a real cluster."""

from pathlib import Path

import yaml

from harness import REPO


def create(cluster, example, name=None, **request):
    """The keywords add fields to the claim's request."""
    text = (REPO / f"examples/dra/{example}.yaml").read_text()
    text = text.replace("image: busybox", "image: localhost/busybox:lab")
    has_v1 = "resource.k8s.io/v1" in cluster.kubectl("api-versions").split()
    for manifest in yaml.safe_load_all(text.replace(f"ame: {example}", f"ame: {name or example}")):
        if manifest["kind"] == "ResourceClaim":
            requests = manifest["spec"]["devices"]["requests"]
            requests[0]["exactly"] |= request
            if not has_v1:
                manifest["apiVersion"] += "beta1"
                for each in requests:
                    each |= each.pop("exactly")
        cluster.kubectl("create", "-f-", manifest=manifest)


def running(cluster, name):
    """The pod's nodes, once it runs."""
    cluster.until(lambda: cluster.pod(name)["phase"] == "Running")
    return cluster.sh(name, "find /dev/dri -maxdepth 1 -type c | sort").split()


def nodes(*gpus):
    return sorted(f"/dev/dri/{node.name}" for gpu in gpus for node in gpu.nodes)


def delete(cluster, name):
    cluster.kubectl("delete", "pod,resourceclaim", name)


def unschedulable(cluster, name):
    conditions = cluster.pod(name).get("conditions", ())
    return any(each.get("reason") == "Unschedulable" for each in conditions)


def slices(cluster):
    return cluster.get("resourceslices")["items"]


def wait_until_tidy(cluster):
    folders = Path("/var/run/cdi"), Path("/var/lib/fastdp/claims")
    cluster.until(lambda: not [p for each in folders for p in each.rglob("*") if p.is_file()])


def plug(cluster, *address, **options):
    gpu = cluster.tree.plug(*address, **options)
    # The out-of-tree i915 shows its VRAM here.
    (gpu.sysfs / "drm" / gpu.name / "lmem_total_bytes").write_text(f"{8 << 30}\n")
    return gpu
