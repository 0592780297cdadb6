"""The sysfs files that have to be polled. Any read here may block for as long as the GPU likes."""

import os
import re

from fastdp.config import HealthConfig
from fastdp.devscan import Card
from fastdp.files import peek

Readings = dict[str, str | None]
"""Each check's fault, or None if it found none. A check that could not look is left out."""


def is_asleep(device: str) -> bool:
    """Asking this does not wake it."""
    return peek(f"{device}/power/runtime_status", 256).startswith(b"suspend")


class Sensors:
    """Of one card, for as long as its driver stays bound."""

    def __init__(self, card: Card, sys: str, config: HealthConfig) -> None:
        self.card = card
        self._device, self._config = sys + card.devpath, config
        self._uncorrectable: dict[str, int] = {}

    def read(self) -> Readings:
        checks = self._config.checks
        readings: Readings = {}
        if "survivability" in checks:
            in_mode = os.access(f"{self._device}/survivability_mode", os.F_OK)
            readings["survivability"] = "it is in survivability mode" if in_mode else None
        # Each of the other files would wake it. Asleep, it is neither hot nor making errors.
        awake = not is_asleep(self._device)
        if "bus" in checks and awake:
            readings["bus"] = self._off_the_bus()
        if "ras" in checks and self.card.driver == "amdgpu":
            readings["ras"] = self._new_errors() if awake else None
        if "temperature" in checks:
            readings["temperature"] = self._too_hot() if awake else None
        return readings

    def _off_the_bus(self) -> str | None:
        # A healthy VF's vendor and device ID read as all ones too, but not its status and class.
        size = 12 if self.card.is_vf else 4
        silent = self._bytes("config", size) == b"\xff" * size
        return "it has fallen off the bus" if silent else None

    def _new_errors(self) -> str | None:
        blocks = []
        for name in self._names("ras", r"\w+_err_count"):
            if found := re.search(rb"^ue: *(\d{1,20})", self._bytes(f"ras/{name}"), re.MULTILINE):
                count = int(found[1])
                if count > self._uncorrectable.get(name, count):
                    blocks.append(name.removesuffix("_err_count"))
                self._uncorrectable[name] = count
        return f"new uncorrectable errors in {', '.join(blocks)}" if blocks else None

    def _too_hot(self) -> str | None:
        config = self._config
        for hwmon in self._names("hwmon", r"hwmon\d+"):
            for name in self._names(f"hwmon/{hwmon}", r"temp\d+_input"):
                sensor = name.removesuffix("_input")
                label = (
                    self._bytes(f"hwmon/{hwmon}/{sensor}_label").decode(errors="replace").strip()
                )
                is_memory = label.startswith(("mem", "vram")) if label else sensor == "temp3"
                limit = config.memory_temp_limit if is_memory else config.gpu_temp_limit
                text = self._bytes(f"hwmon/{hwmon}/{name}").strip()
                if re.fullmatch(rb"\d{1,9}", text) and (degrees := int(text) / 1000) > limit:
                    return f"{label or sensor} reached {degrees:g} C, above the limit of {limit} C"
        return None

    def _bytes(self, name: str, size: int = 256) -> bytes:
        """Empty if the file is missing or unreadable, which is no fault."""
        return peek(f"{self._device}/{name}", size)

    def _names(self, folder: str, pattern: str) -> list[str]:
        try:
            names = os.listdir(f"{self._device}/{folder}")
        except OSError:
            return []
        return sorted(name for name in names if re.fullmatch(pattern, name))
