"""These tests run inside lab/cluster.sh, whose /dev and /var/lib/kubelet are private."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from fastdp.testing import FakeTree

from harness import FASTDP, I915, REPO, Process, until
from rendering import CHART, helm

DAEMONSET = ("-n", "kube-system", "daemonset/fastdp")
NAME = "app.kubernetes.io/name"
CHECKPOINT = Path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


class Cluster:
    def __init__(self, tree):
        self.tree = tree
        self.processes = []

    def start(self, *arguments, program=FASTDP):
        """Runs fastdp on the node, outside any pod, until the kubelet listens to it."""
        daemon = Process([*program, "--prefix", self.tree.root, *arguments])
        self.processes.append(daemon)
        daemon.wait_for_log("the kubelet is listening")
        return daemon

    def manifest(self):
        return yaml.safe_load((REPO / "deploy/daemonset.yaml").read_text())

    def deploy(self, manifest, *arguments, mounts=()):
        """Applies a DaemonSet and waits for it. All that is added is the fake sysfs."""
        pod = manifest["spec"]["template"]["spec"]
        pod["containers"][0]["args"] += arguments
        fake = {f"/sys/{part}": f"{self.tree.root}/sys/{part}" for part in ("class", "devices")}
        for index, (inside, path) in enumerate([*fake.items(), *dict(mounts).items()]):
            source = {"path": path, "type": "DirectoryOrCreate"}
            pod["volumes"].append({"name": f"test{index}", "hostPath": source})
            mount = {"name": f"test{index}", "mountPath": inside, "readOnly": inside in fake}
            pod["containers"][0]["volumeMounts"].append(mount)
        self.kubectl("apply", "-f-", manifest=manifest)
        self.rollout("status")

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values)

    def install(self, chart=CHART, **values):
        """Installs or upgrades the chart, again with only the fake sysfs added.

        The chart's check takes seconds, so it runs only for a test that asks for it.
        """
        if chart == CHART:
            values.setdefault("preflight", {"enabled": False})
        parts = ("class", "devices", "bus")
        (self.tree.root / "sys/bus").mkdir(exist_ok=True)
        values["extraVolumes"] = [
            {"name": part, "hostPath": {"path": f"{self.tree.root}/sys/{part}"}} for part in parts
        ]
        values["extraVolumeMounts"] = [
            {"name": part, "mountPath": f"/sys/{part}", "readOnly": True} for part in parts
        ]
        self.helm("upgrade", "--install", "fastdp", chart, values=values)
        self.rollout("status")

    def fastdp(self, *arguments):
        """`kubectl fastdp`, from the wheel that lab/wheel.sh has installed."""
        path = f"{os.environ['LAB_CACHE']}/laptop/bin:{os.environ['PATH']}"
        return self.kubectl("fastdp", *arguments, env=os.environ | {"PATH": path}, cwd="/")

    def in_plugin(self, *command):
        return self.kubectl("exec", *DAEMONSET, "--", *command)

    def rollout(self, verb):
        if verb != "status":
            self.kubectl("rollout", verb, *DAEMONSET)
        self.kubectl("rollout", "status", *DAEMONSET, "--timeout=120s")
        self.until(lambda: self.runs_one_pod() and self.is_registered())

    def runs_one_pod(self):
        """A DaemonSet's status lags behind its pods, and one that has not started has no log."""
        return [pod["status"]["phase"] for pod in self.plugin_pods()] == ["Running"]

    def is_registered(self):
        news = re.findall(r"^W.* endpoint.py:.*|is listening", self.plugin_log(), re.MULTILINE)
        return news and "is listening" in news[-1]

    def plugin_pods(self):
        return self.get("-n", "kube-system", "pods", "-l", f"{NAME}!=fastdp-mps")["items"]

    def plugin_log(self, *arguments):
        return self.kubectl("logs", *DAEMONSET, *arguments)

    def follow_plugin_log(self):
        """`logs --previous` is unreliable: the kubelet may remove a dead container at any time."""
        script = 'exec kubectl logs --follow "$@" >&2'
        self.processes.append(follower := Process(["sh", "-c", script, "sh", *DAEMONSET]))
        follower.wait_for_log("the kubelet is listening")
        return follower

    def undeploy(self):
        self.kubectl("delete", *DAEMONSET, "--ignore-not-found", "--cascade=foreground")
        self.helm("uninstall", "fastdp", "--ignore-not-found")

    def kubectl(self, *arguments, manifest=None, **options):
        done = subprocess.run(
            ["kubectl", *map(str, arguments)],
            input=manifest and json.dumps(manifest),
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def until(self, condition, timeout=90):
        return until(condition, timeout, period=0.2)

    def wait_for(self, allocatable, capacity=None, resource=I915):
        def reached():
            status = self.get("node", os.environ["NODE_NAME"])["status"]
            return status["allocatable"].get(resource) == str(allocatable) and (
                capacity is None or status["capacity"].get(resource) == str(capacity)
            )

        self.until(reached)

    def create_pod(self, name, limits=None, **security):
        container = {
            "name": "main",
            "image": "localhost/busybox:lab",
            "resources": {"limits": limits or {I915: 1}},
            "securityContext": security,
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-f-", manifest=pod)

    def run_pod(self, name, limits=None, **security):
        self.create_pod(name, limits, **security)
        self.until(lambda: self.pod(name)["phase"] != "Pending")
        assert self.pod(name)["phase"] == "Running", self.pod(name)

    def pod(self, name):
        return self.get("pod", name)["status"]

    def kill(self, name):
        """Ends the pod's container, as a crash does."""
        (container,) = self.pod(name)["containerStatuses"]
        task = container["containerID"].rpartition("/")[2]
        subprocess.run(["ctr", "tasks", "kill", "-s", "KILL", task], check=True)

    def events(self, reason):
        found = self.get("events", "-A", f"--field-selector=reason={reason}")["items"]
        return [each["message"] for each in found]

    def undisturbed(self, name):
        (container,) = self.pod(name)["containerStatuses"]
        return container["ready"] and container["restartCount"] == 0

    def sh(self, pod, script):
        return self.kubectl("exec", pod, "--", "sh", "-c", f"({script}) 2>&1; true").strip()

    def close(self):
        workloads = "delete", "deployments,pods,resourceclaims", "--all"
        # Only a pod with a claim needs fastdp in order to end.
        has_claims = Path("/var/lib/fastdp/claims").exists()
        self.kubectl(*workloads, f"--wait={has_claims}")
        if self.plugin_pods():
            print(self.plugin_log("--ignore-errors"))
        self.undeploy()
        self.kubectl(*workloads)
        for process in self.processes:
            process.stop(signal.SIGTERM)
            print(process.log)
        self.clear_checkpoint()
        # The kubelet deregisters a socket a second late, and would drop the next test's client.
        self.until(lambda: not self.watched_sockets())
        # It also takes 30 s to remove the slices of a driver that has gone.
        self.kubectl("delete", "resourceslices", "--all", "--ignore-not-found")

    def checkpoint(self):
        return json.loads(CHECKPOINT.read_text())["Data"] if CHECKPOINT.exists() else {}

    def clear_checkpoint(self):
        """The next test would have to wait for this one's pods and lists to leave it."""

        def is_clear():
            data = self.checkpoint()
            lists = data.get("RegisteredDevices") or {}
            return not (data.get("PodDeviceEntries") or any(lists.values()))

        if not is_clear():
            flags = "--resource=example.com/none", "--driver=none", "--allocation-check-period=0.2s"
            daemon = self.start(*flags)
            self.until(is_clear)
            daemon.stop()

    def watched_sockets(self):
        metrics = self.kubectl(
            "get", "--raw", f"/api/v1/nodes/{os.environ['NODE_NAME']}/proxy/metrics"
        )
        return re.findall(
            r'^plugin_manager_total_plugins{socket_path="(.+?)"', metrics, re.MULTILINE
        )


@pytest.fixture(scope="session")
def lab():
    assert "LAB_NODE_IP" in os.environ, "run this through `make e2e`"
    subprocess.run(["ctr", "images", "import", REPO / "build/image.tar"], check=True)


@pytest.fixture
def cluster(lab):
    root = Path("/run/tree")
    root.mkdir()
    (root / "dev").symlink_to("/dev")
    cluster = Cluster(FakeTree(root, mknod=True))
    yield cluster
    cluster.close()
    cluster.kubectl("delete", "events", "-A", "--field-selector=source=fastdp")
    shutil.rmtree(root)
    for made in ("/dev/dri", "/var/run/cdi", "/var/lib/fastdp"):
        shutil.rmtree(made, ignore_errors=True)
