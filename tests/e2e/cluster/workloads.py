"""Deployments and Jobs with one GPU for each pod, under either API."""

import subprocess

from harness import I915

TEMPLATE = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "ResourceClaimTemplate",
    "metadata": {"name": "gpu"},
    "spec": {
        "spec": {
            "devices": {
                "requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.intel.com"}}]
            }
        }
    },
}


def create(cluster, kind, name, dra, **spec):
    container = {
        "name": "main",
        "image": "localhost/busybox:lab",
        "command": ["sh", "-c", "trap 'exit 1' TERM; sleep 1000000 & wait"],
        "resources": {"claims": [{"name": "gpu"}]} if dra else {"limits": {I915: 1}},
    }
    pod = {"containers": [container]}
    if dra:
        cluster.kubectl("apply", "-f-", manifest=TEMPLATE)
        pod["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
    if kind == "Job":
        pod["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": {"app": name}}
    spec["template"] = {"metadata": {"labels": {"app": name}}, "spec": pod}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    cluster.kubectl("create", "-f-", manifest=manifest)


def running(cluster, app, besides=None):
    """Waits for the workload's pod, and returns its name. A watch adds no delay of its own."""
    command = [
        "kubectl",
        "get",
        "pods",
        f"--selector=app={app}",
        "--watch",
        "--request-timeout=90s",
    ]
    columns = "--no-headers", "-o=custom-columns=:.metadata.name,:.status.phase"
    with subprocess.Popen([*command, *columns], stdout=subprocess.PIPE, text=True) as watch:
        try:
            rows = map(str.split, watch.stdout)
            return next(name for name, phase in rows if phase == "Running" and name != besides)
        finally:
            watch.kill()


def gpu_of(cluster, pod, gpus):
    nodes = cluster.sh(pod, "ls /dev/dri").split()
    (gpu,) = (each for each in gpus if each.name in nodes)
    return gpu
