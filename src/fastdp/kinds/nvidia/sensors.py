"""The polled check that needs no NVML."""

import contextlib
import os

from fastdp.host import pci
from fastdp.inventory.verdicts import Finding, Readings


class Bus:
    def __init__(self, device: str) -> None:
        self._device = device
        self._fault: str | None = None

    def read(self) -> Readings:
        """Only a healthy GPU is left to sleep, since nothing but a read can end a bus fault."""
        with contextlib.suppress(OSError):  # The last verdict then stands.
            if self._fault or not pci.is_asleep(self._device):
                is_vf = os.path.islink(f"{self._device}/physfn")
                self._fault = pci.bus_fault(self._device, is_vf=is_vf)
                return {"bus": self._fault and Finding(self._fault, "reboot")}
        return {}
