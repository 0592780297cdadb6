"""DRA under an API server that is slow, throttles or restarts, and after lost state."""

import itertools
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastdp.api import dra_pb2, rpc

from certificates import make_certificates, serving
from harness import until

DRIVER, FIRST, SECOND = "gpu.intel.com", "0000-03-00-0-0x56a0", "0000-04-00-0-0x56a0"


def start(node, api, *flags):
    daemon = node.start("--dra", *api.flags, *flags)
    daemon.wait_for_log("is listening")
    return daemon, next(d for d in node.kubelet.drivers(DRIVER) if str(d.endpoint) in daemon.log)


def error_of(driver, claim):
    return driver.prepare(claim)[claim.uid].error


def records(node):
    return sorted(path.name for path in node.tree.root.glob("state/claims/*/*"))


def devices(api):
    return api.devices()


def test_a_cancelled_prepare_leaves_nothing_held(node, api):
    node.tree.plug()
    daemon, driver = start(node, api)
    claim, asked, answer = api.allocate("c", FIRST), threading.Event(), threading.Event()

    def hold(_method, path):
        if "resourceclaims" in path:
            asked.set()
            answer.wait(20)

    api.intercept = hold
    service = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
    request = dra_pb2.NodePrepareResourcesRequest(claims=[claim._asdict()])
    with rpc.connect(driver.endpoint) as channel:
        call = rpc.method(channel, service, "NodePrepareResources").future(request)
        assert asked.wait(20)
        call.cancel()
        rpc.method(channel, service, "NodeUnprepareResources")(request.SerializeToString())
    answer.set()
    daemon.wait_for_log("cannot prepare team/c: the kubelet cancelled the call")
    assert records(node) == []


def test_sixteen_prepares_wait_for_a_slow_server_together(node, api):
    node.tree.plug()
    _, driver = start(node, api)
    claims = [api.allocate(f"c{number}", FIRST, adminAccess=True) for number in range(16)]
    everyone = threading.Barrier(16)

    def slowly(_method, path):
        if "resourceclaims" in path and not records(node):
            everyone.wait(20)

    api.intercept = slowly
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(error_of, itertools.repeat(driver), claims)) == [""] * 16


def test_prepare_outlasts_a_throttled_call_and_an_odd_claim_costs_only_itself(node, api):
    node.tree.plug()
    _, driver = start(node, api)
    good, odd = api.allocate("good", FIRST), api.allocate("odd", FIRST, request=None)
    waits = iter([0, 1])
    api.intercept = lambda _, path: next(waits, None) if "resourceclaims" in path else None
    answers = driver.prepare(odd, good)
    assert (answers[odd.uid].error, answers[good.uid].error) == ("KeyError: 'request'", "")


@pytest.mark.parametrize("fate", ["deleted", "replaced", "moved", "unreserved"])
def test_a_claim_whose_pod_is_gone_is_released(node, api, fate):
    node.tree.plug(), node.tree.plug()
    _, driver = start(node, api, "--allocation-check-period", "200ms")
    for name, device in ("old", FIRST), ("kept", SECOND):
        assert not error_of(driver, api.allocate(name, device))
    new = api.allocate("new", FIRST)
    assert "still held" in error_of(driver, new)
    key = "namespaces/team/resourceclaims/old"
    if fate == "deleted":
        del api.objects[key]
    elif fate == "replaced":
        api.objects[key]["metadata"]["uid"] = "another"
    elif fate == "moved":
        api.allocate("old", FIRST, pool="n2")
    else:
        api.objects[key]["status"]["reservedFor"] = None
    until(lambda: not error_of(driver, new), period=0.1)
    assert records(node) == ["kept-uid.json", "new-uid.json"]


