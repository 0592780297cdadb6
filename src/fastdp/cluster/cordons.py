"""Cordons by annotation: `cordon.fastdp/DEVICE: REASON` on the Node, or `drain.fastdp/DEVICE`."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fastdp.cluster.events import Event
from fastdp.cluster.node import NodeWatch, state_path
from fastdp.health.cordons import cordon_fault
from fastdp.host import statefile
from fastdp.inventory.lookup import look_up
from fastdp.inventory.placement import Entry
from fastdp.inventory.snapshot import Snapshot
from fastdp.model import Error, Fault, Faults
from fastdp.parsing import values

log = logging.getLogger(__name__)

_CORDON, _DRAIN = "cordon.fastdp/", "drain.fastdp/"
_MAX_REASON = 512


class Cordon(NamedTuple):
    reason: str
    since: float
    targets: tuple[str, ...] = ()
    """What its name meant when it first matched. A name like card0 can pass to another GPU."""
    drains: bool = False


class NodeCordons:
    """They are stored, so that they hold through a start during an API outage."""

    def __init__(
        self,
        watch: NodeWatch,
        snapshot: Callable[[], Snapshot],
        state_dir: str,
        writer: statefile.Writer,
        *,
        on_faults: Callable[[Faults], None],
        record: Callable[[Event], None],
    ) -> None:
        self._watch, self._snapshot, self._writer = watch, snapshot, writer
        self._on_faults, self._record = on_faults, record
        self._path, self._lock = state_path(state_dir, "cordons"), threading.Lock()
        self._cordons = statefile.load(self._path, _decode)
        self._unmatched: set[str] = set()

    def apply(self) -> None:
        """Call it when the annotations or the devices change. It waits for no disk or server."""
        with self._lock:
            metadata, entries = self._watch.metadata, self._snapshot().placement.entries
            cordons = self._read(metadata["annotations"]) if metadata else self._cordons
            if cordons is None:
                return
            cordons = {name: _pin(name, each, entries) for name, each in cordons.items()}
            self._on_faults(_faults(cordons))
            self._warn_of_unmatched(cordons, entries)
            if cordons != self._cordons:
                fields = {"cordons": {name: each._asdict() for name, each in cordons.items()}}
                self._writer.save(self._path, fields, "the node's cordons")
            self._cordons = cordons

    def targets(self) -> dict[str, tuple[str, ...]]:
        """The names under which each annotation cordons. Every later snapshot shows them."""
        self.apply()
        return {name: _targets(name, each) for name, each in (self._cordons or {}).items()}

    def _read(self, annotations: Mapping[str, str]) -> dict[str, Cordon]:
        cordons = {}
        for key, text in sorted(annotations.items()):  # A drain sorts last, and so wins.
            if key.startswith((_CORDON, _DRAIN)):
                name, reason = key.partition("/")[2], " ".join(text.split())[:_MAX_REASON]
                old = (self._cordons or {}).get(name, Cordon("", time.time()))
                cordons[name] = old._replace(reason=reason, drains=key.startswith(_DRAIN))
        return cordons

    def _warn_of_unmatched(self, cordons: Mapping[str, Cordon], entries: Sequence[Entry]) -> None:
        unmatched = {name for name, cordon in cordons.items() if not cordon.targets}
        for name in sorted(unmatched - self._unmatched):
            known = ", ".join(str(entry.unit) for entry in entries[:16])
            key = (_DRAIN if cordons[name].drains else _CORDON) + name
            message = f"the annotation {key} matches no device; there is {known or 'none'}"
            log.warning("%s", message)
            self._record(Event("Warning", "CordonMatchesNoDevice", message))
        self._unmatched = unmatched


def _pin(name: str, cordon: Cordon, entries: Sequence[Entry]) -> Cordon:
    if cordon.targets:
        return cordon
    matches = look_up(entries, name) | look_up(entries, _spelled_out(name))
    return cordon._replace(targets=tuple(matches))


def _faults(cordons: Mapping[str, Cordon]) -> Faults:
    faults: dict[str, tuple[Fault, ...]] = {}
    for name, each in cordons.items():
        cordon = cordon_fault(each.reason, each.since, drains=each.drains, how=" by annotation")
        for target in _targets(name, each):
            faults[target] = (*faults.get(target, ()), cordon)
    return faults


def _targets(name: str, cordon: Cordon) -> tuple[str, ...]:
    return cordon.targets or (_spelled_out(name),)


def _spelled_out(name: str) -> str:
    """An annotation's key cannot have a colon, so 0000-03-00.0 stands for 0000:03:00.0."""
    try:
        return values.address(name)
    except Error:
        return name


def _decode(record: dict[str, Any]) -> dict[str, Cordon]:
    return {
        name: Cordon(
            str(each["reason"]),
            float(each["since"]),
            tuple(map(str, each["targets"])),
            each.get("drains") is True,
        )
        for name, each in record["cordons"].items()
    }
