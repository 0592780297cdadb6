"""MPS with NVIDIA's real control daemon, and the stand-in for NVML. No CUDA program runs."""

import json
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from fastdp.testing import Refused

import mps_daemons
from fakes import opaque
from harness import FASTDP, healthy, listed, run, until
from mig_node import DRIVER, DYNAMIC, name
from mps_daemons import EXCLUSIVE, limits
from nvidia_node import GPU, SERVE, VERSION
from pods import PodKubelet

PIPE = "/tmp/nvidia-mps"
SHARES = "--share-mode", "--enforce=mps"


@pytest.fixture
def kubelet():
    with PodKubelet() as kubelet:
        yield kubelet


@pytest.fixture
def root(monkeypatch):
    """It is short, since a socket's path must be. Its mounts end with our mount namespace."""
    monkeypatch.setenv("MPS_ROOT", root := tempfile.mkdtemp(prefix="mps", dir="/run"))
    return Path(root)


@pytest.fixture
def driver(mig, root):
    mps_daemons.install(mig.nvidia.root)
    return mig.nvidia


@pytest.fixture
def tend(node, driver):
    def start():
        process = node.spawn([*FASTDP, "mps", *node.flags(), "--host-root", driver.root])
        process.wait_for_log("running the MPS control daemons")
        return process

    return start


def config(node, key="mps", replicas=4, **more):
    entry = {"name": "nvidia.com/gpu", "replicas": replicas} | more.pop("entry", {})
    return node.configure(json.dumps({"sharing": {key: {"resources": [entry], **more}}}))


def serve(node, driver, *flags, **settings):
    path = config(node, **settings)
    return node.start(*SERVE, "--host-root", driver.root, "--config-file", path, *flags)


def shares(gpu, replicas=4):
    return [f"{gpu.uuid}::{number}" for number in range(replicas)]


def start_container(node, *ids, resource=GPU, pod="pod"):
    """Returns the host's path of each mount."""
    node.kubelet.run(pod, resource, *ids)
    reply = node.kubelet.start_container(pod)
    return {each.container_path: each.host_path for each in reply.mounts}


def enforced(node):
    devices = json.loads(run("status", "--json", *node.flags()).stdout)["devices"]
    return [(p["enforced_by"], p["enforcement_notes"]) for d in devices for p in d["pods"]]


def test_nvidias_config_gives_nvidias_names_labels_and_limits(node, driver, tend, api):
    shared, whole, resource = driver.plug(), driver.plug(), f"{GPU}.shared"
    tend()
    serve(node, driver, *api.flags, "--node-labels=", renameByDefault=True, entry={"devices": [0]})
    node.kubelet.wait_for(resource, healthy(*shares(shared)))
    node.kubelet.wait_for(GPU, healthy(whole.uuid))

    mounts = start_container(node, shares(shared)[0], resource=resource)
    assert limits(mounts[PIPE]) == ["25.0", "19G"]
    assert [driver.mode(each, "compute") for each in (shared, whole)] == [EXCLUSIVE, 0]
    daemon = mps_daemons.process(mounts[PIPE])
    assert daemon.environ()["CUDA_VISIBLE_DEVICES"] == shared.uuid
    assert os.path.ismount(mounts["/dev/shm"])
    assert os.path.samefile(f"/proc/{daemon.pid}/root/dev/shm", mounts["/dev/shm"])
    assert start_container(node, whole.uuid, pod="other") == {}
    node.kubelet.end("other")
    with pytest.raises(Refused, match="failRequestsGreaterThanOne allows one"):
        node.kubelet.allocate(resource, shares(shared)[1:3])

    labels = until(lambda: api.node["metadata"].get("labels"))
    keys = "mps.capable", "gpu.sharing-strategy", "gpu.replicas"
    assert [labels[f"nvidia.com/{key}"] for key in keys] == ["true", "mps", "4"]
    note = "each process may use 25% of the threads and 20389 MiB"
    until(lambda: enforced(node) == [(["mps"], [note])])


def test_a_containers_shares_are_of_one_gpu(node, driver, tend):
    first, second = (shares(driver.plug()) for _ in range(2))
    tend(), serve(node, driver, failRequestsGreaterThanOne=False)
    node.kubelet.wait_for(GPU, healthy(*first, *second))
    assert len({each[:40] for each in node.kubelet.prefer(GPU, 2)}) == 1
    assert PIPE in start_container(node, *first[:2])
    with pytest.raises(Refused, match="MPS can give a container only one"):
        node.kubelet.allocate(GPU, [first[2], second[0]])


