"""A real Prometheus scrapes the real daemon, with the chart's rules and the dashboard's queries."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pytest

from fakes import Proc
from harness import I915, Queried, fetch, free_port, until
from nvidia_node import GPU
from rendering import CHART, PROMTOOL
from sensors import AMD, QUICKLY, put, radeon

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
FDINFO = "drm-driver:\ti915\ndrm-client-id:\t1\ndrm-total-local0:\t1 MiB\ndrm-engine-rcs:\t0 ns\n"
CONFIG = f"""
resources:
  - {{name: {I915}, drm: {{driver: i915}}, expect: 8}}
  - {{name: {AMD}, drm: {{driver: amdgpu}}, shares: 2}}
  - {{name: {GPU}, nvidia: }}
"""


class Prometheus:
    def __init__(self, node, folder, target):
        """The target has the labels that the chart's PodMonitor gives it."""
        labels = {
            "node": "n1",
            "namespace": "kube-system",
            "pod": "fastdp-x",
            "container": "fastdp",
        }
        targets = [{"targets": [f"127.0.0.1:{target}"], "labels": labels}]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(CHART / f"files/{name}.yaml") for name in ("alerts", "dcgm")],
            "scrape_configs": [
                {"job_name": "fastdp", "honor_labels": True, "static_configs": targets}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._port = free_port()
        node.spawn(
            [
                PROMTOOL.with_name("prometheus"),
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/tsdb",
                f"--web.listen-address=127.0.0.1:{self._port}",
            ]
        )
        until(lambda: fetch(self._port, "/-/ready")[0] == 200, period=0.1)

    def get(self, route, **params):
        status, text = fetch(self._port, f"/api/v1/{route}?{urlencode(params)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def answer(self, query, count=1):
        """Waits for that many series with a number, and returns their labels and values."""

        def series():
            found = self.get("query", query=query)["result"]
            pairs = [(s["metric"], float(s["value"][1])) for s in found if s["value"][1] != "NaN"]
            return len(pairs) >= count and pairs

        try:
            return until(series, period=0.1)
        except AssertionError as error:
            pytest.fail(f"{query}: {error}")


def test_the_rules_load_and_every_query_has_data(node, nvidia, pod_resources, tmp_path):
    shared, gone, used = radeon(node.tree), node.tree.plug(), node.tree.plug()
    h100, wedged = nvidia.plug(), node.tree.plug()
    node.tree.plug()  # This one stays free.
    nvidia.say(h100, "load", "90 10 2048 350000 1980 4")
    pod_resources.hold("train", GPU, h100.uuid), pod_resources.hold("video", I915, f"{used.name}-0")
    pod_resources.hold("one", AMD, "card0-0"), pod_resources.hold("two", AMD, "card0-1")
    proc = Proc(node)
    proc.spawn(10, "video")
    proc.open(10, 5, f"/dev/dri/{used.nodes[1].name}", FDINFO)
    flags = (
        "--usage",
        "--idle-after=100ms",
        "--health-period=50ms",
        "--heal=repair",
        "--heal-lease=",
    )
    queried = Queried(node, "--config", node.configure(CONFIG), *QUICKLY, *flags, "--heal-dry-run")
    prometheus = Prometheus(node, tmp_path, queried.port)
    prometheus.answer("fastdp_device_healthy", 6)
    node.tree.unplug(gone)
    put(wedged, survivability_mode="Runtime")
    node.touch(f"/state/cordon-v1/{used.address}")

    for target in (each for panel in DASHBOARD["panels"] for each in panel.get("targets", ())):
        query = re.sub(r"\$__(range|rate_interval)", "1m", target["expr"].replace("$node", "n1"))
        # Grouping by a label that does not exist is no error, so each is looked for.
        outermost = re.search(r"^[^(]*(?:\(\d+, \w+ )?by \((.*?)\)", query)
        wanted = {*re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))}
        wanted.update(outermost[1].split(", ") if outermost else ())
        assert any(wanted <= labels.keys() for labels, _ in prometheus.answer(query)), query
    metric, label = re.search(
        r"\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]
    ).groups()
    assert prometheus.answer(metric)[0][0][label] == "n1"
    rows = [panel["title"] for panel in DASHBOARD["panels"] if panel["type"] == "row"]
    assert rows[:3] == ["What is broken", "What is wasted", "Who uses what"]

    idle = prometheus.answer('ALERTS{alertname="GpuIdle", alertstate="firing"}', 2)
    assert {labels["pod"] for labels, _ in idle} == {"one", "two"}
    ((labels, value),) = prometheus.answer(f'DCGM_FI_DEV_GPU_UTIL{{UUID="{h100.uuid}"}}')
    assert (value, labels["gpu"], labels["device"], labels["pod"]) == (90, "0", "nvidia1", "train")
    assert (labels["pci_bus_id"], labels["modelName"]) == (f"0000{h100.address}", h100.product)
    assert labels["Hostname"] == labels["hostname"] == "n1"
    ((labels, value),) = prometheus.answer(f'DCGM_FI_DEV_FB_USED{{address="{shared.address}"}}')
    assert (value, labels.keys() & {"namespace", "pod"}) == (3072, set())
    assert prometheus.answer("sum(DCGM_FI_DEV_POWER_USAGE)")[0][1] == 350 + 212
    assert prometheus.answer('DCGM_FI_DEV_SM_CLOCK{device="nvidia1"}')[0][1] == 1980
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    for rule in (each for each in rules if each["type"] == "recording"):
        prometheus.answer(rule["name"])
    subprocess.run(
        [PROMTOOL, "check", "metrics"], input=queried.get("/metrics"), text=True, check=True
    )
