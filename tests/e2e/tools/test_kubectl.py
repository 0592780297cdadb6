"""`kubectl fastdp` with the real kubectl, API server and scheduler. Each node is a Node object, and
a real daemon beside the kubelet stand-in."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import yaml

from fastdp.cluster.api import Api

from harness import Node, free_port, healthy, run, until
from nvidia_node import SERVE
from pods import PodKubelet
from sensors import QUICKLY, put, radeon

PLUGIN = Path(sys.executable).with_name("kubectl-fastdp")
NASTY = "\x1b]0;owned\x07\x1b[2J\x9b31m\u202e"
ROOT = "/api/v1/namespaces/kube-system"


def kubectl(*words):
    return subprocess.check_output(["kubectl", *words], text=True)


def plugin(*words, status=0, **env):
    """Its stdout and stderr."""
    done = subprocess.run([PLUGIN, *words], capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == status, done.stdout + done.stderr
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    assert "Traceback" not in done.stderr
    return done.stdout, done.stderr


def failure(*words, **env):
    (line,) = plugin(*words, status=1, **env)[1].splitlines()
    return line


def cells(text):
    return [" ".join(line.split()) for line in text.splitlines()]


class Site(Node):
    """Its resource has a name of its own, since tests share the cluster."""

    def __init__(self, tree, kubelet):
        super().__init__(tree, kubelet)
        self.api, self.name = Api(os.environ["KUBECONFIG"]), f"n{os.urandom(4).hex()}"
        self.resource, self.path = f"example.com/{self.name}", f"/api/v1/nodes/{self.name}"
        metadata = {"name": self.name, "labels": {"site": self.name}}
        self.api.send("POST", "/api/v1/nodes", {"metadata": metadata})
        self.set_status(self.path, "Node", conditions=[{"type": "Ready", "status": "True"}])

    def set_status(self, path, kind, **status):
        body = {"apiVersion": "v1", "kind": kind, "status": status}
        self.api.send("PATCH", f"{path}/status", body, fieldManager="-".join(status), force="true")

    def serve(self, *flags, driver="amdgpu"):
        """Also makes the daemon's pod, as far as the API server can tell."""
        self.create_pod(self.name, labels={"fastdp/node-report": "true"}, nodeName=self.name)
        self.set_pod_ready(True)
        earlier = self.report().get("instance")
        self.daemon = self.start(
            *(("--resource", self.resource, "--driver", driver) if driver else ()),
            *("--node-report", *flags),
            *("--kubeconfig", os.environ["KUBECONFIG"], "--hostname-override", self.name),
            env=os.environ | {"FASTDP_POD": f"kube-system/{self.name}"},
        )
        until(lambda: self.report().get("instance") != earlier, period=0.1)

    def create_pod(self, name, limits=None, labels=None, **spec):
        container = {"name": "main", "image": "none", "resources": {"limits": limits or {}}}
        spec |= {"containers": [container], "serviceAccountName": "default"}
        pod = {"metadata": {"name": name, "labels": labels or {}}, "spec": spec}
        until(lambda: "default" in str(self.api.get(f"{ROOT}/serviceaccounts")), period=0.2)
        self.api.send("POST", f"{ROOT}/pods", pod)

    def set_pod_ready(self, is_ready, restarts=1):
        container = {"name": "main", "ready": is_ready, "state": {"running": {}}}
        container |= {"image": "none", "imageID": "", "restartCount": restarts}
        address = os.environ["LAB_NODE_IP"]
        status = {"phase": "Running", "podIP": address, "containerStatuses": [container]}
        self.set_status(f"{ROOT}/pods/{self.name}", "Pod", **status)

    def report(self):
        annotations = self.api.get(self.path)["metadata"].get("annotations", {})
        return json.loads(annotations.get("report.fastdp/v1", "{}"))

    def reports(self, text):
        until(lambda: text in json.dumps(self.report()), period=0.1)

    def forge(self, report):
        text = report if isinstance(report, str) else json.dumps(report)
        kubectl("annotate", "--overwrite", "node", self.name, f"report.fastdp/v1={text}")

    def hold(self, pod, device):
        """Before the daemon starts, so that its first report has the pod."""
        reply = type("Reply", (), dict.fromkeys(("nodes", "mounts", "cdi_devices"), ()))()
        reply.env = reply.annotations = {}
        self.kubelet.inherit(pod, self.resource, [device], reply, [device])

    def gpus(self, *flags):
        found = json.loads(plugin("get", self.name, "-ojson", *flags)[0])["items"]
        return {each["name"]: each for each in found}