def test_the_daemon_outlives_fastdp_and_comes_back_if_it_dies(node, driver, tend):
    ids, tender = shares(gpu := driver.plug()), tend()
    fastdp = serve(node, driver)
    node.kubelet.wait_for(GPU, healthy(*ids))
    pipe = start_container(node, ids[0])[PIPE]
    daemon, folder = mps_daemons.process(pipe), os.stat(pipe)
    for number in signal.SIGKILL, signal.SIGTERM:
        fastdp.stop(number)
        (fastdp := serve(node, driver)).wait_for_log("the kubelet is listening")
        until(lambda: enforced(node)[0][0] == ["mps"])
        assert mps_daemons.process(pipe) == daemon

    # A client with root's rights leaves a trap for the next daemon.
    (bait := node.touch("/bait")).write_text("the node's own")
    Path(pipe, "log").unlink(), Path(pipe, "log").symlink_to(bait)
    daemon.kill()
    fastdp.wait_for_log("its MPS control daemon has ended (-9)")
    until(lambda: limits(pipe) == ["25.0", "19G"])
    node.kubelet.wait_for(GPU, healthy(*ids))
    assert (bait.read_text(), Path(pipe, "log").is_fifo()) == ("the node's own", True)

    for number, mode in (signal.SIGKILL, EXCLUSIVE), (signal.SIGTERM, 0):
        tender.stop(number)
        node.kubelet.wait_for(GPU, listed({each: each == ids[0] for each in ids}))
        assert (limits(pipe), driver.mode(gpu, "compute")) == (None, mode)
        assert enforced(node) == [([], ["its MPS control daemon is down"])]
        with pytest.raises(Refused, match="`fastdp mps` does not run on this node"):
            node.kubelet.start_container("pod")
        tender = tend()
        node.kubelet.wait_for(GPU, healthy(*ids))
        node.kubelet.start_container("pod")
    assert os.path.samestat(os.stat(pipe), folder)  # Running containers still have it.


def test_going_to_and_from_mps_needs_no_drain(node, driver, tend, root):
    held, free = driver.plug(), driver.plug()
    with driver.editing() as lines:
        lines.append(f"compute {free.uuid} 2")  # Whatever it was, it comes back.
    tend(), serve(node, driver, "--allocation-check-period=0.2s", key="timeSlicing")
    node.kubelet.wait_for(GPU, healthy(*shares(held), *shares(free)))
    start_container(node, own := shares(held)[0])

    config(node)  # The IDs are the same, and their worth is not.
    node.kubelet.wait_for(GPU, healthy(own, *shares(free)))
    until(lambda: driver.mode(free, "compute") == EXCLUSIVE)
    node.kubelet.start_container("pod")
    assert driver.mode(held, "compute") == 0
    node.kubelet.end("pod")
    node.kubelet.wait_for(GPU, healthy(*shares(held), *shares(free)))
    pipe = start_container(node, own)[PIPE]
    daemon = mps_daemons.process(pipe)

    config(node, replicas=2)
    node.kubelet.wait_for(GPU, healthy(own, *shares(free, 2)))
    assert limits(start_container(node, shares(free)[0], pod="half")[PIPE]) == ["50.0", "39G"]
    node.kubelet.end("half")
    node.configure("version: v1")
    node.kubelet.wait_for(GPU, healthy(own, free.uuid))
    start_container(node, free.uuid, pod="whole")
    assert [driver.mode(each, "compute") for each in (held, free)] == [EXCLUSIVE, 2]
    node.kubelet.start_container("pod")
    assert mps_daemons.process(pipe) == daemon

    node.kubelet.end("pod")
    node.kubelet.wait_for(GPU, healthy(held.uuid, free.uuid))
    start_container(node, held.uuid)
    assert (driver.mode(held, "compute"), daemon.is_running()) == (0, False)
    until(lambda: not [*root.iterdir(), *node.tree.root.glob("state/mps-v1/*/*")])


def test_the_mode_is_restored_even_if_fastdp_mps_was_killed(node, driver, tend):
    gpu, tender = driver.plug(), tend()
    fastdp = serve(node, driver)
    until(lambda: driver.mode(gpu, "compute") == EXCLUSIVE)
    tender.stop(signal.SIGKILL), fastdp.stop(signal.SIGKILL)
    node.start(*SERVE, "--host-root", driver.root)
    until(lambda: driver.mode(gpu, "compute") == 0)
    node.kubelet.wait_for(GPU, healthy(gpu.uuid))


