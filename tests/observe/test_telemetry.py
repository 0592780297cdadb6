"""--telemetry: each vendor's sensors under one set of names, and the GPUs that are held in vain."""

import json
import os
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import I915, Queried, healthy, run, until
from nvidia_node import GPU, SERVE
from sensors import AMD, QUICKLY, gpu_metrics, put, radeon

IDLE = *QUICKLY, "--idle-after=200ms"


def readings(queried, address):
    """Each series of the GPU, by its name and the value of its one further label."""
    families = text_string_to_metric_families(queried.get("/metrics"))
    found = {}
    for name, labels, value, *_ in (sample for each in families for sample in each.samples):
        rest = [v for key, v in labels.items() if key not in ("device", "address")]
        if name.startswith("fastdp_gpu_") and labels["address"] == address and len(rest) < 2:
            found[" ".join([name.removeprefix("fastdp_gpu_"), *rest])] = value
    return found


def idlers(queried):
    gpus = queried.get("/usage")
    return sorted(each["pod"] for gpu in json.loads(gpus)["gpus"] for each in gpu["idle"])


def after_readings(queried, clock):
    """Waits until `clock`, a GPU that is held and unused, has been idle for a while more."""

    def seconds():
        return sum(queried.metric("gpu_idle_seconds", address=clock.address))

    until(lambda: seconds() > 0)
    start = seconds()
    until(lambda: seconds() > start + 0.5)


def test_amdgpu(node):
    gpu = radeon(node.tree, busy=80)
    queried = Queried(node, "--resource", AMD, *QUICKLY)
    assert until(lambda: readings(queried, gpu.address)) == {
        "suspended": 0,
        "utilization_ratio": 0.8,
        "engine_utilization_ratio memory": 0.4,
        "engine_utilization_ratio video": 0,
        "memory_used_bytes": 3 << 30,
        "memory_total_bytes": 24 << 30,
        "temperature_celsius gpu": 61,
        "temperature_celsius memory": 70,
        "power_watts": 212,
        "clock_hertz graphics": 2304e6,
        "clock_hertz memory": 1249e6,
        "throttled power": 0,
        "throttled thermal": 1,
        "memory_errors_total corrected": 7,
        "memory_errors_total uncorrected": 3,
    }
    assert queried.metric("gpu_info", vendor="amd", index="0", device="card0") == [1]


def test_what_a_driver_stops_reporting_or_garbles_is_absent(node):
    gpu = radeon(node.tree)
    queried = Queried(node, "--resource", AMD, *QUICKLY)
    until(lambda: readings(queried, gpu.address))
    put(gpu, gpu_busy_percent=65535, mem_busy_percent=None, vcn_busy_percent="")
    put(gpu, ras__umc_err_count="Query currently inaccessible", mem_info_vram_used=b"\xff\0")
    put(gpu, gpu_metrics=gpu_metrics(1, version=(1, 5)))
    (gpu.sysfs / "hwmon").rename(gpu.sysfs / "gone")
    until(lambda: readings(queried, gpu.address).keys() == {"suspended", "memory_total_bytes"})


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_intel(node, driver):
    gpu = node.tree.plug(driver=driver)
    if driver == "i915":
        rests = "drm__card0__gt__gt0__rc6_residency_ms", "drm__card0__gt__gt1__rc6_residency_ms"
        throttle = "drm__card0__gt__gt0__throttle_reason_"
        put(gpu, drm__card0__gt_act_freq_mhz=2400, hwmon__hwmon2__temp1_input=55_000)
    else:
        rests = "tile0__gt0__gtidle__idle_residency_ms", "tile0__gt1__gtidle__idle_residency_ms"
        throttle = "tile0__gt0__freq0__throttle__reason_"
        put(gpu, tile0__gt0__freq0__act_freq=2400, hwmon__hwmon2__temp2_input=55_000)
    put(gpu, **dict.fromkeys(rests, 1000), **{f"{throttle}pl1": 1, f"{throttle}thermal": 0})
    put(gpu, hwmon__hwmon2__energy1_input=5_000_000)
    queried = Queried(node, *QUICKLY)
    expected = {
        "suspended": 0,
        "utilization_ratio": 1,  # It never rests.
        "temperature_celsius gpu": 55,
        "power_watts": 0,
        "energy_joules_total": 5,
        "clock_hertz graphics": 2400e6,
        "throttled power": 1,
        "throttled thermal": 0,
    }
    until(lambda: readings(queried, gpu.address) == expected)

    def runs(*parts):
        """Moves the counters on as a GPU does that draws 100 W, and rests so much of the time."""
        now = time.monotonic()
        put(gpu, **{name: int(now * 1000 * part) for name, part in zip(rests, parts, strict=True)})
        put(gpu, hwmon__hwmon2__energy1_input=int(now * 100e6))
        found = readings(queried, gpu.address)
        return found.get("utilization_ratio"), found.get("power_watts")

    until(lambda: runs(0.75, 0.25) == (pytest.approx(0.75, 0.05), pytest.approx(100, 0.05)))


