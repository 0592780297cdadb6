"""The alerts under promtool, fed with scrapes of the real daemon."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fakes import Proc
from harness import I915, REPO, Queried, until
from healing import LEASE, QUICK
from rendering import CHART, PROMTOOL, render
from sensors import AMD, radeon

RULES = REPO / "deploy/alerts.yaml"
ALERTS = {each["alert"]: each for each in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
DASHBOARD = (CHART / "files/dashboard.json").read_text()
TARGET = {"job": "fastdp", "node": "n1", "instance": "pod0"}
CARD = {"node": "n1", "resource": I915, "device": "card0", "address": "0000:03:00.0"}
QUICKLY = "--health-period", "10ms", "--health-hold-down", "30ms"
FDINFO = "drm-driver:\txe\ndrm-client-id:\t1\ndrm-total-vram0:\t9216 MiB\ndrm-engine-rcs:\t0 ns\n"


class Timeline:
    """Stretches scrapes over minutes, and says what Prometheus must make of them."""

    def __init__(self):
        self.minute, self.series = 0, defaultdict(dict)
        self.alerts, self.queries, self._first_seen = [], [], {}

    def hold(self, scrape, minutes, instance="pod0"):
        """A scrape of None is one that failed."""
        target = TARGET | {"instance": instance}
        self.put("up", target, int(scrape is not None), minutes)
        for family in text_string_to_metric_families(scrape or ""):
            for name, labels, value, *_ in family.samples:
                if name.endswith("_timestamp_seconds"):  # promtool's clock starts at 0.
                    value = self._first_seen.setdefault(value, self.minute * 60)
                self.put(name, target | labels, value, minutes)
        self.minute += minutes

    def put(self, name, labels, value, minutes):
        pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
        for minute in range(self.minute, self.minute + minutes):
            self.series[f"{name}{{{pairs}}}"][minute] = value

    def expect(self, query, value):
        """In the last minute so far."""
        samples = [{"labels": "{}", "value": value}]
        self.queries.append({"expr": query, "eval_time": self._now(), "exp_samples": samples})

    def is_quiet(self):
        self.expect('count(ALERTS{alertstate="firing"}) or vector(0)', 0)

    def fires(self, alert, summary, **labels):
        """This alert fires once, and no other does."""
        self.expect('count(ALERTS{alertstate="firing"})', 1)
        fired = {
            "exp_labels": labels | ALERTS[alert]["labels"],
            "exp_annotations": {"summary": summary},
        }
        self.alerts.append({"alertname": alert, "eval_time": self._now(), "exp_alerts": [fired]})

    def check(self):
        def text(values):
            def word(minute):
                return values.get(minute, "stale" if minute - 1 in values else "_")

            return " ".join(str(word(minute)) for minute in range(self.minute))

        test = {
            "interval": "1m",
            "input_series": [{"series": s, "values": text(v)} for s, v in self.series.items()],
            "alert_rule_test": self.alerts,
            "promql_expr_test": self.queries,
        }
        done = subprocess.run(
            [PROMTOOL, "test", "rules", "/dev/stdin"],
            input=json.dumps({"rule_files": [str(RULES)], "tests": [test]}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def _now(self):
        return f"{self.minute - 1}m"


@pytest.fixture
def timeline():
    return Timeline()


def scrape(queried, name="build_info", values=(1,), **labels):
    """Waits for those series to have those values."""
    until(lambda: queried.metric(name, **labels) == list(values))
    return queried.get("/metrics")


def put(gpu, name, content):
    path = gpu.sysfs / name
    path.parent.mkdir(exist_ok=True)
    path.with_name("new").write_bytes(content)
    path.with_name("new").rename(path)


def over_its_share(node, pod_resources, *flags):
    node.give_vram(node.tree.plug(), 16 << 30)
    proc = Proc(node)
    proc.spawn(10, "train")
    proc.open(10, 5, "/dev/dri/renderD128", FDINFO)
    pod_resources.hold("train", I915, "card0-1")
    queried = Queried(node, "--usage", "--sample-period=50ms", "--shared-dev-num=2", *flags)
    until(lambda: queried.metric("container_engine_busy_ratio"))
    return queried


def test_every_alert_has_a_test_and_the_chart_ships_them():
    tested = re.findall(r'fires\(\s*"(\w+)"', Path(__file__).read_text())
    assert set(tested) == set(ALERTS)
    on = {"enabled": True, "labels": {"release": "prometheus"}}
    rendered = render(query={"expose": True}, podMonitor=on, prometheusRule=on, dashboard=on)
    assert rendered["PrometheusRule"]["spec"] == yaml.safe_load(RULES.read_text())
    both = render(prometheusRule={"enabled": True, "dcgmNames": True})["PrometheusRule"]["spec"]
    assert both["groups"][1:] == yaml.safe_load((CHART / "files/dcgm.yaml").read_text())["groups"]
    assert rendered["ConfigMap"]["data"] == {"fastdp.json": DASHBOARD}
    for kind in ("PodMonitor", "PrometheusRule", "ConfigMap"):
        assert rendered[kind]["metadata"]["labels"]["release"] == "prometheus"

    monitor, pod = rendered["PodMonitor"]["spec"], rendered["DaemonSet"]["spec"]["template"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert endpoint["port"] in [each["name"] for each in pod["spec"]["containers"][0]["ports"]]
    assert {each["targetLabel"] for each in endpoint["relabelings"]} == {"job", "node"}


def test_a_fault_while_it_lasts_and_after(node, timeline):
    gpu = node.tree.plug()
    queried = Queried(node, *QUICKLY)
    cordon = node.touch("/state/cordon-v1/0000:03:00.0")
    timeline.hold(scrape(queried, "device_fault", check="cordon"), 10)
    timeline.is_quiet()
    cordon.unlink()

    put(gpu, "config", b"\xff" * 64)
    timeline.hold(scrape(queried, "device_fault", check="bus"), 3)
    fault = TARGET | CARD | {"check": "bus", "reason": "it has fallen off the bus"}
    timeline.fires("GpuUnhealthy", "card0 on n1: it has fallen off the bus", **fault)

    put(gpu, "config", b"\x86\x80\xa0\x56" + bytes(60))
    timeline.hold(well := scrape(queried, "device_healthy"), 1)
    summary = "card0 on n1 failed the check bus, and recovered"
    timeline.fires("GpuHadFault", summary, **CARD, check="bus")
    timeline.hold(well, 60)
    timeline.is_quiet()
    timeline.check()


def test_one_memory_error_between_two_scrapes(node, timeline):
    gpu = node.tree.plug(driver="amdgpu", vendor=0x1002)
    put(gpu, "ras/umc_err_count", b"ue: 0\nce: 0\n")
    queried = Queried(node, "--resource", "amd.com/gpu", *QUICKLY)
    timeline.hold(before := scrape(queried), 5)
    timeline.is_quiet()

    put(gpu, "ras/umc_err_count", b"ue: 1\nce: 0\n")
    timeline.hold(scrape(queried, "health_transitions_total", to="healthy"), 1)
    card = CARD | {"resource": "amd.com/gpu"}
    timeline.fires("GpuMemoryError", "card0 on n1 had an uncorrectable memory error", **card)
    timeline.hold(before, 50, instance="restarted")
    timeline.fires("GpuMemoryError", "card0 on n1 had an uncorrectable memory error", **card)
    timeline.hold(before, 11, instance="restarted")
    timeline.is_quiet()
    timeline.check()


def test_a_removed_gpu_until_it_returns(node, timeline):
    def is_missing():
        labels = {key: CARD[key] for key in ("node", "resource", "address")}
        timeline.fires("GpuMissing", "0000:03:00.0 on n1 has vanished", **labels)

    gpu = node.tree.plug()
    queried = Queried(node)
    node.tree.unplug(gpu)
    timeline.hold(scrape(queried, "device_missing"), 5)
    is_missing()
    node.tree.plug("0000:09:00.0", card=0)  # This takes it off the list, as 5 minutes would.
    timeline.hold(scrape(queried, "device_healthy", address="0000:09:00.0"), 120)
    is_missing()

    queried.daemon.stop()
    queried = Queried(node)
    timeline.hold(scrape(queried, "device_missing"), 120, instance="restarted")
    is_missing()
    node.tree.plug(gpu.address, card=5)
    timeline.hold(scrape(queried, "device_healthy", [1, 1]), 1, instance="restarted")
    timeline.is_quiet()
    timeline.check()


def test_a_gpu_that_a_resource_asks_for_in_vain(node, timeline):
    gpu = node.tree.plug()
    gpu.nodes[1].unlink()
    node.tree.plug(driver="amdgpu", vendor=0x1002)  # No resource asks for this one.
    timeline.hold(scrape(Queried(node), "gpu_unserved", [1, 1]), 20)
    reason = "renderD128 is missing from /dev/dri"
    summary = f"{gpu.address} on n1 is not served: {reason}"
    timeline.fires("GpuNotServed", summary, node="n1", address=gpu.address, reason=reason)
    timeline.check()


def test_too_few_gpus(node, timeline):
    node.tree.plug()
    config = node.configure(f"resources: {{name: {I915}, drm: , expect: 3}}")
    timeline.hold(few := scrape(Queried(node, "--config", config), "notices"), 9)
    timeline.is_quiet()
    timeline.hold(few, 3)
    summary = f"n1 lacks 2 of the GPUs that {I915} expects"
    timeline.fires("TooFewGpus", summary, node="n1", resource=I915)
    timeline.check()


def test_an_idle_gpu(node, pod_resources, timeline):
    radeon(node.tree)
    pod_resources.hold("notebook", AMD, "card0-0")
    flags = "--resource", AMD, "--telemetry", "--telemetry-period=50ms"
    patient = Queried(node, *flags)
    timeline.hold(scrape(patient, "gpu_wasted_seconds_total", [0]), 5)
    timeline.is_quiet()
    patient.daemon.stop()
    queried = Queried(node, *flags, "--idle-after=100ms")
    until(lambda: queried.metric("gpu_idle_seconds"))
    timeline.hold(re.sub(r"(wasted_seconds_total{.*}) .*", r"\1 9000", scrape(queried)), 1)
    labels = {key: CARD[key] for key in ("node", "device", "address")}
    summary = "team/notebook has left card0 on n1 idle: 2.5 GPU-hours lost"
    timeline.fires("GpuIdle", summary, **labels, namespace="team", pod="notebook")
    timeline.check()


def test_a_notice(node, api, timeline):
    node.tree.plug()
    api.dropped = ["taints"]
    queried = Queried(node, "--dra", "--dra-evict", "--vmodule=x", *api.flags)
    timeline.hold(scrape(queried, "notices", [1, 1]), 10)
    summary = "fastdp on n1 reports EvictionUnavailable: see fastdp status"
    timeline.fires("FastdpNotice", summary, node="n1", reason="EvictionUnavailable")
    timeline.check()


def test_a_pulled_brake_and_a_quarantine(ward, timeline):
    gpu, _ = ward.plug(2)
    ward.api.objects[LEASE] = {"metadata": {"annotations": {"heal.fastdp/brake": "a test"}}}
    queried = Queried(ward, "--heal=repair", "--heal-retry=100ms", *QUICK, *ward.api.flags)
    timeline.hold(scrape(queried, "heal_brake_pulled", brake="fleet"), 10)
    timeline.fires(
        "GpuHealingStopped", "The fleet brake has stopped the healing of GPUs", brake="fleet"
    )

    del ward.api.objects[LEASE]
    ((gpu.sysfs / "driver").resolve() / "unbind").unlink()
    until(lambda: queried.metric("heal_brake_pulled", brake="fleet") == [0])
    ward.wedge(gpu)
    timeline.hold(text := scrape(queried, "heal_state", state="quarantined"), 1)
    subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, check=True)
    labels = {key: CARD[key] for key in ("node", "device", "address")}
    timeline.fires("GpuQuarantined", "card0 on n1 is quarantined: see fastdp status", **labels)
    timeline.check()


def test_flapping(node, timeline, tmp_path):
    file = tmp_path / "devices.json"

    def set_health(health):
        file.with_name("new").write_text(json.dumps([{"name": "d", "health": health}]))
        file.with_name("new").rename(file)

    set_health("Healthy")
    queried = Queried(node, "--resource", "a.b/c", "--dummy-devices", file)
    timeline.hold(scrape(queried), 60)
    for count in range(1, 5):
        for health in ("Unhealthy", "Healthy"):
            set_health(health)
            text = scrape(queried, "health_transitions_total", [count], to=health.lower())
        timeline.hold(text, 5)
        if count == 2:
            timeline.is_quiet()
    labels = TARGET | {"resource": "a.b/c", "device": "d", "to": "unhealthy"}
    timeline.fires("GpuFlapping", "d on n1 keeps failing", **labels)
    timeline.check()


def test_lost_uevents(node, uevents, timeline):
    node.tree.plug()
    daemon = node.start("--query-port", 5678, "--query-addr", "*", under=uevents.inside)
    daemon.wait_for_log("the kubelet is listening")
    timeline.hold(uevents.fetch(5678, "/metrics"), 5)
    timeline.is_quiet()
    daemon.freeze()
    for _ in range(3000):  # They take 12 MiB, and the buffer has 8 at most.
        uevents.send("add", node.tree.root / "sys/block/loop0", "block", f"PAD={'x' * 1900}")
    daemon.thaw()
    daemon.wait_for_log("the kernel dropped uevents")
    timeline.hold(uevents.fetch(5678, "/metrics"), 1)
    summary = "n1 lost uevents, so a wedged GPU may look healthy"
    timeline.fires("GpuFaultsMayBeMissed", summary, **TARGET)
    timeline.check()


def test_the_kubelet_stays_away(node, timeline):
    node.tree.plug()
    queried = Queried(node)
    node.kubelet.stop()
    timeline.hold(away := scrape(queried, "kubelet_listening", [0], resource=I915), 4)
    timeline.is_quiet()
    timeline.hold(away, 2)
    timeline.fires("KubeletNotListening", f"n1 cannot hand out {I915}", **TARGET, resource=I915)
    timeline.check()


def test_a_pod_over_its_share(node, pod_resources, timeline):
    queried = over_its_share(node, pod_resources)
    timeline.hold(over := scrape(queried, "container_over_share", of="memory"), 10)
    timeline.is_quiet()
    timeline.hold(over, 10)
    labels = TARGET | {"namespace": "team", "pod": "train", "container": "main", "of": "memory"}
    labels |= {key: CARD[key] for key in ("device", "address")}
    timeline.fires("PodOverGpuShare", "team/train is over its memory share", **labels)
    timeline.check()


def test_a_refused_edit(node, timeline):
    node.tree.plug()
    queried = Queried(node, "--config", node.configure("resources: {name: a.b/c, drm: }"))
    timeline.hold(scrape(queried, "config_refused", [0]), 10)
    timeline.is_quiet()
    node.configure("resources: {name: a.b/c, drn: }")
    timeline.hold(scrape(queried, "config_refused"), 6)
    timeline.fires(
        "FastdpConfigRefused", "fastdp on n1 has refused an edit of its config", **TARGET
    )
    timeline.check()


def test_fastdp_is_down(node, timeline):
    """Prometheus makes `up`, and kube-state-metrics makes `kube_node_info`."""
    node.tree.plug()
    well = scrape(Queried(node))
    timeline.put("up", {"job": "fastdp", "node": "n2", "instance": "other"}, 1, 40)
    timeline.put("kube_node_info", {"node": "n1"}, 1, 38)
    timeline.put("up", TARGET | {"instance": "stalled update"}, 0, 10)
    timeline.hold(well, 10)
    timeline.is_quiet()
    timeline.hold(None, 10)
    timeline.fires("FastdpDown", "fastdp on n1 does not answer", node="n1")
    timeline.hold(well, 10)
    timeline.is_quiet()

    timeline.minute += 8  # The pod is gone.
    timeline.fires("FastdpDown", "fastdp on n1 does not answer", node="n1")
    timeline.minute += 2  # So is its node.
    timeline.is_quiet()
    timeline.minute += 12  # So is the last pod.
    timeline.fires("FastdpAbsent", "Prometheus scrapes no fastdp")
    timeline.check()