def test_a_free_gpu_that_has_failed_lets_go_for_its_reset(node, driver, tend):
    gpu = driver.plug()
    tend(), serve(node, driver)
    until(lambda: driver.mode(gpu, "compute") == EXCLUSIVE)
    driver.change(gpu, recovery=1)
    until(lambda: driver.mode(gpu, "compute") == 0)
    driver.change(gpu, recovery=0)
    until(lambda: driver.mode(gpu, "compute") == EXCLUSIVE)


def test_a_driver_without_the_program_says_so(node, driver, tend):
    gpu = driver.plug()
    (driver.root / "usr/bin/nvidia-cuda-mps-control").unlink()
    tend(), serve(node, driver).wait_for_log("the driver at / has no nvidia-cuda-mps-control")
    node.kubelet.wait_for(GPU, listed(dict.fromkeys(shares(gpu), False)))
    mps_daemons.install(driver.root)
    node.kubelet.wait_for(GPU, healthy(*shares(gpu)))


def claim(api, claim_name, *gpus, config=None, **consumed):
    share = {"shareID": claim_name, "consumedCapacity": consumed} if consumed else {}
    made = api.allocate(claim_name, *map(name, gpus), driver=DRIVER, **share)
    status = api.objects[f"namespaces/team/resourceclaims/{claim_name}"]["status"]
    allocation, status["reservedFor"][0]["uid"] = status["allocation"], f"pod-{claim_name}"
    if config is not None:
        allocation["devices"]["config"] = [opaque(sharing={"strategy": "MPS", "mpsConfig": config})]
    return made


def client_limits(got):
    keys = "ACTIVE_THREAD_PERCENTAGE", "PINNED_DEVICE_MEM_LIMIT"
    return [got.env.get(f"CUDA_MPS_{key}") for key in keys]


def test_a_claims_share_becomes_its_limits(mig, node, api, driver, tend):
    gpu, other, tender = driver.plug(), driver.plug(), tend()
    mig.start(*SHARES, "--enforce=limit")  # That is for other vendors' GPUs.
    claims = [
        claim(api, "both", gpu, millicores="300", memory="3Gi"),
        claim(api, "compute", gpu, millicores="250", memory="0"),
        claim(api, "two", gpu, gpu, millicores="100", config={"defaultActiveThreadPercentage": 15}),
    ]
    got = list(map(mig.container, claims))
    assert list(map(client_limits, got)) == [
        ["30", "0=3072M"],
        ["25", "0=20389M"],
        ["15", "0=16311M"],
    ]
    (pipe,) = {each.mounts[PIPE] for each in got}
    assert (limits(pipe), driver.mode(gpu, "compute")) == (["100.0"], EXCLUSIVE)
    whole = claim(api, "whole", other, millicores="1k")
    assert PIPE not in mig.container(whole).mounts
    mig.unprepare(whole)
    spread = claim(api, "spread", gpu, other, millicores="100")
    assert "must be of one GPU" in mig.plugin.prepare(spread)[spread.uid].error
    node.kubelet.run_claim("both", claims[0], DRIVER)
    note = "each process may use 30% of the threads and 3072 MiB"
    until(lambda: enforced(node) == [(["mps"], [note])])

    # One container cannot reach the daemons of two GPUs.
    both, more = node.kubelet.pods["both"].claims, claim(api, "more", other, millicores="100")
    both += node.kubelet.run_claim("more", more, DRIVER).claims
    until(lambda: "several MPS daemons, and can reach only one" in str(enforced(node)))
    both.pop(), node.kubelet.end("more")

    # With no daemon, a container that restarted would have no limits.
    tender.stop(signal.SIGKILL)
    until(lambda: "taints" in api.devices()[name(gpu)])
    until(lambda: not list(node.tree.root.glob("cdi/*-uid.json")))
    tend()
    until(lambda: len(list(node.tree.root.glob("cdi/*-uid.json"))) == 3)
    until(lambda: "taints" not in api.devices()[name(gpu)])

    mig.unprepare(*claims[1:])
    assert limits(pipe)
    node.kubelet.end("both")
    mig.container(claim(api, "next", gpu, millicores="1k"))
    assert (limits(pipe), driver.mode(gpu, "compute")) == (None, 0)


