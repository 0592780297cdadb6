"""Enforced shares, with fastdp running from the chart and under the chart's RBAC.

The pods, their processes and their cgroups are real. No driver here writes DRM's fdinfo keys, so
each pod's use of its GPU is a fixture in the fake tree.
"""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from claims import plug
from harness import I915, REPO

CHART = REPO / "deploy/chart"


def install(cluster, *args, **values):
    root = cluster.tree.root
    (root / "proc").mkdir()
    (root / "var/log").mkdir(parents=True)
    (root / "var/log/containers").symlink_to("/var/log/containers")
    values |= {
        "args": [f"--prefix={root}", "--sample-period=200ms", *args],
        "query": {"enabled": True},
        "extraVolumes": [{"name": "tree", "hostPath": {"path": str(root)}}],
        "extraVolumeMounts": [{"name": "tree", "mountPath": str(root), "readOnly": True}],
    }
    cluster.helm("install", "fastdp", CHART, values=values)
    cluster.rollout("status")


def use(cluster, pod, gpu, gibibytes):
    container = cluster.pod(pod)["containerStatuses"][0]["containerID"].rpartition("/")[2]
    tasks = subprocess.check_output(["ctr", "tasks", "list"], text=True).splitlines()
    (pid,) = (task.split()[1] for task in tasks if task.startswith(container))
    process = cluster.tree.root / f"proc/new{pid}"
    for folder in ("fd", "fdinfo"):
        (process / folder).mkdir(parents=True)
    (process / "cgroup").symlink_to(f"/proc/{pid}/cgroup")  # It is gone when the process is.
    (process / "fd/5").symlink_to(f"/dev/dri/{gpu.nodes[1].name}")
    fdinfo = f"drm-client-id:\t{pid}\ndrm-total-local0:\t{gibibytes << 10} MiB\n"
    (process / "fdinfo/5").write_text(fdinfo)
    process.rename(process.with_name(pid))


def pods(cluster):
    return {pod["metadata"]["name"] for pod in cluster.get("pods")["items"]}


def events(cluster, pod):
    found = cluster.get("events", f"--field-selector=source=fastdp,involvedObject.name={pod}")
    return sorted(event["reason"] for event in found["items"])


def test_the_pod_over_its_share_is_evicted_once_its_budget_allows(cluster):
    gpu = plug(cluster)  # It has 8Gi, so each pod holds 4Gi.
    install(cluster, "--shared-dev-num=2", enforce={"means": ["evict"], "grace": "1s"})
    cluster.wait_for(2, resource=I915)
    cluster.run_pod("greedy"), cluster.run_pod("modest")
    cluster.kubectl("label", "pod", "greedy", "app=greedy")
    cluster.kubectl("create", "pdb", "keep", "--selector=app=greedy", "--min-available=1")
    try:
        cluster.until(lambda: cluster.get("pdb", "keep")["status"]["currentHealthy"] == 1)
        use(cluster, "greedy", gpu, 5), use(cluster, "modest", gpu, 3)
        cluster.until(lambda: "its disruption budget allows no eviction" in cluster.plugin_log())
        assert events(cluster, "greedy") == ["GpuShareExceeded"]
        assert "deletionTimestamp" not in cluster.get("pod", "greedy")["metadata"]
    finally:
        cluster.kubectl("delete", "pdb", "keep")

    cluster.until(lambda: pods(cluster) == {"modest"})
    assert events(cluster, "greedy") == ["GpuShareEvicted", "GpuShareExceeded"]
    assert cluster.undisturbed("modest")
    assert not events(cluster, "modest")
    state = json.loads(cluster.in_plugin("fastdp", "status", "--json"))
    assert [(each["pod"], each["of"]) for each in state["evictions"]] == [("greedy", "memory")]


def test_a_pod_with_two_claims_is_told_both_and_held_to_them(cluster):
    gpus = [plug(cluster), plug(cluster)]
    dra = {"enabled": True, "shareMode": True}
    install(cluster, dra=dra, enforce={"means": ["limit", "evict"], "grace": "1s"})
    claim, pod = yaml.safe_load_all((REPO / "examples/dra/fraction.yaml").read_text())
    for name in ("one", "two"):  # They do not fit on one GPU.
        claim["metadata"]["name"] = name
        claim["spec"]["devices"]["requests"][0]["exactly"]["capacity"]["requests"]["memory"] = "5Gi"
        cluster.kubectl("create", "-f-", manifest=claim)
    pod["spec"]["resourceClaims"] = [{"name": n, "resourceClaimName": n} for n in ("one", "two")]
    pod["spec"]["containers"][0] |= {
        "image": "localhost/busybox:lab",
        "resources": {"claims": [{"name": "one"}, {"name": "two"}]},
    }
    cluster.kubectl("create", "-f-", manifest=pod)
    cluster.until(lambda: cluster.pod("fraction")["phase"] == "Running")

    shares = cluster.sh("fraction", "env | grep ^FASTDP_SHARE_ | cut -d= -f3 | cut -d, -f1 | sort")
    assert shares.split() == ["one", "two"]
    links = cluster.sh("fraction", f"ls {cluster.tree.root}/dev/dri/by-path")
    assert set(links.split()) == {link.name for gpu in gpus for link in gpu.links}
    assert not Path("/sys/fs/cgroup/dmem.capacity").exists()
    cluster.until(lambda: "has no dmem region" in cluster.in_plugin("fastdp", "status"))

    use(cluster, "fraction", gpus[1], 6)
    cluster.until(lambda: not pods(cluster))
    assert events(cluster, "fraction") == ["GpuShareEvicted", "GpuShareExceeded"]


def test_each_means_adds_only_what_it_needs(cluster):
    def needs(*means):
        values = {"dra": {"enabled": True, "shareMode": True}, "enforce": {"means": means}}
        text = cluster.helm("template", "fastdp", CHART, values=values)
        objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
        pod = objects["DaemonSet"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        rules = objects["ClusterRole"]["rules"]
        return {
            *(f"{v} {r}" for rule in rules for r in rule["resources"] for v in rule["verbs"]),
            *(
                f"{'read' if m.get('readOnly') else 'write'} {m['name']}"
                for m in container["volumeMounts"]
            ),
            *container["securityContext"]["capabilities"].get("add", ()),
            *({"hostPID"} & pod.keys()),
        }

    assert needs("limit") - needs() == {"write cgroup", "get pods"}
    assert needs("evict", "compute") - needs() == {
        *("get pods", "create pods/eviction", "create events"),
        *("read container-names", "hostPID", "SYS_PTRACE", "DAC_READ_SEARCH"),
    }
    with pytest.raises(AssertionError, match="compute needs evict"):
        needs("compute")