@pytest.fixture
def site(tree):
    with PodKubelet() as kubelet:
        site = Site(tree, kubelet)
        yield site
        site.close()
        site.api.send("DELETE", site.path)


def test_get_describe_and_top(site):
    busy, idle, failed, _free = (radeon(site.tree, busy) for busy in (80, 0, 0, 0))
    site.hold("train", "card0-0"), site.hold("notebook", "card1-0")
    port = "--query-port", free_port(), "--query-addr=*"
    site.serve(*QUICKLY, "--idle-after=100ms", "--health-period=50ms", *port)
    put(failed, config=b"\xff" * 64)
    site.reports("idleSince"), site.reports("off the bus")

    name = site.name
    lines = cells(plugin("get", "-l", f"site={name}")[0])
    assert lines[0] == "NODE DEVICE MODEL HEALTH USED HOLDERS HEALING REASON"
    assert lines[1] == f"{name} card0 1002-744c Healthy 1/1 team/train - -"
    assert lines[2].startswith(f"{name} card1 1002-744c Healthy 1/1 team/notebook - idle for ")
    assert lines[3] == f"{name} card2 1002-744c Unhealthy 0/1 - - it has fallen off the bus"
    assert lines[6] == (
        "4 GPUs on 1 node: 3 healthy, 1 unhealthy; 1 free, 1 idle (0.00 GPU-hours lost)."
    )
    assert list(site.gpus("--unhealthy", "--idle")) == ["card1", "card2"]
    assert list(site.gpus("--free")) == ["card3"]
    assert list(site.gpus("-n", "team")) == ["card0", "card1"]
    wide = plugin("get", "-o", "wide", "--no-headers", name)[0]
    assert cells(wide)[0].endswith(f"{busy.address} {site.resource} 24Gi -")
    assert len(cells(wide)) == 4
    assert yaml.safe_load(plugin("get", name, "-o=yaml")[0])["items"][0] == site.gpus()["card0"]

    text = cells(plugin("describe", name, failed.address.removeprefix("0000:"))[0])
    assert {"Device: card2", "Health: Unhealthy", "Holders: <none>"} <= set(text)
    assert text[text.index("Faults:") + 2].endswith("reboot it has fallen off the bus")
    assert text[text.index("History:") + 2].endswith("it is unhealthy: it has fallen off the bus")

    assert cells(plugin("top", name)[0])[1] == (
        f"{name} card0 1002-744c 80% 3Gi 24Gi 61C 212W thermal-throttled team/train"
    )
    put(idle, gpu_busy_percent=None)
    until(lambda: f"team notebook {name} 1 - 3Gi" in cells(plugin("top", "pods", name)[0]))
    put(idle, gpu_busy_percent=10)
    until(lambda: cells(plugin("top", "ns", name)[0])[1] == "team 2 2 0.90 6Gi")


def test_commands_succeed_only_once_the_node_has_acted(site):
    gpu, _ = site.tree.plug(), site.tree.plug()
    site.serve(driver="i915")
    name = site.name
    assert plugin("cordon", name, "card0", "--reason", NASTY)[0] == f"{name}/card0 cordoned\n"
    site.kubelet.wait_for(site.resource, healthy("card1-0"))
    assert "Cordoned" in plugin("get", name)[0] + plugin("describe", name, "card0")[0]
    assert "no lasting fault to clear, but is out of service" in failure("clear", name, "card0")

    # It also ends those that were made in the two other ways.
    kubectl("annotate", "node", name, "cordon.fastdp/card0=by name")
    run("cordon", "card0", *site.flags())
    site.reports('"card0"]')
    assert plugin("uncordon", name, gpu.address) == (f"{name}/card0 uncordoned\n", "")
    site.kubelet.wait_for(site.resource, healthy("card0-0", "card1-0"))
    assert "was not cordoned" in failure("uncordon", name, "card0")

    site.tree.unplug(gpu)
    site.reports("card0 was removed")
    assert plugin("clear", name, "card0")[0] == f"{name}/card0 cleared: it was missing\n"
    assert list(site.gpus()) == ["card1"]

    site.daemon.freeze()
    assert "has not finished within 1s" in failure("cordon", name, "card1", "--timeout=1s")
    annotations = site.api.get(site.path)["metadata"]["annotations"]
    assert not [key for key in annotations if key.startswith("request.")]