def test_shares_with_and_without_mps_never_meet(mig, api, driver, tend):
    gpu = driver.plug()
    tend()
    for before, after in (SHARES[:1], SHARES), (SHARES, SHARES[:1]):
        mig.start(*before)
        old = mig.container(first := claim(api, "old", gpu, millicores="300"))
        mig.daemon.stop()
        mig.start(*after)
        second = claim(api, "new", gpu, millicores="300")
        assert "withheld" in mig.plugin.prepare(second)[second.uid].error
        assert client_limits(mig.container(first)) == client_limits(old)
        mig.unprepare(first)
        mig.offers(bool)
        assert (PIPE in mig.container(second).mounts) == (after == SHARES)
        assert driver.mode(gpu, "compute") == EXCLUSIVE * (after == SHARES)
        mig.unprepare(second)
        mig.daemon.stop()


@pytest.mark.parametrize("flags", [[], [DYNAMIC]], ids=["plain", "dynamic"])
def test_nvidias_gpu_config(mig, api, driver, tend, flags):
    gpus = [driver.plug() for _ in range(3)]
    tend(), mig.start(*flags)
    config = {
        "defaultActiveThreadPercentage": 50,
        "defaultPinnedDeviceMemoryLimit": "10Gi",
        "defaultPerDevicePinnedMemoryLimit": {"1": "900Mi", gpus[2].uuid: "2Gi"},
    }
    pipe = mig.container(made := claim(api, "c", *gpus, config=config)).mounts[PIPE]
    assert limits(pipe, 3) == ["50.0", "10G", "900M", "2G"]
    assert {driver.mode(each, "compute") for each in gpus} == {EXCLUSIVE}
    mig.unprepare(made)
    if flags:
        mig.prepare("slice", name(gpus[0], "1g.10gb", 6))
    else:
        mig.container(claim(api, "plain", gpus[0]))
    assert (limits(pipe), {driver.mode(each, "compute") for each in gpus}) == (None, {0})


def test_a_daemon_that_does_not_start_fails_the_claim_and_leaves_nothing(
    mig, api, driver, tend, root
):
    gpu = driver.plug()
    tend(), mig.start()
    made = claim(api, "c", gpu, config={"multiUser": True})  # This release of NVIDIA's lacks it.
    assert "nvidia-cuda-mps-control exits (1)" in mig.plugin.prepare(made)[made.uid].error
    mig.offers(lambda _: "taints" not in api.devices()[name(gpu)])
    until(lambda: not list(root.iterdir()))
    assert driver.mode(gpu, "compute") == 0


def test_a_slow_start_holds_up_no_other_claim_and_hides_no_death(mig, api, driver, tend, node):
    shared, late, plain = (driver.plug() for _ in range(3))
    tender, fastdp = tend(), mig.start(*SHARES)
    pipe = mig.container(claim(api, "shared", shared, millicores="300")).mounts[PIPE]
    mig.container(other := claim(api, "plain", plain, millicores="1k"))
    driver.load(f"{VERSION} hung")  # Only a new process of NVML waits.
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(mig.container, claim(api, "late", late, millicores="300"))
        until(lambda: len(psutil.Process(tender.pid).children()) == 2)
        mig.unprepare(other)
        mps_daemons.process(pipe).kill()
        fastdp.wait_for_log("its MPS control daemon has ended")
        assert not waiting.done()
        driver.load(VERSION)
        assert PIPE in waiting.result().mounts


def test_a_lost_gpu_does_not_keep_its_partner_in_mps(mig, api, driver, tend):
    lost, sound = driver.plug(), driver.plug()
    tend(), mig.start()
    mig.container(made := claim(api, "c", lost, sound, config={}))
    driver.change(lost, state="lost")
    mig.unprepare(made)
    mig.container(claim(api, "next", sound))
    assert [driver.mode(each, "compute") for each in (lost, sound)] == [EXCLUSIVE, 0]
    driver.change(lost, state="ok")
    until(lambda: driver.mode(lost, "compute") == 0)


def test_a_new_driver_gets_a_new_daemon(node, driver, tend):
    ids, tender = shares(gpu := driver.plug()), tend()
    serve(node, driver)
    node.kubelet.wait_for(GPU, healthy(*ids))
    pipe = start_container(node, ids[0])[PIPE]
    driver.forget(), driver.install(version="590.1"), driver.load("590.1"), driver.bind(gpu)
    tender.wait_for_log("started", count=2)
    assert (limits(pipe), driver.mode(gpu, "compute")) == (["25.0", "19G"], EXCLUSIVE)
    assert Path(pipe, "../driver/libcuda.so.1").resolve().name == "libcuda.so.590.1"
