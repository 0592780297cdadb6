"""--events: Events on the node and its pods, and the Node condition."""

import threading
import time

import pytest

from fastdp.cluster import events
from fastdp.cluster.api import Api
from fastdp.cluster.condition import HEARTBEAT, Condition
from fastdp.cluster.events import Event, Recorder
from fastdp.daemon.servers import Servers
from fastdp.health.roster import Roster
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Pod

from harness import I915, healthy, run, until


def said(api, about="n1"):
    return [(each["type"], each["reason"], each["message"]) for each in api.events(about)]


def condition(api):
    return next(iter(api.node.get("status", {}).get("conditions", ())), {})


def test_a_fault_and_its_end_are_told_to_the_node_and_its_holders(node, api, pod_resources):
    gpu, _ = node.tree.plug(), node.tree.plug()
    for pod, device in ("holder", "card0-0"), ("bystander", "card1-0"):
        api.add_pod(pod)
        pod_resources.hold(pod, I915, device)
    node.start(*api.flags, "--events")
    until(lambda: condition(api).get("message") == "2 healthy, 0 unhealthy, 0 cordoned")
    assert condition(api)["status"] == "False"

    node.tree.unplug(gpu)
    device = f"card0 (0000:03:00.0) of {I915}"
    until(lambda: said(api, "holder"))
    ((kind, reason, message),) = said(api, "holder")
    assert (kind, reason) == ("Warning", "DeviceUnhealthy")
    assert message.startswith(f"{device} is unhealthy: ")
    assert message.endswith("was removed")
    assert said(api) == said(api, "holder")
    assert api.events("holder")[0]["involvedObject"]["uid"] == "holder-uid"
    until(lambda: condition(api)["status"] == "True")
    assert "card0 (0000:03:00.0): " in condition(api)["message"]

    node.tree.plug(gpu.address, card=0)
    until(lambda: api.events("holder", "DeviceRecovered"))
    until(lambda: condition(api)["status"] == "False")
    assert said(api, "bystander") == []


def test_a_recovery_is_told_of_the_gpu_and_not_of_its_name(node, api):
    gpu = node.tree.plug()
    daemon = node.start(*api.flags, "--events")
    node.kubelet.wait_for(I915)
    node.tree.unplug(gpu)
    daemon.wait_for_log("was removed")
    node.tree.plug("0000:09:00.0", card=0)
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.plug(gpu.address, card=1)
    (event,) = until(lambda: api.events(reason="DeviceRecovered"))
    assert event["message"].startswith(f"card1 ({gpu.address}) ")


def test_a_cordon_is_told_but_is_no_fault(node, api):
    node.tree.plug()
    node.start(*api.flags, "--events")
    node.kubelet.wait_for(I915)
    before = until(lambda: condition(api))
    run("cordon", "card0", "--reason", "fan \x1b[2J", *node.flags())
    (event,) = until(lambda: api.events(reason="DeviceCordoned"))
    assert event["message"].endswith("is cordoned: fan \\x1b[2J")
    until(lambda: condition(api)["reason"] == "DeviceCordoned")
    assert condition(api)["status"] == "False"
    assert condition(api)["lastTransitionTime"] == before["lastTransitionTime"]
    run("uncordon", "card0", *node.flags())
    until(lambda: api.events(reason="DeviceUncordoned"))


def test_a_claims_pod_is_told(node, api):
    gpu = node.tree.plug()
    api.add_pod("job")
    node.start(*api.flags, "--events", "--dra")
    claim = api.allocate("job", until(api.slices)[0]["spec"]["devices"][0]["name"])
    api.objects["namespaces/team/resourceclaims/job"]["status"]["reservedFor"][0]["uid"] = "job-uid"
    node.kubelet.wait_for_driver("gpu.intel.com").prepare(claim)
    node.tree.unplug(gpu)
    until(lambda: api.events("job", "DeviceUnhealthy"))


def test_a_claims_pod_is_told_that_its_path_device_is_gone(node, api):
    kvm = node.touch("/dev/kvm")
    api.add_pod("job")
    device = "{name: kvm, groups: {paths: {path: /dev/kvm}}}"
    node.start(*api.flags, "--events", "--dra", "--domain", "a.io", "--device", device)
    name = until(api.slices)[0]["spec"]["devices"][0]["name"]
    claim = api.allocate("job", name, driver="a.io")
    api.objects["namespaces/team/resourceclaims/job"]["status"]["reservedFor"][0]["uid"] = "job-uid"
    assert not node.kubelet.wait_for_driver("a.io").prepare(claim)[claim.uid].error
    kvm.unlink()
    until(lambda: api.events("job", "DeviceWithdrawn"))


