"""Cordons by annotation: `cordon.fastdp/DEVICE: REASON` on the Node."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastdp.cluster.events import Event
from fastdp.cluster.node import NodeWatch, state_path
from fastdp.health.board import Board
from fastdp.host import statefile
from fastdp.inventory.lookup import look_up
from fastdp.model import Error, Fault
from fastdp.parsing import values
from fastdp.runtime.latency import HEAD_START
from fastdp.runtime.periodic import Periodic

log = logging.getLogger(__name__)

PREFIX = "cordon.fastdp/"
_MAX_REASON = 512


class Cordon(NamedTuple):
    reason: str
    since: float
    targets: tuple[str, ...] = ()
    """What its name meant when it first matched. A name like card0 can pass to another GPU."""


class NodeCordons:
    """They are stored, so that they hold through a start during an API outage."""

    def __init__(
        self, watch: NodeWatch, board: Board, state_dir: str, record: Callable[[Event], None]
    ) -> None:
        self._watch, self._board, self._record = watch, board, record
        self._path, self._lock = state_path(state_dir, "cordons"), threading.Lock()
        self._cordons = statefile.load(self._path, _decode)
        self._unmatched: set[str] = set()
        self.worker = Periodic("apply the node's cordons", self._sync, 3600, HEAD_START)
        # This is a second thread, so that a hung or full disk holds up no cordon.
        self.saver = Periodic("store the node's cordons", self._save, 3600)
        watch.subscribe(self.worker.wake)

    def apply(self) -> None:
        """Call it before new devices are offered. It waits for no disk or server."""
        with self._lock:
            metadata = self._watch.metadata
            cordons = self._read(metadata["annotations"]) if metadata else self._cordons
            if cordons is None:
                return
            self._cordons = {name: self._pin(name, each) for name, each in cordons.items()}
            faults: dict[str, tuple[Fault, ...]] = {}
            for name, (reason, since, targets) in self._cordons.items():
                text = f"cordoned by annotation: {reason}" if reason else "cordoned by annotation"
                for target in targets or [_spelled_out(name)]:
                    faults[target] = (*faults.get(target, ()), Fault("cordon", text, since))
            self._board.set_faults("annotation", faults)

    def _read(self, annotations: Mapping[str, str]) -> dict[str, Cordon]:
        cordons = {}
        for key, text in annotations.items():
            if key.startswith(PREFIX):
                name, reason = key.removeprefix(PREFIX), " ".join(text.split())[:_MAX_REASON]
                old = (self._cordons or {}).get(name, Cordon("", time.time()))
                cordons[name] = old._replace(reason=reason)
        return cordons

    def _pin(self, name: str, cordon: Cordon) -> Cordon:
        if cordon.targets:
            return cordon
        entries = self._board.placement.entries
        matches = look_up(entries, name) | look_up(entries, _spelled_out(name))
        return cordon._replace(targets=tuple(matches))

    def _sync(self) -> None:
        self.apply()
        if (cordons := self._cordons) is None:
            return
        unmatched = {name for name, cordon in cordons.items() if not cordon.targets}
        for name in sorted(unmatched - self._unmatched):
            known = ", ".join(str(entry.unit) for entry in self._board.placement.entries[:16])
            message = f"the annotation {PREFIX}{name} matches no device; there is {known or 'none'}"
            log.warning("%s", message)
            self._record(Event("Warning", "CordonMatchesNoDevice", message))
        self._unmatched = unmatched
        self.saver.wake()

    def _save(self) -> None:
        if (cordons := self._cordons) is not None:
            statefile.save(self._path, {"cordons": {n: c._asdict() for n, c in cordons.items()}})


def _spelled_out(name: str) -> str:
    """An annotation's key cannot have a colon, so 0000-03-00.0 stands for 0000:03:00.0."""
    try:
        return values.address(name)
    except Error:
        return name


def _decode(record: dict[str, Any]) -> dict[str, Cordon]:
    return {
        name: Cordon(str(each["reason"]), float(each["since"]), tuple(map(str, each["targets"])))
        for name, each in record["cordons"].items()
    }