def test_xe_memory_and_an_i915_without_rc6(node):
    xe, i915 = node.tree.plug(driver="xe"), node.tree.plug()
    put(i915, drm__card1__power__rc6_residency_ms=0, drm__card1__power__rc6_enable=0)
    for name, size in ("current", 1 << 30), ("capacity", 12 << 30):
        node.touch(f"/sys/fs/cgroup/dmem.{name}").write_text(f"drm/{xe.address}/vram0 {size}\n")
    queried = Queried(node, *QUICKLY)
    for used in 1 << 30, 2 << 30:  # A rate takes two readings.
        node.touch("/sys/fs/cgroup/dmem.current").write_text(f"drm/{xe.address}/vram0 {used}\n")
        until(lambda: readings(queried, xe.address).get("memory_used_bytes") == used)  # noqa: B023
    assert readings(queried, xe.address)["memory_total_bytes"] == 12 << 30
    assert readings(queried, i915.address) == {"suspended": 0}


@pytest.mark.parametrize("defines", [(), ("-DOLD_DRIVER",)], ids=["new", "old"])
def test_nvidia(node, nvidia, pod_resources, defines):
    nvidia.install(*defines)
    gpu = nvidia.plug()
    nvidia.say(gpu, "load", "90 10 2048 350000 1980 4")
    pod_resources.hold("train", GPU, gpu.uuid)
    queried = Queried(node, *SERVE, *QUICKLY)
    assert until(lambda: readings(queried, gpu.address)) == {
        "suspended": 0,
        "utilization_ratio": 0.9,
        "engine_utilization_ratio memory": 0.45,
        "engine_utilization_ratio encoder": 0,
        "engine_utilization_ratio decoder": 0.1,
        "memory_used_bytes": 2 << 30,
        "memory_total_bytes": 81559 << 20,
        "temperature_celsius gpu": 40,
        "power_watts": 350,
        "energy_joules_total": 21000,
        "clock_hertz graphics": 1980e6,
        "clock_hertz memory": 2619e6,
        "throttled power": 1,
        "throttled thermal": 0,
        "memory_errors_total corrected": 0,
        "memory_errors_total uncorrected": 0,
    }
    assert queried.metric("gpu_info", uuid=gpu.uuid, vendor="nvidia", model=gpu.product) == [1]
    until(lambda: queried.metric("gpu_holder", address=gpu.address, pod="train") == [1])


def test_a_suspended_gpu_is_not_read(node):
    gpu = radeon(node.tree)
    put(gpu, power__runtime_status="suspended")
    sensor = gpu.sysfs / "hwmon/hwmon4/power1_average"
    sensor.unlink()
    os.mkfifo(sensor)  # A reader would hang here, and the GPU would have no series at all.
    queried = Queried(node, "--resource", AMD, *QUICKLY)
    until(lambda: readings(queried, gpu.address).get("suspended") == 1)
    assert readings(queried, gpu.address).keys() == {"suspended", "memory_total_bytes"}
    with pytest.raises(OSError, match="No such device"):  # Nobody has it open.
        os.open(sensor, os.O_WRONLY | os.O_NONBLOCK)


def test_a_sensor_that_hangs_costs_only_its_own_gpus_readings(node):
    hung, other = radeon(node.tree), radeon(node.tree)
    queried = Queried(node, "--resource", AMD, *QUICKLY)
    until(lambda: "power_watts" in readings(queried, hung.address))
    os.mkfifo(hung.sysfs / "fifo")
    (hung.sysfs / "fifo").rename(hung.sysfs / "hwmon/hwmon4/power1_average")
    until(lambda: "power_watts" not in readings(queried, hung.address))
    put(other, gpu_busy_percent=33)
    until(lambda: readings(queried, other.address)["utilization_ratio"] == 0.33)
    node.tree.unplug(other)
    node.kubelet.wait_for(AMD, healthy("card0-0"))
    until(lambda: not readings(queried, other.address))
    assert queried.daemon.stop() == 0


def test_a_gpu_is_idle_while_it_is_held_and_unused(node, pod_resources):
    gpu, _free = radeon(node.tree, busy=1), radeon(node.tree)
    pod_resources.hold("notebook", AMD, "card0-0")
    queried = Queried(node, "--resource", AMD, "--shared-dev-num=4", *IDLE)
    until(lambda: idlers(queried) == ["notebook"])
    (idle,) = (each for gpu in json.loads(queried.get("/usage"))["gpus"] for each in gpu["idle"])
    assert idle["wasted_seconds"] == pytest.approx(idle["seconds"] / 4, abs=0.001)
    assert "card0 is idle: team/notebook has not" in run("status", *node.flags()).stdout

    for work in {"gpu_busy_percent": 2}, {"vcn_busy_percent": 40}:
        put(gpu, **work)
        until(lambda: queried.metric("gpu_wasted_seconds_total", pod="notebook") == [0])
        assert queried.metric("gpu_idle_seconds") == []
        put(gpu, **dict.fromkeys(work, 0))
        until(lambda: idlers(queried) == ["notebook"])

    pod_resources.hold("second", AMD, "card0-1")
    until(lambda: idlers(queried) == ["notebook", "second"])
    first, second = queried.metric("gpu_idle_seconds")
    assert first > second
    pod_resources.pods.clear()
    until(lambda: not queried.metric("gpu_wasted_seconds_total"))
    assert node.kubelet.lists(AMD)[-1].healthy  # It only reports.