def test_the_condition_is_kept_while_an_update_is_stalled(node, api):
    gpu, *_ = node.tree.plug(), node.tree.plug(), node.tree.plug(driver="xe")
    text = "resources: [{name: a.io/a, drm: {driver: %s}}, {name: a.io/b, drm: {driver: xe}}]"
    old = node.start(*api.flags, "--events", "--config", node.configure(text % "i915"))
    old.wait_for_log("is listening", 2)
    (mistyped := node.touch("/new.yaml")).write_text(text % "i951")
    node.start(*api.flags, "--events", "--config", mistyped).wait_for_log("not taking over")
    old.wait_for_log("a.io/b: standing by")
    node.tree.unplug(gpu)
    until(lambda: condition(api).get("status") == "True")


def test_a_restart_does_not_let_the_heartbeat_grow_old(api):
    def restarted():
        servers, roster = Servers(Snapshot, None), Roster("", None)
        return Condition(Api(str(api.kubeconfig)), "n1", Snapshot, roster, servers)

    assert restarted().sync() == HEARTBEAT
    condition(api)["lastHeartbeatTime"] = events.timestamp(time.time() - 100)
    assert restarted().sync() <= HEARTBEAT - 100
    assert len(api.writes()) == 1


def test_a_server_that_hangs_delays_no_list_and_loses_no_event(node, api):
    gpu, answering = node.tree.plug(), threading.Event()
    api.intercept = lambda *_: answering.wait(60) and None
    node.start(*api.flags, "--events")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    node.tree.unplug(gpu)
    node.kubelet.wait_for(I915, healthy())
    answering.set()
    until(lambda: api.events(reason="DeviceUnhealthy"))


@pytest.fixture
def backlog():
    return 0


@pytest.fixture
def recorder(api, backlog):
    recorder = Recorder(Api(str(api.kubeconfig)), "n1")
    for number in range(backlog):
        recorder.record(Event("Normal", "Storm", str(number)))
    changed, ended = threading.Event(), threading.Event()

    def supervise():  # The real supervisor needs the main thread.
        while not ended.is_set():
            changed.wait(min(1, recorder.worker.start_if_due() - time.monotonic()))
            changed.clear()

    recorder.worker.schedule("events", changed.set)
    (thread := threading.Thread(target=supervise)).start()
    yield recorder
    ended.set(), changed.set()
    thread.join()


def test_repeats_are_merged(api, recorder, monkeypatch):
    monkeypatch.setattr(events, "REPEAT_GAP", 0.3)
    recorder.record(Event("Warning", "Flap", "again"))
    until(api.events)
    for _ in range(999):
        recorder.record(Event("Warning", "Flap", "again"))
    until(lambda: [each["count"] for each in api.events()] == [1000])
    assert len(api.writes()) < 10


def test_a_storm_is_rate_limited(api, recorder):
    began = time.monotonic()
    for number in range(100):
        recorder.record(Event("Warning", "Storm", str(number)))
    until(lambda: len(api.events()) > events.BURST)
    assert len(api.events()) <= events.BURST + 1 + (time.monotonic() - began) * events.PER_SECOND
    assert [each["message"] for each in api.events()][:3] == ["0", "1", "2"]


@pytest.mark.parametrize("backlog", [events.MAX_KEPT + 10])
def test_a_backlog_keeps_the_newest(api, recorder):
    assert until(api.events)[0]["message"] == "10"


@pytest.mark.parametrize("backlog", [400])
def test_a_warning_passes_a_backlog(api, recorder):
    recorder.record(Event("Warning", "Fault", "now"))
    until(lambda: api.events(reason="Fault"))


@pytest.mark.parametrize(
    ("status", "why"), [(403, "exceeded quota"), (500, 'failed calling webhook "audit"')]
)
def test_events_that_are_refused_do_not_starve_the_others(api, recorder, monkeypatch, status, why):
    monkeypatch.setattr(events, "REPEAT_GAP", 0)
    answer = api.answer
    api.answer = lambda verb, path, *more: (
        (status, {"message": why}) if "/team/events/" in path else answer(verb, path, *more)
    )
    api.add_pod("job")
    recorder.record(Event("Warning", "Fault", "now", Pod("team", "job")))
    recorder.record(Event("Normal", "Recovered", "later"))
    until(lambda: api.events(reason="Recovered"))
    api.answer = answer
    until(lambda: api.events("job"))


def test_another_pod_of_the_same_name_is_not_told(api, recorder):
    api.add_pod("moved", node="n2")
    api.add_pod("newer")
    api.objects["/api/v1/namespaces/team/pods/newer"]["metadata"]["creationTimestamp"] = "2999"
    for pod in Pod("team", "moved"), Pod("team", "newer"), Pod("team", "gone"), None:
        recorder.record(Event("Warning", "Fault", "x" * 5000, pod))
    (event,) = until(api.events)
    assert len(event["message"]) == events.MAX_MESSAGE
    assert len(api.writes()) == 1