def test_a_gpu_that_is_divided_can_be_named(site, nvidia):
    gpu = nvidia.plug()
    nvidia.divide(gpu, "3g.40gb", "1g.10gb")
    site.serve(*SERVE, "--mig-strategy=mixed", "--heal=evict", "--heal-lease=", driver=None)
    site.reports("divided")
    name = site.name
    assert "2 devices on 1 node" in plugin("get", name)[0]
    slices = sorted(key for key, each in site.gpus().items() if each["parent"] == gpu.address)
    assert cells(plugin("drain", name, gpu.address)[0]) == [
        f"{name}/nvidia1 cordoned, and with it {slices[0]}, {slices[1]}",
        f"{name}/nvidia1 drained",
    ]
    assert sorted(site.gpus("--unhealthy")) == slices
    assert plugin("uncordon", name, "nvidia1")[0] == f"{name}/nvidia1 uncordoned\n"
    assert not site.gpus("--unhealthy")


def test_a_gpu_that_is_not_served_can_be_cordoned(site):
    radeon(site.tree)
    name, unserved = site.name, site.tree.plug()
    site.serve("--heal=evict", "--heal-lease=")
    site.reports("unserved")
    assert "nothing to drain" in failure("drain", name, unserved.address)
    plugin("cordon", name, unserved.address), plugin("uncordon", name, unserved.address)
    assert "cordon.fastdp" not in str(site.api.get(site.path)["metadata"]["annotations"])


def test_a_dry_run_does_not_look_real(site):
    gpu = radeon(site.tree)
    site.serve("--heal=evict", "--heal-lease=", "--heal-dry-run")
    gpu.nodes[0].unlink()
    until(lambda: "(dry-run)" in plugin("get", site.name)[0], period=0.2)


def test_a_missing_value_device_or_right_is_named(site, tmp_path):
    name = site.name
    assert "nodeReport.enabled" in failure("get", name)
    radeon(site.tree)
    site.serve()
    assert "heal.means" in failure("drain", name, "card0")
    assert "telemetry.enabled and query.expose" in failure("top", "gpus", name)
    assert "telemetry.enabled" in failure("get", "--idle", name)
    assert "no device 'card9'; it has card0" in failure("cordon", name, "card9")
    assert failure("get", "absent") == 'error: nodes "absent" not found'
    assert "unable to parse requirement" in failure("get", "-l", "a b c")
    assert "invalid choice: 'xml'" in failure("get", "-oxml")

    assert failure("get", f"--as={name}") == "error: you lack the right to list nodes"
    kubectl("create", "clusterrole", name, "--verb=list", "--resource=nodes")
    kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", f"--user={name}")
    out, warning = plugin("--as", name, "get", name)
    assert "Healthy" in out
    assert 'the right to list pods in the namespace "kube-system"' in warning
    denied = plugin("cordon", name, "card0", "--as", name, status=1)[1]
    assert denied.endswith("error: you lack the right to patch nodes\n")

    # kubectl merges the files of KUBECONFIG, and the first one's context wins.
    down = {"clusters": [{"name": "down", "cluster": {"server": "http://127.0.0.1:1"}}]}
    down |= {
        "current-context": "down",
        "contexts": [{"name": "down", "context": {"cluster": "down"}}],
    }
    (tmp_path / "down").write_text(json.dumps(down))
    both = f"{tmp_path}/down:{os.environ['KUBECONFIG']}"
    assert "no answer from the API server" in plugin("get", status=1, KUBECONFIG=both)[1]
    assert "Healthy" in plugin("get", name, "--context=lab", KUBECONFIG=both)[0]
    assert '"none" does not exist' in plugin("get", "--context=none", status=1)[1]