def test_a_change_of_memory_counts_as_use(node, pod_resources):
    gpu = radeon(node.tree)
    pod_resources.hold("serve", AMD, "card0-0")
    queried = Queried(node, "--resource", AMD, *IDLE)

    def since():
        return [each["seconds"] for each in json.loads(queried.get("/usage"))["gpus"][0]["idle"]]

    until(lambda: idlers(queried))
    until(lambda: since()[0] > 1)
    put(gpu, mem_info_vram_used=4 << 30)
    until(lambda: since() < [1])


def test_what_cannot_be_measured_or_is_broken_is_never_idle(node, pod_resources):
    clock, blind, broken, divided = (radeon(node.tree) for _ in range(4))
    put(blind, gpu_busy_percent=None)
    put(broken, survivability_mode="Runtime")
    node.tree.partition(divided, "DPX")
    node.tree.plug("0000:30:00.0")  # This i915 shows no sensor at all.
    for number in range(5):
        pod_resources.hold(f"pod{number}", AMD, f"card{number}-0")
    pod_resources.hold("intel", I915, "card11-0")
    queried = Queried(node, "--resource", AMD, "--resource", I915, *IDLE)
    after_readings(queried, clock)
    assert idlers(queried) == ["pod0"]
    assert queried.metric("gpu_wasted_seconds_total", address=blind.address) == []
    assert queried.metric("gpu_holder", address=divided.address) == [1, 1]
    assert queried.metric("gpu_holder", pod="intel") == [1]


@pytest.mark.parametrize("flags", [(), ("--usage",)], ids=["alone", "with-usage"])
def test_an_amd_gpu_whose_video_engine_is_unread_needs_usage(node, pod_resources, flags):
    clock, radeon_pro, instinct = (radeon(node.tree) for _ in range(3))
    put(radeon_pro, vcn_busy_percent=None), put(instinct, vcn_busy_percent=None)
    node.tree.partition(instinct, "SPX")
    for number in range(3):
        pod_resources.hold(f"pod{number}", AMD, f"card{number}-0")
    queried = Queried(node, "--resource", AMD, *IDLE, *flags)
    after_readings(queried, clock)
    assert idlers(queried) == (["pod0", "pod1", "pod2"] if flags else ["pod0", "pod2"])


def test_work_after_a_long_sleep_is_not_averaged_away(node):
    gpu = node.tree.plug(driver="xe")
    put(gpu, tile0__gt0__gtidle__idle_residency_ms=0, power__runtime_suspended_time=0)
    queried = Queried(node, "--telemetry", "--telemetry-period=300ms")
    until(lambda: queried.metric("gpu_utilization_ratio") == [1])
    put(gpu, power__runtime_status="suspended")
    until(lambda: queried.metric("gpu_suspended") == [1])
    put(gpu, power__runtime_suspended_time=1_800_000, power__runtime_status="active")
    assert until(lambda: queried.metric("gpu_utilization_ratio")) == [1]


def test_a_decoding_or_divided_nvidia_gpu_is_not_idle(node, nvidia, pod_resources):
    clock, decoding, divided = (nvidia.plug() for _ in range(3))
    (piece,) = nvidia.divide(divided, "3g.40gb")
    for gpu in clock, decoding, divided:
        nvidia.say(gpu, "load", f"0 {30 * (gpu is decoding)} 1 70000 345 1")
    pod_resources.hold("sleep", GPU, clock.uuid), pod_resources.hold("video", GPU, decoding.uuid)
    pod_resources.hold("slice", "nvidia.com/mig-3g.40gb", piece)
    queried = Queried(node, *SERVE, "--mig-strategy=mixed", *IDLE)
    after_readings(queried, clock)
    assert idlers(queried) == ["sleep"]
    assert queried.metric("gpu_holder", address=divided.address, pod="slice") == [1]
    assert "utilization_ratio" not in readings(queried, divided.address)
    assert readings(queried, divided.address)["power_watts"] == 70


def test_without_the_flag_no_sensor_is_read(node):
    radeon(node.tree)
    queried = Queried(node, "--resource", AMD, "--idle-after=1h")
    queried.daemon.wait_for_log("--idle-after has no effect without --telemetry")
    assert queried.metric("gpu_info") == []
