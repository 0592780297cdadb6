"""Asks the kubelet which devices it has: often while another plugin is about, and else rarely."""

import contextlib
from collections.abc import Callable, Sequence
from time import monotonic

from fastdp.deviceplugin.audit import Audit
from fastdp.host.files import list_folder
from fastdp.kubelet import podresources
from fastdp.kubelet.sockets import is_stranger
from fastdp.model import Error
from fastdp.runtime.periodic import Periodic
from fastdp.settings import Config

_ALERT = 10.0  # Seconds of frequent looks after another plugin's socket came or went.
_LAG = 5.0  # The kubelet writes its checkpoint between two lists, perhaps to a slow disk.
_ALERT_PERIOD, _SHARED_PERIOD = 0.5, 5.0  # A plugin that is killed causes no event.


class Auditor:
    def __init__(self, config: Config, audits: Callable[[], Sequence[Audit]]) -> None:
        self._kubelet, self._audits, self._alert_until = config.kubelet, audits, 0.0
        self.worker = Periodic("check the kubelet's devices", self._check, config.check_period)

    def note_stranger(self) -> None:
        self._alert_until = monotonic() + _ALERT
        self.worker.wake()

    def _check(self) -> float | None:
        allocatable, audits = None, self._audits()
        with contextlib.suppress(Error):
            allocatable = podresources.allocatable(self._kubelet.root) if audits else None
        is_alert = monotonic() < self._alert_until
        waits = [each.check(allocatable, _ALERT_PERIOD if is_alert else _LAG) for each in audits]
        if is_alert:
            waits.append(_ALERT_PERIOD)
        elif any(map(is_stranger, list_folder(self._kubelet.device_plugin_path))):
            waits.append(_SHARED_PERIOD)
        return min(filter(None, waits), default=None)
