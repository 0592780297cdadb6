"""An NVML that hangs, crashes, is missing or is upgraded, and letting go of it."""

import signal

import psutil
import pytest

from harness import I915, Queried, fetch, free_port, healthy, listed, refusal, run, until
from nvidia_node import GPU, SERVE, VERSION, injected, only, serve


@pytest.fixture
def gpus(nvidia):
    return [nvidia.plug(), nvidia.plug()]


def holders(daemon):
    """The processes that have the library loaded."""
    return psutil.Process(daemon.pid).children()


def test_a_hung_call_costs_only_its_gpu(node, nvidia, gpus):
    nvidia.install("-DOLD_DRIVER")
    gpus.append(nvidia.plug())
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="hung")
    gpus[1].node.unlink()
    only(node, gpus[2])
    daemon.wait_for_log("NVML cannot reach it: no answer within 5 s")
    nvidia.xid(gpus[2], 48)
    only(node)
    nvidia.change(gpus[0], state="ok")
    only(node, gpus[0])


def test_a_gpu_that_is_lost_at_the_start_is_offered_once_it_answers(node, nvidia, gpus):
    nvidia.change(gpus[0], state="lost")
    daemon = serve(node, gpus[1:])
    daemon.wait_for_log("NVML cannot read the GPU of index 0: GPU is lost")
    nvidia.change(gpus[0], state="ok")
    only(node, *gpus)


def test_a_missing_library_or_driver_gets_one_line(node, nvidia):
    nvidia.load(None)
    assert refusal(*node.flags(), *SERVE) == "fastdp: cannot use NVML: Driver Not Loaded"
    (nvidia.folder / "libnvidia-ml.so.1").write_text("not a library")
    line = refusal(*node.flags(), *SERVE, "--nvidia-driver-root=/opt/typo")
    assert "cannot load libnvidia-ml.so.1: it is not below /opt/typo" in line


def test_a_lost_gpu_does_not_stop_the_polls_of_the_others(node, nvidia, gpus):
    gpus.append(nvidia.plug())
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="lost")
    only(node, *gpus[1:])
    nvidia.change(gpus[1], recovery=1)
    daemon.wait_for_log("the driver asks for a reset of the GPU")
    only(node, gpus[2])
    assert daemon.log.count("NVML cannot reach it") == 1


@pytest.mark.parametrize("define", ["-DNO_REGISTER", "-DREGISTER_FAILS"])
def test_a_gpu_whose_xids_cannot_be_heard_is_still_offered(node, nvidia, gpus, define):
    nvidia.install(define)
    serve(node, gpus).wait_for_log(f"cannot hear the XIDs of {gpus[0].uuid}")
    nvidia.change(gpus[0], state="lost")
    only(node, gpus[1])


def test_a_late_driver_and_a_late_gpu(node, nvidia, gpus):
    library = (nvidia.folder / "libnvidia-ml.so.1").rename(nvidia.folder / "elsewhere")
    nvidia.load(None)
    node.tree.plug()
    daemon = node.start(*SERVE, "--resource", I915)
    daemon.wait_for_log("cannot load libnvidia-ml.so.1")
    node.kubelet.wait_for(I915, healthy("card0-0"))
    library.rename(nvidia.folder / "libnvidia-ml.so.1")
    daemon.wait_for_log("Driver Not Loaded")
    nvidia.load(VERSION)
    only(node, *gpus)
    only(node, *gpus, nvidia.plug())
    assert daemon.log.count("cannot load libnvidia-ml.so.1") == 1


def test_a_call_that_never_returns_is_left_behind(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="locked")
    only(node, gpus[1])
    nvidia.change(gpus[0], state="ok")
    only(node, *gpus)
    until(lambda: len(holders(daemon)) == 1)
    assert all(gpus[1].uuid in each.healthy for each in node.kubelet.lists(GPU))


def test_other_gpus_do_not_wait_for_a_start_that_hangs(node, nvidia, gpus):
    nvidia.load(f"{VERSION} hung")
    node.tree.plug()
    daemon = node.start(*SERVE, "--resource", I915, "--probe-port", port := free_port())
    node.kubelet.wait_for(I915, healthy("card0-0"))
    assert "NVML does not answer" not in daemon.log
    until(lambda: "nvidia: starting" in fetch(port, "/readyz")[1])
    assert fetch(port, "/readyz")[0] == 503
    nvidia.load(VERSION)
    only(node, *gpus)
    until(lambda: fetch(port, "/readyz")[0] == 200)


def test_an_update_of_a_mixed_node_never_lists_no_gpus(node, nvidia, gpus, pod_resources):
    node.tree.plug()
    pod_resources.hold("job", GPU, gpus[0].uuid)
    old = serve(node, gpus, "--resource", I915)
    until(lambda: "team/job" in run("status", *node.flags()).stdout)
    nvidia.change(gpus[1], state="slow")
    Queried(node, *SERVE, "--resource", I915)
    old.stop()
    only(node, *gpus)
    assert all(len(each.healthy) == 2 for each in node.kubelet.lists(GPU))