def test_a_silent_node_is_unknown(site):
    def said():
        (gpu,) = site.gpus().values()
        assert (gpu["health"], gpu["free"]) == ("Unknown", False)
        return gpu["reason"]

    radeon(site.tree)
    site.serve()
    site.daemon.stop(signal.SIGKILL)
    report = site.report()
    site.set_pod_ready(False, restarts=0)
    site.forge(report | {"time": int(time.time())})
    assert site.gpus()["card0"]["health"] == "Healthy"  # A new pod reports before it is Ready.
    site.forge(report | {"time": int(time.time()) - 20})
    assert said().endswith("is not ready")
    site.forge(report | {"time": int(time.time())})
    site.set_pod_ready(False)
    assert said().endswith("is not ready")
    for reason in ["--reason=swap"], []:
        told = plugin("cordon", site.name, "card0", "--timeout=1ms", *reason, status=1)[1]
        assert "is not ready" in told
        assert told.endswith("it will cordon when it reads the Node\n")
        assert "swap" in site.api.get(site.path)["metadata"]["annotations"].values()
    site.set_pod_ready(True)
    site.forge(report | {"time": int(time.time()) - 400})
    assert said() == "fastdp has been silent for 6m"
    site.forge(report | {"time": int(time.time()) + 4000})
    assert "clock is 66m ahead" in said()
    site.forge(report | {"pod": "kube-system/another"})
    assert "pod is gone" in said()
    for damaged in "{", '{"devices": [{"name": 1}]}', '{"time": 1e99}', '{"a":' + "[" * 9999:
        site.forge(damaged)
        assert "its report is damaged" in said()
    assert "cannot act" in failure("cordon", site.name, "card0")
    site.set_status(site.path, "Node", conditions=[{"type": "Ready", "status": "Unknown"}])
    for devices in report["devices"], []:
        site.forge(report | {"devices": devices})
        assert said() == "the node is NotReady"


def test_a_nodes_text_stays_text(site):
    fault = {"check": NASTY, "reason": f"{NASTY}\nnode card9 Healthy", "cure": NASTY}
    device = dict.fromkeys(("resource", "model", "address", "driver"), NASTY)
    device |= {"name": "card0", "faults": [fault], "holders": [{"pod": NASTY}]}
    device |= {"healing": {"state": NASTY, "note": NASTY, "history": [[1, NASTY]]}}
    report = {"time": int(time.time()), "pod": f"../{NASTY}", "notices": [NASTY], "port": 1}
    site.forge(report | {"devices": [device], "features": ["telemetry"], "later": "is ignored"})
    assert len(plugin("get", site.name, "-owide", "--no-headers")[0].splitlines()) == 1
    assert r"\x1b]0;owned" in plugin("describe", site.name, "card0")[0]
    for form, load in ("json", json.loads), ("yaml", yaml.safe_load):
        assert load(plugin("describe", site.name, "card0", "-o", form)[0])["model"] == NASTY
    assert "FASTDP_POD" in failure("top", "gpus", site.name)


