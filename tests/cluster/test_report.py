"""--node-report: what the daemon writes on its Node, how often, and what it does when asked."""

import json
import signal

from harness import I915, Queried, healthy, run, until
from sensors import AMD, QUICKLY, put, radeon

KEY = "report.fastdp/v1"


def report(api):
    return json.loads(api.node["metadata"].get("annotations", {}).get(KEY, "{}"))


def device(api, name="card0"):
    return next((each for each in report(api).get("devices", ()) if each["name"] == name), {})


def ask(api, name, verb, device="", to=None):
    request = json.dumps({"to": to or report(api)["instance"], "verb": verb, "device": device})
    annotations = api.node["metadata"]["annotations"] | {f"request.fastdp/v1-{name}": request}
    api.edit_node(annotations=annotations)


def answer(api, name):
    return until(lambda: report(api).get("answers", {}).get(f"request.fastdp/v1-{name}"))


def node_writes(api):
    return [body for _, path, body in api.writes() if "/nodes/" in path]


def test_changing_readings_cause_no_write(node, api, pod_resources):
    gpu = radeon(node.tree, busy=50)
    pod_resources.hold("train", AMD, "card0-0")
    queried = Queried(node, "--resource", AMD, "--node-report", *QUICKLY, *api.flags)
    until(lambda: device(api).get("holders") == [{"pod": "team/train"}])
    writes, start = node_writes(api), pod_resources.calls
    for busy in range(51, 100):
        put(gpu, gpu_busy_percent=busy, hwmon__hwmon4__temp1_input=busy * 1000)
        until(lambda: queried.metric("gpu_utilization_ratio") == [busy / 100])  # noqa: B023
    until(lambda: pod_resources.calls > start + 30)
    assert node_writes(api) == writes
    # The condition has no write of its own.
    assert all(each["status"]["conditions"] and each["metadata"]["annotations"] for each in writes)


def test_a_fault_is_written_at_once_and_a_new_pod_later(node, api, pod_resources):
    first, _ = node.tree.plug(), node.tree.plug()
    node.start("--node-report", "--allocation-check-period=100ms", *api.flags)
    until(lambda: device(api) and "used" not in device(api))  # It knows that no pod holds it.
    node.tree.unplug(first)
    until(lambda: device(api).get("missing"))
    assert device(api)["faults"][0]["reason"] == "card0 was removed"
    written = report(api)["time"]
    pod_resources.hold("train", I915, "card1-0")
    until(lambda: device(api, "card1").get("holders"))
    assert report(api)["time"] - written >= 4


def test_a_request_is_obeyed_once_and_by_one_instance(ward):
    (gpu,) = ward.plug(1)
    ward.wedge(gpu)
    daemon, api = ward.start("--node-report", *ward.api.flags), ward.api
    until(lambda: device(api).get("faults"))
    ask(api, "stale", "clear", gpu.address, to="an earlier instance")
    ask(api, "odd", "pause")
    assert "cannot 'pause'" in answer(api, "odd")["error"]
    assert device(api)["faults"]
    ask(api, "a", "clear", gpu.address)
    assert "wedged" in answer(api, "a")["result"][0][1]
    assert "faults" not in device(api)

    first = report(api)["instance"]
    daemon.stop()
    ward.wedge(gpu)
    ward.start("--node-report", *api.flags)
    until(lambda: report(api)["instance"] != first)
    ask(api, "b", "look_again")
    until(lambda: report(api).get("answers"))
    assert report(api)["answers"].keys() == {"request.fastdp/v1-b"}
    assert device(api)["faults"]


def test_damaged_requests_and_a_lost_annotation_do_no_harm(node, api):
    node.tree.plug()
    node.start("--node-report", *api.flags)
    until(lambda: report(api))
    texts = "", "{", "[" * 100_000, '{"to": 1}', "null"
    api.edit_node(annotations={f"request.fastdp/v1-{n}": text for n, text in enumerate(texts)})
    until(lambda: device(api))
    node.kubelet.wait_for(I915, healthy("card0-0"))


def test_a_gpu_that_went_while_the_daemon_was_down_is_listed(node, api):
    gone, _ = node.tree.plug(), node.tree.plug()
    daemon = node.start("--node-report", *api.flags)
    until(lambda: len(list(node.tree.root.glob("state/roster-v1/*.json"))) == 2)
    daemon.stop(signal.SIGKILL)
    node.tree.unplug(gone)
    run("cordon", "card1", *node.flags())
    node.start("--node-report", *api.flags)
    until(lambda: device(api).get("missing") and device(api, "card1").get("faults"))
    ask(api, "a", "uncordon", "0000:04:00.0")
    assert answer(api, "a") == {"result": ["0000:04:00.0"]}
    assert "faults" not in device(api, "card1")


def test_the_old_instance_reports_again_after_a_failed_update(node, api):
    node.tree.plug()
    node.start("--node-report", "--allocation-check-period=100ms", *api.flags)
    own = until(lambda: report(api))
    api.edit_node(annotations={KEY: json.dumps(own | {"instance": "came and went"})})
    until(lambda: report(api)["instance"] == own["instance"])


def test_a_drain_that_has_ended_costs_the_kubelet_nothing(node, api, pod_resources):
    node.tree.plug(), node.tree.plug()
    node.start("--node-report", "--heal=evict", *api.flags)
    until(lambda: report(api))
    api.edit_node(annotations=api.node["metadata"]["annotations"] | {"drain.fastdp/card0": ""})
    until(lambda: device(api).get("waits") == {})
    calls = pod_resources.calls
    for name in "abcdefgh":  # Each answer takes a new report.
        ask(api, name, "uncordon", "card1")
        answer(api, name)
    assert pod_resources.calls - calls < 4


def test_a_long_report_keeps_the_devices_that_matter(node, api, tmp_path):
    devices = [{"name": f"device-{n}"} for n in range(999)]
    file = tmp_path / "devices.json"
    file.write_text(json.dumps([*devices, {"name": "last", "health": "Unhealthy"}]))
    node.start(
        "--resource=example.com/widget", "--dummy-devices", file, "--node-report", *api.flags
    )
    assert until(lambda: device(api, "last"))["faults"]
    assert len(api.node["metadata"]["annotations"][KEY]) <= 64 << 10
    assert len(report(api)["devices"]) + report(api)["omitted"] == 1000
