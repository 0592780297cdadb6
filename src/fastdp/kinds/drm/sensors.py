"""The sysfs files that have to be polled. Any read here may block for as long as the GPU likes."""

import errno
import os
import re
from collections.abc import Callable
from time import monotonic

from fastdp.host import pci
from fastdp.host.devscan import Card
from fastdp.host.files import list_folder, read_attribute
from fastdp.inventory.verdicts import Finding, Readings
from fastdp.settings import HealthConfig

_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_AUTOSUSPEND_GAP = 9.0  # Seconds. Each read of config space restarts amdgpu's idle timer of 5 s.
_RAS_FILE = r"\w+_err_count|aca_\w+"  # MI300 has the second name from Linux 6.15.
# These checks would wake a GPU. Asleep, it is not hot, making errors or in a reset.
_PASSED_ASLEEP = {"temperature", "ras", "reset"}


class Sensors:
    """The sensors of one card, for as long as its driver stays bound."""

    def __init__(self, card: Card, sys: str, config: HealthConfig) -> None:
        self._card = card
        self._device, self._config = sys + card.devpath, config
        self._uncorrectable: dict[tuple[str, bytes], int] = {}  # By file and counter.
        self._readable: set[str] = set()
        self._bus_due, self._bus_fault = 0.0, False
        checks: dict[str, Callable[[], Finding | str | None]] = {
            "survivability": self._in_survivability_mode,
            "bus": self._unreachable,
            "temperature": self._too_hot,
        }
        if card.driver == "amdgpu":
            checks |= {"ras": self._new_errors, "reset": self._stopped_answering}
        self._checks = [each for each in checks.items() if each[0] not in config.disabled]

    def read(self) -> Readings:
        """Leaves out each check that could not look, so that its last verdict stands."""
        try:
            is_asleep = pci.is_asleep(self._device)
        except OSError:
            is_asleep = False
        # Only a healthy GPU is left to sleep, since nothing but a read can end a bus fault.
        spares_bus = not self._bus_fault and (is_asleep or monotonic() < self._bus_due)
        readings: Readings = {}
        for name, check in self._checks:
            try:
                if is_asleep and name in _PASSED_ASLEEP:
                    readings[name] = None
                elif not (spares_bus and name == "bus"):
                    readings[name] = check()
            except OSError:
                continue
        return readings

    def _in_survivability_mode(self) -> Finding | None:
        """A GPU that boots in that mode has no card, so it shows only as unserved or missing."""
        in_mode = os.access(f"{self._device}/survivability_mode", os.F_OK)
        return Finding("it is in survivability mode", "service") if in_mode else None

    def _unreachable(self) -> Finding | None:
        fault = pci.bus_fault(self._device, is_vf=self._card.is_vf)
        if self._card.driver == "amdgpu" and self._may_suspend():
            self._bus_due = monotonic() + _AUTOSUSPEND_GAP
        self._bus_fault = bool(fault)
        return Finding(fault, "reboot") if fault else None

    def _may_suspend(self) -> bool:
        return read_attribute(f"{self._device}/power/control", 16).startswith(b"auto")

    def _new_errors(self) -> str | None:
        """The kernel retires pages for deferred errors (de) as for uncorrectable ones (ue)."""
        blocks = {}
        for name in self._names("ras", _RAS_FILE):
            text = self._bytes(f"ras/{name}")
            for counter, digits in re.findall(rb"^(ue|de): *(\d{1,20})", text, re.MULTILINE):
                count = int(digits)
                if count > self._uncorrectable.get((name, counter), count):
                    blocks[name.removeprefix("aca_").removesuffix("_err_count")] = True
                self._uncorrectable[name, counter] = count
        return f"new uncorrectable errors in {', '.join(blocks)}" if blocks else None

    def _stopped_answering(self) -> str | None:
        """amdgpu announces no failed reset, but its sensors fail from the start of a reset on."""
        if self._may_suspend():
            return None  # Each read would put off the GPU's runtime suspend.
        try:
            self._bytes("gpu_busy_percent")
        except OSError as error:
            if error.errno in _OUR_SHORTAGES:
                raise
            return f"its sensors stopped answering ({error.strerror}): a reset is on, or has failed"
        return None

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

    def _bytes(self, name: str) -> bytes:
        """Some sensors can never be read. Only one that has worked before fails its check."""
        try:
            content = read_attribute(f"{self._device}/{name}", 256)
        except OSError:
            if name in self._readable:
                raise
            return b""
        self._readable.add(name)
        return content

    def _names(self, folder: str, pattern: str) -> list[str]:
        return [n for n in list_folder(f"{self._device}/{folder}") if re.fullmatch(pattern, n)]