def test_a_watch_prints_each_change_and_leaves_no_process(site):
    gpu, _ = radeon(site.tree), radeon(site.tree)
    site.serve()
    lines = []
    command = [PLUGIN, "get", "-w", "--unhealthy", "-l", f"site={site.name}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        reader = threading.Thread(target=lambda: [lines.append(n.split()) for n in watch.stdout])
        reader.start()
        try:
            site.tree.unplug(gpu)
            until(lambda: len(lines) == 2)
            site.tree.plug(gpu.address, card=0, driver="amdgpu", vendor=0x1002)
            until(lambda: len(lines) == 3)
            site.set_pod_ready(False)
            until(lambda: len(lines) == 5)
            children = psutil.Process(watch.pid).children(recursive=True)
        finally:
            watch.kill()
        reader.join()
    assert [(each[1], each[3]) for each in lines[1:]] == [
        *(("card0", "Missing"), ("card0", "Healthy")),
        *(("card0", "Unknown"), ("card1", "Unknown")),
    ]
    assert children
    assert not psutil.wait_procs(children, timeout=20)[1]


def test_why(site):
    _, failed, _ = (radeon(site.tree) for _ in range(3))
    site.hold("train", "card0-0")
    site.serve()
    site.tree.unplug(failed)
    site.reports("card1 was removed")
    name, resource = site.name, site.resource

    def why(pod, limits=None, **spec):
        site.create_pod(f"{name}-{pod}", limits, **spec)
        return plugin("why", f"pod/{name}-{pod}", "-n", "kube-system")[0]

    text = why("two", {resource: 2, "kubernetes.io/batch-cpu": "500m"})
    assert (
        f"asks for 2 of {resource}. The cluster has 3 GPUs for that: 1 free, 1 held, 1 mis" in text
    )
    assert "the most is 1.\nThey are held by team/train." in text
    assert f"{name}/card1 is missing: card1 was removed" in text
    until(lambda: "The scheduler says: 0/" in plugin("why", f"kube-system/{name}-two")[0])
    assert "none has over 3" in why("many", {resource: "1k"})
    assert f"offers on no node.\nIt offers {resource}" in why("typo", {f"{resource}s": 1})
    assert "the pod's nodeSelector a=b" in why("picky", {resource: 1}, nodeSelector={"a": "b"})
    kubectl("taint", "node", name, "gpu=only:NoSchedule")
    tolerations = [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]
    assert "its taint gpu:NoSchedule" in why("shy", {resource: 1}, tolerations=tolerations)
    claims = [{"name": "gpu", "resourceClaimTemplateName": "absent"}]
    assert "ResourceClaimTemplate absent is missing" in why("claim", resourceClaims=claims)
    assert "asks for no device" in failure("why", name, "-n", "kube-system")

    site.create_pod(f"{name}-late", {resource: 1}, nodeName=name)
    status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no \x1b[2J"}
    site.set_status(f"{ROOT}/pods/{name}-late", "Pod", **status)
    text = plugin("why", f"kube-system/{name}-late")[0]
    assert f"was rejected by {name}: no " in text
    assert "card1 is missing" in text


def test_why_gives_no_verdict_on_parts_of_a_gpu(site):
    name, driver = site.name, f"{site.name}.example.com"
    device = {"name": "card0", "driver": driver, "used": 0.5, "isDivisible": True}
    site.forge({"time": int(time.time()), "devices": [device]})
    root, selector = "/apis/resource.k8s.io/v1", {"expression": f"device.driver == '{driver}'"}
    kind = {"metadata": {"name": name}, "spec": {"selectors": [{"cel": selector}]}}
    site.api.send("POST", f"{root}/deviceclasses", kind)
    requests = [{"name": "gpu", "exactly": {"deviceClassName": name, "count": 2}}]
    claim = {"metadata": {"name": name}, "spec": {"devices": {"requests": requests}}}
    site.api.send("POST", f"{root}/namespaces/kube-system/resourceclaims", claim)
    site.create_pod(name, resourceClaims=[{"name": "gpu", "resourceClaimName": name}])
    assert plugin("why", f"kube-system/{name}")[0].endswith("knows which parts fit.\n")
    site.forge({"time": int(time.time()), "devices": [device | {"isDivisible": False}]})
    assert "none has over 1" in plugin("why", f"kube-system/{name}")[0]
    site.forge({"time": int(time.time()), "devices": [device | {"driver": "other.example.com"}]})
    assert f"needs {driver}, of which no node has" in plugin("why", f"kube-system/{name}")[0]


def test_an_uninstall_waits_for_a_node_that_cannot_be_asked(site):
    name, sets = site.name, "/apis/apps/v1/namespaces/kube-system/daemonsets"
    site.set_status(site.path, "Node", conditions=[{"type": "Ready", "status": "Unknown"}])
    site.set_status(site.path, "Node", allocatable={"pods": "10"}, capacity={"pods": "10"})
    pod = {"containers": [{"name": "fastdp", "image": "none"}], "nodeName": name}
    pod |= {"tolerations": [{"operator": "Exists"}]}
    for own in name, f"{name}-mps":  # The second is another release.
        selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": [own]}]}
        template = {"metadata": {"labels": {"app": own}}, "spec": pod}
        spec = {"selector": selector, "template": template}
        site.api.send("POST", sets, {"metadata": {"name": own}, "spec": spec})
    until(lambda: site.api.get(f"{ROOT}/pods", labelSelector=f"app={name}")["items"], period=0.2)
    site.create_pod(f"{name}-train", {site.resource: 1}, nodeName=name)

    site.create_pod(f"{name}-left", labels={"fastdp/uninstall": name})
    uninstall = "uninstall", name, "-n", "kube-system"
    assert failure(*uninstall).endswith(f"in use by 1 pod: kube-system/{name}-train")
    assert kubectl("get", "-n", "kube-system", "daemonset", name)
    site.api.send("DELETE", f"{ROOT}/pods/{name}-train", gracePeriodSeconds="0")
    for _ in range(2):
        assert failure(*uninstall) == f"error: run this again to finish {name}: it is not Ready"
    assert f"/{name}\n" not in kubectl("get", "-n", "kube-system", "daemonsets", "-oname")
    site.api.send("DELETE", site.path)
    assert plugin(*uninstall)[0] == f"{name} uninstalled, and 0 nodes cleaned\n"
    assert not site.api.get(f"{ROOT}/pods", labelSelector=f"fastdp/uninstall={name}")["items"]
    assert "there is no DaemonSet" in failure(*uninstall)
    site.api.send("DELETE", f"{sets}/{name}-mps")
    site.api.send("POST", "/api/v1/nodes", {"metadata": {"name": name}})  # For the fixture.
