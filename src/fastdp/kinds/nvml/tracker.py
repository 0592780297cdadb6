"""The kind's thread. It waits for the kernel's events, and leaves every NVML call to others."""

import logging
from concurrent.futures import wait
from functools import partial
from time import monotonic

from fastdp.health import uevents
from fastdp.host.devscan import CREATED, DELETED, MISSED, SIGNALS, UEVENTS_LOST
from fastdp.host.eventloop import EventLoop
from fastdp.host.watch import Event, Watcher
from fastdp.inventory.kind import Reporter
from fastdp.kinds.nvml import xids
from fastdp.kinds.nvml.calls import TIMEOUT
from fastdp.kinds.nvml.driver import Driver
from fastdp.kinds.nvml.events import Xid
from fastdp.kinds.nvml.options import Options
from fastdp.kinds.nvml.records import Gpu
from fastdp.kinds.nvml.units import DevFolder, to_units
from fastdp.model import Error
from fastdp.runtime.calls import Call
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.losses import LOSSES
from fastdp.settings import Config

log = logging.getLogger(__name__)

PATIENCE = 2 * TIMEOUT  # Seconds. A look takes half of this when one GPU hangs.
_SETTLE = 0.1  # Seconds from a node's removal to the report that confirms it.


class Tracker(EventLoop):
    """Reports once from its constructor, unless NVML takes longer than PATIENCE to start."""

    def __init__(
        self, config: Config, options: Options, driver: Driver, counted: xids.Filter, to: Reporter
    ) -> None:
        self.gpus: dict[str, Gpu] = {}  # By UUID. Replaced, never changed in place.
        self._owners: dict[str, Gpu] = {}  # By the node name and the devpath that events give.
        self._slices: dict[str, set[str]] = {}  # Each GPU's, by UUID, as last reported.
        self._config, self._root = config, options.nvidia_driver_root
        self._driver, self._counted, self._to = driver, counted, to
        self._problem = WarnOnce(log)
        self._dev: DevFolder | None = None
        self._look_at = 0.0
        self._looking: Call[list[Gpu]] | None = None
        look = Call(driver.look, PATIENCE)
        if wait([look], PATIENCE).done and driver.problem and options.fail_on_init_error:
            raise Error(driver.problem)
        work, warning = "a report of NVIDIA's GPUs", "cannot report NVIDIA's GPUs"
        super().__init__(Watcher(uevents=True), WarnOnce(log), work=work, warning=warning)
        self._await(look, patience=0)
        self._advance()

    def stop(self) -> None:
        super().stop()
        if events := self._driver.events:
            events.stop()

    def _wait(self) -> Event | None:
        # An XID is about a unit, so NVML keeps it queued until the units have been reported.
        if not self._looking and (events := self._driver.events):
            events.listen(self._on_xid)
        return self._watcher.wait(min(self._report_at, self._look_at) - monotonic())

    def handle(self, event: int, name: str) -> None:
        gpu = self._owners.get(name)
        if event == DELETED and gpu:  # Its alarm has reported the loss.
            self._report_at = min(self._report_at, monotonic() + _SETTLE)
        elif event in SIGNALS and gpu:
            detail, hold_down = self._watcher.detail(), self._config.health.hold_down
            self._to.amend(
                gpu.uuid, lambda old, now: uevents.on_signal(old, event, detail, now, hold_down)
            )
        elif event == UEVENTS_LOST:
            LOSSES["uevent_overflows_total"] += 1
            log.warning("the kernel dropped uevents: a PCIe error may have gone unnoticed")
        elif event == MISSED or (event == CREATED and name.startswith("nvidia")):
            self._report_at = 0
            if not gpu and not self._looking:
                self._look_at = 0

    def _advance(self) -> None:
        now, period = monotonic(), self._config.health.period
        if self._looking and self._looking.done():
            self.gpus = {gpu.uuid: gpu for gpu in self._looking.result()}
            self._owners = {name: g for g in self.gpus.values() for name in (g.node, g.devpath)}
            self._lose_on_delete(self._to.lose, {g.node: g.uuid for g in self.gpus.values()})
            self._looking, self._look_at, self._report_at = None, now + period, now
            if self._driver.problem:
                self._problem.warn(self._driver.problem)
            elif self._problem.clear():
                log.info("NVML works now")
        elif self._look_at <= now and self._looking:
            self._problem.warn("NVML does not answer; waiting for it")
            self._look_at = now + PATIENCE
        elif self._look_at <= now:
            self._await(Call(self._driver.look, PATIENCE), PATIENCE)
        if self._report_at <= now:
            self._report()

    def _await(self, look: Call[list[Gpu]], patience: float) -> None:
        self._looking, self._look_at = look, monotonic() + patience
        look.add_done_callback(lambda _: self._watcher.wake())

    def _report(self) -> None:
        if (dev := DevFolder.find(self._config.host, self._root)) != self._dev:
            self._watcher.watch([dev.local])
            self._dev = dev
        for gpu in self.gpus.values():
            slices = {each.uuid for each in gpu.slices}
            for gone in sorted(self._slices.get(gpu.uuid, slices) - slices):
                xids.pass_to_gpu(self._to, gone, gpu.uuid)
            self._slices[gpu.uuid] = slices
        units = list(to_units(list(self.gpus.values()), dev, self._config.host))
        self._report_at = monotonic() + self._to.report(units)
        self._failure.clear()

    def _on_xid(self, xid: Xid) -> None:
        """Runs in the thread that waits for NVML's events."""
        if not self._counted.counts(xid.number):
            log.debug("ignoring XID %d on %s", xid.number, xid.uuid)
            return
        for uuid in xids.affected(xid, self.gpus.get(xid.uuid)):
            self._to.amend(uuid, partial(xids.on_xid, xid.number))