@pytest.mark.parametrize("loss", ["node", "xid", "poll"])
def test_a_loss_is_reported_while_a_second_start_hangs(node, nvidia, gpus, loss):
    daemon = serve(node, gpus)
    nvidia.load(f"{VERSION} hung")
    late = nvidia.plug()
    until(lambda: len(holders(daemon)) == 2)
    {
        "node": gpus[0].node.unlink,
        "xid": lambda: nvidia.xid(gpus[0], 79),
        "poll": lambda: nvidia.change(gpus[0], state="lost"),
    }[loss]()
    only(node, gpus[1])
    nvidia.load(VERSION)
    only(node, gpus[1], late)


def test_a_rebind_during_a_hung_call(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="hung")
    only(node, gpus[1])
    nvidia.bind(gpus[1])
    only(node, gpus[1], late := nvidia.plug())
    nvidia.change(gpus[0], state="ok")
    only(node, *gpus, late)
    assert daemon.popen.poll() is None


@pytest.mark.parametrize("where", ["call", "start"])
def test_a_crash_pauses_only_nvidias_gpus(node, nvidia, gpus, where):
    node.tree.plug()
    daemon = serve(node, gpus, "--resource", I915)
    if where == "call":
        nvidia.change(gpus[0], state="crash")
    else:
        nvidia.load(f"{VERSION} crash")
        holders(daemon)[0].kill()
    only(node)
    daemon.wait_for_log("NVML crashed (Segmentation fault)")
    nvidia.change(gpus[0], state="ok"), nvidia.load(VERSION)
    only(node, *gpus)
    nvidia.xid(gpus[0], 79)
    only(node, gpus[1])
    assert [each.healthy for each in node.kubelet.lists(I915)] == [["card0-0"]]


@pytest.mark.parametrize("first", ["files", "module"])
def test_an_upgrade_pauses_only_nvidias_gpus_and_renews_the_spec(node, nvidia, gpus, first):
    node.tree.plug()
    daemon = serve(node, gpus, "--resource", I915, "--nvidia-driver-root", nvidia.root)
    names, (old,) = node.kubelet.allocate(GPU, [gpus[0].uuid]).cdi_devices, holders(daemon)
    steps = [lambda: nvidia.install(version="590.44"), lambda: nvidia.load("590.44")]
    steps.pop(first == "module")()
    only(node)
    daemon.wait_for_log("have different versions")
    node.kubelet.wait_for(GPU, listed({gpu.uuid: False for gpu in gpus}))
    until(lambda: not old.is_running())  # Otherwise the old module could not be unloaded.
    steps.pop()()
    only(node, *gpus)
    assert injected(node, names).mounts["/usr/lib64/libcuda.so.1"].endswith("libcuda.so.590.44")
    assert [each.healthy for each in node.kubelet.lists(I915)] == [["card0-0"]]


def test_it_lets_go_of_the_driver_for_a_reset(node, nvidia, gpus):
    def command(verb):
        result = run(verb, *node.flags())
        return result.returncode, result.stdout + result.stderr

    assert "no running daemon" in command("pause")[1]
    daemon = serve(node, gpus, "--health-period=10m", "--health-hold-down=0")
    assert command("resume") == (1, "fastdp: nothing is paused\n")
    nvidia.change(gpus[0], recovery=1), nvidia.xid(gpus[0], 95)
    daemon.wait_for_log("wanted a reset")
    assert command("pause")[0] == 0
    assert not holders(daemon)
    only(node)
    assert "paused by `fastdp pause`" in command("status")[1]
    nvidia.change(gpus[0], recovery=0)
    assert not holders(daemon)
    assert command("resume")[0] == 0
    only(node, *gpus)


def test_pause_does_not_succeed_where_there_is_no_driver(node):
    node.tree.plug()
    node.start("--auto").wait_for_log("is listening")
    assert refusal("pause", *node.flags()) == "fastdp: no daemon here has NVIDIA's driver open"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_librarys_process_ends_with_the_daemon(node, nvidia, gpus, number):
    daemon = serve(node, gpus)
    (child,) = holders(daemon)
    nvidia.change(gpus[0], state="locked")
    daemon.stop(number)

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert until(has_ended)


def test_a_slow_start_is_no_failure(node, nvidia, gpus):
    nvidia.load(f"{VERSION} hung")
    node.start(*SERVE).wait_for_log("NVML does not answer")
    nvidia.load(VERSION)
    only(node, *gpus)


def test_a_gpu_that_hangs_is_still_heard_when_its_process_is_replaced(node, nvidia, gpus):
    daemon = serve(node, gpus)
    nvidia.change(gpus[0], state="hung")
    only(node, gpus[1], late := nvidia.plug())
    nvidia.xid(gpus[0], 119)
    daemon.wait_for_log("XID 119")
    nvidia.change(gpus[0], state="ok")
    until(lambda: len(holders(daemon)) == 1)
    only(node, gpus[1], late)


@pytest.mark.parametrize("driver", ["gpu.intel.com", "example.com"])
def test_no_slice_lacks_the_gpus_that_nvml_is_still_finding(node, nvidia, gpus, api, driver):
    node.tree.plug(), nvidia.change(gpus[0], state="slow")
    Queried(node, "--auto", "--dra", f"--dra-driver={driver}", *api.flags)
    written = [body["spec"] for _, path, body in api.writes() if "resourceslices" in path]
    expected = [1, 2] if driver == "gpu.intel.com" else [3]
    assert sorted(len(each["devices"]) for each in written) == expected
