"""The kind's thread. It waits for the kernel's events, and leaves each look to another thread."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING

from fastdp.health import uevents
from fastdp.host.devscan import CREATED, DELETED, MISSED, SIGNALS, UEVENTS_LOST
from fastdp.host.eventloop import EventLoop
from fastdp.host.files import list_folder
from fastdp.host.watch import Event, Watcher
from fastdp.inventory.kind import Reporter
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.verdicts import Finding, Moment, Verdicts, on_reading
from fastdp.kinds.nvidia import health, reply, roots, xids
from fastdp.kinds.nvidia.options import Options
from fastdp.kinds.nvidia.records import BOARD, PAUSED, STARTING, Card, Look
from fastdp.kinds.nvidia.units import to_units
from fastdp.model import Error
from fastdp.nvml.records import Xid
from fastdp.runtime.calls import Call
from fastdp.runtime.logs import WarnOnce
from fastdp.runtime.losses import LOSSES
from fastdp.settings import Config

if TYPE_CHECKING:
    from fastdp.kinds.nvidia.access import Spec
    from fastdp.kinds.nvidia.driver import Driver
    from fastdp.kinds.nvidia.mps.keeper import Keeper

log = logging.getLogger(__name__)

_PATIENCE = 20.0  # Seconds. A look gives up sooner on NVML, so only a hung disk takes this long.
_SETTLE = 0.1  # Seconds from a node's removal to the report that confirms it.
_STUCK = "NVML is stuck in NVIDIA's driver, and so still holds it"
_RESETTING = "NVML is closed for the reset of a GPU"
_GAP = 0.25  # Seconds between looks, however many events call for one.


class Tracker(EventLoop):
    """Its first report comes with the first look, so no GPU is offered before it is checked."""

    def __init__(
        self, config: Config, options: Options, counted: xids.Filter, to: Reporter
    ) -> None:
        self.last, self.options = Look(), options
        self._cards: dict[str, Card] = {}  # By UUID, as last reported.
        self._owners: dict[str, Card] = {}  # By the node name and the devpath that events give.
        self._early: deque[Xid] = deque(maxlen=256)  # Of GPUs that have not been reported yet.
        self._config, self._counted, self._to = config, counted, to
        self._config_name, self._hears_xids = "", "xid" not in config.health.disabled
        self._problem, self._advice, self._mps_problem = (WarnOnce(log) for _ in range(3))
        self._look_at, self._looked_at, self._is_called_for = 0.0, -_GAP, False
        work, warning = "a report of NVIDIA's GPUs", "cannot report NVIDIA's GPUs"
        super().__init__(Watcher(uevents=True), WarnOnce(log), work=work, warning=warning)
        self._looking: Call[Look] | None = None
        self._keeper: Keeper | None = None
        self._snapshot: Callable[[], Snapshot] = Snapshot
        self._has_board: bool | None = None  # Whether MPS was in use when we started.
        self._report_at = math.inf
        if self._is_idle():
            self._take(Look())
        elif to.is_alone:  # Nobody else waits, so a driver that does not work can be refused.
            wait([look := self._start_look()], _PATIENCE)
            problem = look.result().problem if look.done() else None
            if options.fail_on_init_error and problem not in (None, STARTING):
                raise Error(problem)
        self._snapshot = to.follow(self._on_snapshot)
        self._advance()

    @cached_property
    def driver(self) -> "Driver":
        from fastdp.kinds.nvidia.driver import Driver

        return Driver(self._config, self.spec, self._on_xid, self.look_soon)

    @cached_property
    def spec(self) -> "Spec":
        from fastdp.kinds.nvidia.access import Spec

        return Spec(self._config.specs.directory)

    @property
    def has_driver(self) -> bool:
        return "driver" in vars(self)

    def keeper(self, *, is_needed: bool = False) -> "Keeper | None":
        """Once MPS has been needed, it stays. Any thread may ask."""
        is_on = self.options.uses_mps or "mps" in self._config.enforce.means
        if (is_needed or is_on or self._has_board) and not self._keeper:
            from fastdp.kinds.nvidia.mps.keeper import Keeper

            self._keeper = self._keeper or Keeper(
                self._config,
                lambda: self._snapshot(),
                lambda: self.options,
                lambda: self.driver.session.current,
            )
            self.look_soon()
        return self._keeper

    def look_soon(self) -> None:
        """From any thread."""
        if not self._is_called_for:
            self._is_called_for = True
            self._watcher.wake()

    def pause(self) -> None:
        """The GPUs are out of service before the driver is let go. Raises Error."""
        paused = Finding(PAUSED, loses_work=False)
        for uuid in self._cards:
            self._to.amend(uuid, lambda old, now: on_reading(old, "nvml", paused, now, 0))
        has_let_go = self.driver.session.pause()
        self.look_soon()
        if not has_let_go:
            raise Error(_STUCK)

    def resume(self) -> bool:
        was_paused = self.driver.session.resume()
        self.look_soon()
        return was_paused

    @contextlib.contextmanager
    def let_go(self, uuids: Sequence[str]) -> Iterator[None]:
        """Closes NVML while these GPUs are reset. The others stay as they were last seen."""
        unread = Finding("it has not been read since its reset", loses_work=False)
        try:
            with self.driver.frozen():
                try:
                    if not self.driver.session.pause(_RESETTING):
                        raise Error(_STUCK)
                    yield
                    for uuid in uuids:
                        self._to.amend(uuid, lambda _, now: on_reading({}, "nvml", unread, now, 0))
                finally:
                    self.driver.session.resume(_RESETTING)
        finally:
            self.look_soon()

    def stop(self) -> None:
        super().stop()
        if self.has_driver:
            self.driver.session.close()

    def handle(self, event: int, name: str) -> None:
        card = self._owners.get(name)
        if event == DELETED and card:  # Its alarm has reported the loss.
            self._report_at = min(self._report_at, monotonic() + _SETTLE)
        elif event in SIGNALS and card:
            detail, hold_down = self._watcher.detail(), self._config.health.hold_down
            rule = partial(uevents.on_signal, signal=event, detail=detail, hold_down=hold_down)
            self._to.amend(card.gpu.uuid, lambda old, now: rule(old, now=now))
        elif event == UEVENTS_LOST:
            LOSSES["uevent_overflows_total"] += 1
            log.warning("the kernel dropped uevents: a PCIe error may have gone unnoticed")
        elif card or event == MISSED or name.startswith("nvidia") or name.endswith(".json"):
            self._is_called_for = True
            if event in (CREATED, MISSED) and self._cards:
                self._report_at = 0

    def _is_idle(self) -> bool:
        return not self.has_driver and roots.can_skip_nvml(self._config, self.options)

    def _wait(self) -> Event | None:
        return self._watcher.wait(min(self._report_at, self._next_look()) - monotonic())

    def _next_look(self) -> float:
        is_early = self._is_called_for and not self._looking
        return min(self._look_at, self._looked_at + _GAP) if is_early else self._look_at

    def _advance(self) -> None:
        now = monotonic()
        if self._looking and self._looking.done():
            looked, self._looking = self._looking, None
            self._take(looked.result())
        elif self._looking and self._look_at <= now:
            self._take(self.last._replace(problem="NVIDIA's driver does not answer"))
        elif not self._looking and self._next_look() <= now:
            if self._is_idle():
                self._is_called_for = False
                self._take(Look())
            else:
                self._start_look()
        if self._report_at <= now:
            self._report(self.last)

    def _start_look(self) -> Call[Look]:
        self._is_called_for, self._look_at = False, monotonic() + _PATIENCE
        self._looking = Call(partial(self._look, self.driver, self.options), _PATIENCE)
        self._looking.add_done_callback(lambda _: self._watcher.wake())
        return self._looking

    def _look(self, driver: "Driver", options: Options) -> Look:
        look = driver.look(options)
        try:
            if self._has_board is None:
                folders = (f"{self._config.state_dir}/{BOARD}/{n}" for n in ("wanted", "running"))
                self._has_board = any(map(list_folder, folders))
            look = look._replace(mps=keeper.keep()) if (keeper := self.keeper()) else look
            self._mps_problem.clear()
        except OSError as error:
            self._mps_problem.warn(f"cannot keep the MPS control daemons: {error}")
        return look

    def _take(self, look: Look) -> None:
        self._looked_at = monotonic()
        self._look_at = self._looked_at + self._config.health.period
        if look.problem:
            self._problem.warn(look.problem)
        elif self._problem.clear():
            log.info("NVML works now")
        cards = {card.gpu.uuid: card for card in look.cards}
        for uuid in cards.keys() & self._cards.keys():
            old, new = ({s.uuid for s in each[uuid].slices} for each in (self._cards, cards))
            for gone in sorted(old - new):
                xids.pass_to_gpu(self._to, gone, uuid)
        self._owners = {name: card for card in look.cards for name in (card.gpu.node, card.devpath)}
        self._lose_on_delete(self._to.lose, {card.gpu.node: uuid for uuid, card in cards.items()})
        # A driver's container mounts a new folder each time that it starts.
        news = [self._keeper.board.running_in] if self._keeper else []
        self._watcher.watch([look.access.local_dev or self._config.host.dev, *news])
        self.last = look._replace(readings={}, recovery={}, mps=None)
        self._report(look)
        for uuid in cards if look.mps is not None else ():
            self._to.amend(uuid, partial(_on_mps, (look.mps or {}).get(uuid)))
        self._cards = cards
        self._judge_xids(look)

    def _report(self, look: Look) -> None:
        disabled = ("recovery", "ecc", "remap", "fabric") if self._counted.ignores_all else ()
        readings = {
            uuid: {check: found for check, found in each.items() if check not in disabled}
            for uuid, each in look.readings.items()
        }
        units = list(to_units(look.cards, look.access, self._config.host))
        self._report_at = monotonic() + self._to.report(units, readings, failed=bool(look.problem))
        self._failure.clear()

    def _judge_xids(self, look: Look) -> None:
        for uuid, action in look.recovery.items():
            needs_reset = health.needs_reset(action)
            slices = self._cards[uuid].slices if uuid in self._cards else ()
            for key in (uuid, *(each.uuid for each in slices)) if needs_reset or not action else ():
                self._to.amend(key, partial(xids.on_recovery, needs_reset))
        for _ in range(len(self._early)):
            if (xid := self._early.popleft()).uuid:
                self._on_xid(xid)
            else:
                log.warning("XID %d came for no GPU that is known", xid.number)

    def _on_xid(self, xid: Xid, listen: Callable[[], object] = lambda: None) -> None:
        """Runs in the thread that reads from NVML's process."""
        if not (card := self._cards.get(xid.uuid)):
            self._early.append(xid)
        elif self._hears_xids and self._counted.counts(xid.number):
            rule = partial(xids.on_xids, [xid.number])
            first, *others = xids.affected(xid, card.slices)
            # `condemn` pauses after its send, which would delay any further slice.
            if xids.loses_work(xid.number) and not others:
                self._to.condemn(first, rule, listen)
            else:
                for uuid in (first, *others):
                    self._to.amend(uuid, rule)
        else:
            log.debug("XID %d leaves %s in service", xid.number, xid.uuid)
        if xid.uuid in self._cards:  # The driver may now ask for a recovery, which counts too.
            self.look_soon()

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        """An edit of the config can move the driver."""
        ours = (each for each in snapshot.placement.resources if each.kind == "nvidia")
        if (resource := next(ours, None)) and resource.source.options != self.options:
            self.options = resource.source.options
            self.look_soon()
        if self.keeper():  # What is on offer decides which daemons are wanted.
            self.look_soon()
        if self.last.cards and (advice := reply.advice(self.options, self.last.access)):
            self._advice.warn(advice)
        if (name := self.options.config_name) != self._config_name:
            self._config_name = name
            log.info("NVIDIA's config is %s", name)


def _on_mps(found: Finding | None, old: Verdicts, now: Moment) -> Verdicts:
    """A control daemon that is back needs no hold-down."""
    is_same = found and "mps" in old and old["mps"].fault.reason == found.reason
    kept = {check: verdict for check, verdict in old.items() if check != "mps" or is_same}
    return on_reading(kept, "mps", found, now, 0)
