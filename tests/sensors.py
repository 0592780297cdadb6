"""The sensor files of amdgpu, i915 and xe, for a fake tree."""

import struct

AMD = "amd.com/gpu"
QUICKLY = "--telemetry", "--telemetry-period=50ms", "--allocation-check-period=100ms"


def put(gpu, **files):
    """A double underscore in a name stands for a slash. None removes the file."""
    for name, value in files.items():
        path = gpu.sysfs / name.replace("__", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        new = path.with_name("new")
        new.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        new.rename(path)
        if value is None:
            path.unlink()


def gpu_metrics(throttle_bits, version=(1, 3)):
    return struct.pack("<HBB108xQ", 120, *version, throttle_bits)


def radeon(tree, busy=0):
    gpu = tree.plug(driver="amdgpu", vendor=0x1002, device=0x744C)
    put(
        gpu,
        gpu_busy_percent=busy,
        mem_busy_percent=busy // 2,
        vcn_busy_percent=0,
        mem_info_vram_used=3 << 30,
        mem_info_vram_total=24 << 30,
        hwmon__hwmon4__temp1_input=61_000,
        hwmon__hwmon4__temp2_input=75_000,
        hwmon__hwmon4__temp3_input=70_000,
        hwmon__hwmon4__power1_average=212_000_000,
        hwmon__hwmon4__freq1_input=2_304_000_000,
        hwmon__hwmon4__freq2_input=1_249_000_000,
        ras__umc_err_count="ue: 1\nce: 7\nde: 2",
        gpu_metrics=gpu_metrics(1 << 36),  # It is too hot at its hotspot.
    )
    return gpu
