"""MIG on demand with the real scheduler, and MPS with NVIDIA's real control daemon."""

import json
import os
from pathlib import Path

import pytest

import claims
import mps_daemons
from nvidia_lab import create_pod, request, run_pod
from nvidia_node import CAPS_MAJOR, GPU

ON = {"enabled": True}


@pytest.fixture
def driver(install_driver):
    driver = install_driver("/run/nvidia/driver")
    driver.show_capabilities()
    return driver


def sliced(profile, **more):
    return [request("gpu", f"a.profile == '{profile}'", "mig.nvidia.com", **more)]


def wait_until_running(cluster, *names):
    def phases():
        pods = cluster.get("pods")["items"]
        return {each["metadata"]["name"]: each["status"]["phase"] for each in pods}

    cluster.until(lambda: dict.fromkeys(names, "Running").items() <= phases().items())


def test_slices_and_a_whole_gpu_take_turns(cluster, driver):
    gpu, small = driver.plug(), [f"small{number}" for number in range(7)]
    cluster.install(nvidia=ON | {"migStrategy": "dynamic"}, dra=ON | {"shareMode": True})
    for name in small:
        create_pod(cluster, name, requests=sliced("1g.10gb"))
    wait_until_running(cluster, *small)
    assert driver.instances(gpu).keys() == {("1g.10gb", start) for start in range(7)}
    opens = "for n in /dev/nvidia-caps/*; do stat -c '%Hr %Lr' $n; cat $n; done"
    seen = [cluster.sh(name, opens) for name in small]
    assert {tuple(each.splitlines()[::2]) for each in seen} == {
        tuple(f"{CAPS_MAJOR} {minor}" for minor in driver.caps(gpu, gi)) for gi in range(7, 14)
    }
    assert "not permitted" not in "".join(seen)  # They may be opened, and have no driver here.
    status = json.loads(cluster.in_plugin("fastdp", "status", "--json"))
    assert [pod["enforced_by"] for d in status["devices"] for pod in d["pods"]] == [["mig"]] * 7

    # On 1.34, this way to ask for memory needs the padding. Only one slice can have the engines.
    memory = {"capacity": {"requests": {"memory": "30Gi"}}}
    create_pod(cluster, "three", requests=[request("gpu", "true", "mig.nvidia.com", **memory)])
    create_pod(cluster, "four", requests=sliced("4g.40gb"))
    create_pod(cluster, "many", requests=sliced("1g.10gb+me", count=2))
    cluster.until(lambda: all(claims.unschedulable(cluster, n) for n in ("three", "four", "many")))
    cluster.kubectl("delete", "pods", *small)
    wait_until_running(cluster, "three", "four")
    assert driver.instances(gpu).keys() == {("3g.40gb", 4), ("4g.40gb", 0)}

    create_pod(cluster, "whole", requests=[request("gpu", "true")])
    cluster.until(lambda: claims.unschedulable(cluster, "whole"))
    cluster.kubectl("delete", "pods", "three", "four")
    wait_until_running(cluster, "whole")
    assert (driver.mode(gpu), driver.instances(gpu)) == (0, {})
    assert (
        cluster.sh("whole", "echo /dev/nvidia[0-9]* /dev/nvidia-c*")
        == "/dev/nvidia1 /dev/nvidia-c*"
    )
    assert cluster.plugin_log().count("published") == 1
    assert "panic" not in Path(os.environ["LAB_LOGS"], "kube-scheduler.log").read_text()

    everything = {"deviceClassName": "mig.nvidia.com", "allocationMode": "All"}
    for asked in {"exactly": everything}, {"firstAvailable": [{"name": "all", **everything}]}:
        with pytest.raises(AssertionError, match="All can crash the scheduler"):
            create_pod(cluster, "all", requests=[{"name": "gpu", **asked}])


def test_a_request_that_reaches_a_gpu_without_mig_crashes_no_scheduler(cluster, driver):
    driver.plug(), driver.change(driver.plug("NVIDIA L4"), mig=-1)
    cluster.install(nvidia=ON | {"migStrategy": "dynamic"}, dra=ON)
    # A request that fails has tried every order of the pools.
    create_pod(cluster, "three", requests=[request("gpu", "true", count=3)])
    cluster.until(lambda: claims.unschedulable(cluster, "three"))
    assert "panic" not in Path(os.environ["LAB_LOGS"], "kube-scheduler.log").read_text()


def test_the_chart_runs_mps_and_an_upgrade_leaves_it_alone(cluster, driver):
    def control_daemon():
        (pipe,) = Path("/run/nvidia/mps").glob("*/pipe")
        return mps_daemons.process(pipe)

    gpu, fast = driver.plug(), ["--health-period=200ms"]
    config = "sharing:\n  mps:\n    resources: [{name: nvidia.com/gpu, replicas: 2}]"
    cluster.install(nvidia=ON | {"config": config}, args=fast, preflight=ON)
    cluster.wait_for(2, resource=GPU)
    run_pod(cluster, "pod", limits={GPU: 1})
    ask = "echo get_default_active_thread_percentage | nvidia-cuda-mps-control"
    assert cluster.sh("pod", f"touch /dev/shm/shared; {ask}") == "50.0"
    daemon = control_daemon()
    assert Path(f"/proc/{daemon.pid}/root/dev/shm/shared").exists()
    assert Path(f"/proc/{daemon.pid}/root/dev/nvidia-uvm").is_symlink()

    cluster.install(nvidia=ON, podLabels={"new": "label"})
    assert (control_daemon(), cluster.sh("pod", ask)) == (daemon, "50.0")
    assert cluster.undisturbed("pod")
    cluster.kubectl("delete", "pod", "pod")
    cluster.wait_for(1, capacity=1, resource=GPU)
    cluster.until(lambda: driver.mode(gpu, "compute") == 0 and not daemon.is_running())
    cluster.until(lambda: not list(Path("/run/nvidia/mps").iterdir()))

    cluster.install(nvidia=ON | {"config": config}, podLabels={"new": "label"})
    (shm,) = cluster.until(
        lambda: [*filter(os.path.ismount, Path("/run/nvidia/mps").glob("*/shm"))]
    )
    cluster.wait_for(2, resource=GPU)
    cluster.fastdp("uninstall", "-n", "kube-system")
    assert not shm.parent.exists()
    assert driver.mode(gpu, "compute") == 0