def test_claims_are_released_under_throttling(node, api):
    node.tree.plug()
    _, driver = start(node, api, "--allocation-check-period", "100ms")
    for number in range(8):
        assert not error_of(driver, api.allocate(f"c{number}", FIRST, adminAccess=True))
    calls = itertools.count(1)
    api.intercept = lambda *_: 0 if next(calls) % 6 == 0 else None
    del api.objects["namespaces/team/resourceclaims/c0"]
    until(lambda: len(records(node)) == 7)


def test_a_claim_that_is_prepared_during_its_last_check_stays(node, api):
    node.tree.plug()
    _, driver = start(node, api, "--allocation-check-period", "100ms")
    claim, answer, looks = api.allocate("c", FIRST), api.answer, []
    assert not error_of(driver, claim)

    def unreserved_twice(method, path, query, body):
        status, reply = answer(method, path, query, body)
        if "resourceclaims" in path:
            looks.append(path)
            if len(looks) == 2:  # A pod comes while this answer is on its way.
                api.lock.release()
                assert not error_of(driver, claim)
                api.lock.acquire()
                return status, reply | {"status": {}}
        return status, reply | {"status": {}} if looks == [path] else reply

    api.answer = unreserved_twice
    until(lambda: len(looks) > 3)
    assert records(node) == ["c-uid.json"]


def test_a_claim_that_was_given_another_gpu_gets_that_one(node, api):
    node.tree.plug(), node.tree.plug()
    _, driver = start(node, api)
    assert not error_of(driver, api.allocate("c", FIRST))
    claim = api.allocate("c", SECOND)
    assert driver.prepare(claim)[claim.uid].devices[0]["device"] == SECOND
    assert not error_of(driver, api.allocate("other", FIRST))


def test_a_404_that_does_not_name_the_claim_releases_nothing(node, api):
    node.tree.plug()
    daemon, driver = start(node, api, "--allocation-check-period", "100ms")
    assert not error_of(driver, api.allocate("c", FIRST))
    answer = api.answer
    api.answer = lambda *call: (404, {"message": "?"}) if "claims" in call[1] else answer(*call)
    daemon.wait_for_log("cannot check the claims")
    assert records(node) == ["c-uid.json"]


def test_an_outage_releases_nothing(node, api):
    node.tree.plug()
    daemon, driver = start(node, api, "--allocation-check-period", "100ms")
    assert not error_of(driver, api.allocate("c", FIRST))
    api.down = True
    daemon.wait_for_log("cannot check the claims")
    api.down = False
    daemon.wait_for_log("can check the claims of gpu.intel.com again")
    assert records(node) == ["c-uid.json"]


def test_publishing_resumes_where_it_stopped(node, api):
    def pool(count):
        return {"name": "n1", "generation": 1 + (count > 8), "resourceSliceCount": count}

    def offer(count):
        group = f"{{count: {count}, paths: {{path: /dev/fuse}}}}"
        return node.configure(f"resources: {{name: gpu.intel.com/a, groups: {group}}}")

    node.touch("/dev/fuse")
    writes = itertools.count(1)
    api.intercept = lambda method, _: 0 if method != "GET" and next(writes) % 6 == 0 else None
    start(node, api, "--config", offer(450))
    until(lambda: [each["spec"]["pool"] for each in api.slices()] == [pool(8)] * 8)
    assert len(api.writes()) == 8
    node.touch("/dev/kvm")
    more = "{name: gpu.intel.com/b, groups: {count: 70, paths: {path: /dev/kvm}}}"
    node.configure(offer(450).read_text().replace("resources: ", f"resources: [{more}, ") + "]")
    until(lambda: [each["spec"]["pool"] for each in api.slices()] == [pool(9)] * 9)
    assert len(api.writes()) == 17


def test_retry_after_is_obeyed_by_every_caller(node, api):
    node.tree.plug()
    calls = []

    def throttle(_method, _path):
        calls.append(time.monotonic())
        return 2 if calls[-1] < calls[0] + 2 else None

    api.intercept = throttle
    start(node, api, "--node-labels", "a=b")
    until(api.slices)
    # Each of the three workers that call at the start may have been under way already.
    assert sum(at < calls[0] + 2 for at in calls) <= 3


