"""Binds a card's driver again, with or without a reset of its bus in between."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence

from fastdp.host.devscan import Card
from fastdp.host.files import list_folder, read_attribute
from fastdp.host.pci import link_name
from fastdp.model import Error

_ALREADY = errno.EBUSY, errno.ENODEV  # A bind gets these when it is needless, and when it fails.


class Repairer:
    def __init__(self, sys: str) -> None:
        self._sys = sys

    def reach(self, card: Card, cards: Sequence[Card]) -> set[str]:
        """A PF takes its VFs along, and amdgpu resets all GPUs of a hive together."""
        if not card.driver:
            raise Error("it has no driver to bind again")
        device, hive = self._sys + card.devpath, self._hive(card)
        names = {card.address, *(c.address for c in cards if hive and self._hive(c) == hive)}
        for vf in (f"{device}/{name}" for name in list_folder(device) if name.startswith("virtfn")):
            address, driver = link_name(vf), link_name(f"{vf}/driver")
            if driver not in (None, card.driver):  # The VFs come back bound to the PF's driver.
                raise Error(f"a repair would take its VF {address} away from {driver}")
            names.add(str(address))
        return names

    def settings(self, card: Card) -> dict[str, str]:
        device = self._sys + card.devpath
        driver = os.path.realpath(f"{device}/driver", strict=True)
        return {
            "device": card.devpath,
            "driver": driver.removeprefix(os.path.realpath(self._sys)),
            "vfs": _read(f"{device}/sriov_numvfs"),
            "reset_method": _read(f"{device}/reset_method"),
        }

    def repair(self, settings: Mapping[str, str], cure: str) -> None:
        device, driver, address = self._paths(settings)
        if cure == "bus-reset":  # This comes first, since the kernel refuses it for a shared bus.
            _write(f"{device}/reset_method", "bus")
        if os.path.exists(f"{device}/driver"):
            if settings["vfs"].strip("0"):
                _write(f"{device}/sriov_numvfs", "0")
            _write(f"{driver}/unbind", address)
        if cure == "bus-reset":
            _write(f"{device}/reset", "1")

    def restore(self, settings: Mapping[str, str]) -> None:
        device, driver, address = self._paths(settings)
        try:
            _write(f"{driver}/bind", address, is_done=lambda: os.path.exists(f"{device}/driver"))
        finally:
            if _read(f"{device}/reset_method") != settings["reset_method"]:
                _write(f"{device}/reset_method", settings["reset_method"])
        if settings["vfs"].strip("0"):
            _write(f"{device}/sriov_numvfs", settings["vfs"])

    def _paths(self, settings: Mapping[str, str]) -> tuple[str, str, str]:
        device = self._sys + settings["device"]
        return device, self._sys + settings["driver"], os.path.basename(device)

    def _hive(self, card: Card) -> str:
        return _read(f"{self._sys}{card.devpath}/xgmi_hive_info/xgmi_hive_id").lstrip("0")


def _read(path: str) -> str:
    return read_attribute(path, 256).decode().strip()


def _write(path: str, value: str, is_done: Callable[[], bool] = lambda: False) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC), "w") as attribute:
            attribute.write(f"{value}\n")
    except OSError as error:
        if not (error.errno in _ALREADY and is_done()):
            raise Error(f"cannot write {value} to {path}: {error.strerror}") from None
