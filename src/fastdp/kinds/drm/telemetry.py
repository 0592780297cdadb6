"""Reads the sensors of amdgpu, i915 and xe in sysfs. Any read may block, and would wake the GPU."""

import glob
import os
import re
import struct
from time import monotonic

from fastdp.host import Host, pci
from fastdp.host.devscan import Card
from fastdp.host.files import peek
from fastdp.kinds.drm import kfd
from fastdp.telemetry import Telemetry, known, scaled

DRIVERS = ("amdgpu", "i915", "xe")
# Version 1.3 of amdgpu's gpu_metrics, which alone has the same throttle bits on each dGPU.
_AMD_METRICS, _AMD_VERSION = struct.Struct("<2x2s108xQ"), b"\x01\x03"
_AMD_THROTTLES = {"power": 0xFF00FF, "thermal": 0xFFFF << 32}
_INTEL_THROTTLES = {
    "power": ("pl1", "pl2", "pl4", "vr_tdc"),
    "thermal": ("thermal", "prochot", "ratl", "vr_thermalert"),
}


class Reader:
    """Reads one card, for as long as its driver stays bound."""

    def __init__(self, card: Card, host: Host) -> None:
        self._card, self._host, self._device = card, host, host.sys + card.devpath
        self._counts: dict[str, tuple[float, int]] = {}  # When each was read, and its value.

    def read(self) -> Telemetry:
        if pci.is_asleep(self._device):
            self._counts.clear()  # A rate over the whole sleep would hide the work that ends it.
            return Telemetry(suspended=True)
        return self._amd() if self._card.driver == "amdgpu" else self._intel()

    def _amd(self) -> Telemetry:
        def percent(name: str) -> float | None:
            busy = self._number(f"{name}_busy_percent")
            return None if busy is None or busy > 100 else busy / 100  # All ones means unknown.

        engines = known(memory=percent("mem"), video=percent("vcn"))
        # A GPU that can be partitioned has no encoder, and decodes only to feed its other work.
        sees_all = "video" in engines or os.path.exists(f"{self._device}/{kfd.MODE_FILE}")
        return Telemetry(
            utilization=percent("gpu"),
            engines=engines,
            unread_engines=() if sees_all else ("video",),
            memory_used_bytes=self._number("mem_info_vram_used"),
            memory_total_bytes=self._number("mem_info_vram_total"),
            # MI300 has no sensor at its edge, only one at its junction.
            temperature_celsius=known(
                gpu=scaled(self._hwmon("temp1_input", "temp2_input"), 1e-3),
                memory=scaled(self._hwmon("temp3_input"), 1e-3),
            ),
            power_watts=scaled(self._hwmon("power1_average", "power1_input"), 1e-6),
            clock_hertz=known(
                graphics=self._hwmon("freq1_input"), memory=self._hwmon("freq2_input")
            ),
            throttled=self._amd_throttles(),
            memory_errors=self._amd_errors(),
        )

    def _amd_throttles(self) -> dict[str, bool]:
        table = peek(f"{self._device}/gpu_metrics", _AMD_METRICS.size)
        if len(table) < _AMD_METRICS.size:
            return {}
        version, bits = _AMD_METRICS.unpack(table)
        is_known = version == _AMD_VERSION and bits != (1 << 64) - 1
        return {why: bool(bits & mask) for why, mask in _AMD_THROTTLES.items() if is_known}

    def _amd_errors(self) -> dict[str, int]:
        """The kernel retires pages for deferred errors (de) as for uncorrectable ones (ue)."""
        text = peek(f"{self._device}/ras/umc_err_count", 256)
        text = text or peek(f"{self._device}/ras/aca_umc", 256)
        counts = {kind: int(n) for kind, n in re.findall(rb"^(\we): *(\d{1,20})", text, re.M)}
        uncorrected = counts[b"ue"] + counts.get(b"de", 0) if b"ue" in counts else None
        return known(corrected=counts.get(b"ce"), uncorrected=uncorrected)

    def _intel(self) -> Telemetry:
        if self._card.driver == "xe":
            clock, throttle = "tile0/gt0/freq0/act_freq", "tile0/gt0/freq0/throttle/reason_"
            rests = self._files("tile*/gt*/gtidle/idle_residency_ms")
            temperature = self._hwmon("temp2_input"), self._hwmon("temp3_input")
        else:
            card = f"drm/{self._card.name}"
            clock, throttle = f"{card}/gt_act_freq_mhz", f"{card}/gt/gt0/throttle_reason_"
            rests = self._files(f"{card}/gt/gt*/rc6_residency_ms")
            rests = rests or self._files(f"{card}/power/rc6_residency_ms")
            # With RC6 off, that counter stands still however idle the GPU is.
            rests = rests if self._number(f"{card}/power/rc6_enable") != 0 else []
            temperature = self._hwmon("temp1_input"), None
        energy = self._hwmon("energy1_input", "energy2_input")
        reasons = {
            why: [on for name in names if (on := self._number(throttle + name)) is not None]
            for why, names in _INTEL_THROTTLES.items()
        }
        return Telemetry(
            utilization=self._outside(rests),
            memory_used_bytes=self._dmem("current"),
            memory_total_bytes=self._dmem("capacity"),
            temperature_celsius=known(
                gpu=scaled(temperature[0], 1e-3), memory=scaled(temperature[1], 1e-3)
            ),
            power_watts=scaled(self._rate("energy", energy), 1e-6),
            energy_joules=scaled(energy, 1e-6),
            clock_hertz=known(graphics=scaled(self._number(clock), 1e6)),
            throttled={why: any(flags) for why, flags in reasons.items() if flags},
        )

    def _outside(self, rests: list[str]) -> float | None:
        """The part of the time that the busiest GT spent outside its idle state."""
        # A GT's counter stands still while the whole GPU is suspended.
        asleep = self._rate("asleep", self._number("power/runtime_suspended_time")) or 0
        rates = [self._rate(file, self._number(file)) for file in rests]
        if not rates or None in rates:
            return None
        return round(max(0, 1 - (min(each or 0 for each in rates) + asleep) / 1000), 4)

    def _rate(self, counter: str, count: int | None) -> float | None:
        """Per second, since the last reading. None for the first, or if the counter was reset."""
        last, now = self._counts.pop(counter, None), monotonic()
        if count is None:
            return None
        self._counts[counter] = now, count
        return (count - last[1]) / (now - last[0]) if last and count >= last[1] else None

    def _dmem(self, name: str) -> int | None:
        """Otherwise only an ioctl tells, and a daemon that has the GPU open blocks its repair."""
        cgroups = self._host.cgroups
        text = peek(f"{cgroups}/dmem.{name}", 65536) or peek(
            f"{cgroups}/unified/dmem.{name}", 65536
        )
        region = rf"^drm/{re.escape(self._card.address)}/vram\d* (\d+)$"
        sizes = re.findall(region.encode(), text, re.M)
        return sum(map(int, sizes)) if sizes else None

    def _hwmon(self, *names: str) -> int | None:
        """The first of them that can be read."""
        files = (file for name in names for file in self._files(f"hwmon/hwmon*/{name}"))
        return next((n for file in files if (n := self._number(file)) is not None), None)

    def _files(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self._device))

    def _number(self, file: str) -> int | None:
        text = peek(f"{self._device}/{file}", 32).strip()
        return int(text) if re.fullmatch(rb"-?\d{1,20}", text) else None