def test_a_taint_keeps_its_time(node, api):
    gpus = [node.tree.plug(), node.tree.plug()]
    start(node, api, "--dra-evict")
    node.tree.unplug(gpus[0])
    (taint,) = until(lambda: devices(api).get(FIRST, {}).get("taints"))
    node.tree.unplug(gpus[1])
    (later,) = until(lambda: devices(api)[SECOND].get("taints"))
    assert devices(api)[FIRST]["taints"] == [taint]
    assert later["timeAdded"] != taint["timeAdded"]


def test_a_damaged_record_leaves_its_spec_for_as_long_as_that_is_right(node, api):
    gpu = node.tree.plug()
    daemon, driver = start(node, api)
    claim = api.allocate("c", FIRST)
    assert not error_of(driver, claim)
    daemon.stop(signal.SIGKILL)
    (record,), (spec,) = node.tree.root.glob("state/claims/*/*"), node.tree.root.glob("cdi/*")
    record.write_text(record.read_text()[:40])
    text = spec.read_text()

    _, driver = start(node, api)
    assert (records(node), spec.read_text()) == (["c-uid.json.damaged"], text)
    node.tree.unplug(gpu)
    node.tree.plug("0000:09:00.0")  # Another GPU gets the same nodes.
    until(lambda: not spec.exists())
    driver.unprepare(claim)
    assert records(node) == []


def test_a_spec_has_real_nodes_at_the_paths_that_the_pod_expects(node, api):
    node.touch("/dev/ttyUSB0", "/dev/snd/pcm0", "/dev/snd/more/seq", "/dev/serial/by-id/.keep")
    dev = node.tree.root / "dev"
    (dev / "serial/by-id/zigbee").symlink_to("../../ttyUSB0")
    (dev / "snd/link").symlink_to("pcm0")
    paths = "[{path: /dev/serial/by-id/z*}, {path: /dev/snd, mountPath: /dev/audio}]"
    _, driver = start(
        node, api, "--dra-driver", DRIVER, "--device", f"{{name: x, groups: {{paths: {paths}}}}}"
    )
    assert not error_of(driver, api.allocate("c", *until(lambda: devices(api))))
    (spec,) = node.tree.root.glob("cdi/*")
    nodes = json.loads(spec.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
    assert {each["path"]: each["hostPath"] for each in nodes} == {
        f"{dev}/serial/by-id/zigbee": f"{dev}/ttyUSB0",
        "/dev/audio/more/seq": f"{dev}/snd/more/seq",
        "/dev/audio/pcm0": f"{dev}/snd/pcm0",
    }


def test_a_rotated_token_is_used_before_the_old_one_is_refused(node, api):
    node.tree.plug()
    daemon, driver = start(node, api)
    daemon.wait_for_log("published")
    with api.lock:
        api.token = "two"
        api.token_file.write_text("two")
    assert not error_of(driver, api.allocate("c", FIRST))
    assert [path for path in api.refused if "resourceclaims" in path] == []


# From 3.13 on, Python makes its default contexts like this.
STRICT_TLS = """
import ssl
from fastdp.cli import main
default = ssl.create_default_context
def strict(*arguments, **options):
    context = default(*arguments, **options)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context
ssl.create_default_context = strict
main()
"""


@pytest.mark.parametrize("trusted", ["ours", "other"])
def test_a_ca_without_key_identifiers_works_and_is_still_checked(node, api, tmp_path, trusted):
    ours, _ = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "other")
    api.use_tls(serving(ours), tmp_path / trusted / "ca.crt")
    node.tree.plug()
    node.command = [sys.executable, "-c", STRICT_TLS]
    daemon, _ = start(node, api)
    daemon.wait_for_log("published 1 devices" if trusted == "ours" else "CERTIFICATE_VERIFY_FAILED")
