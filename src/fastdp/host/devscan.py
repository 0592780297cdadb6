"""The Python wrapper of csrc/devscan.c. No other module touches `ffi` or `lib`."""

import errno
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from time import monotonic, sleep
from typing import Any, NamedTuple

from fastdp._devscan import ffi, lib
from fastdp.host import pci
from fastdp.runtime.latency import note_event

CREATED: int = lib.DEVSCAN_CREATED
DELETED: int = lib.DEVSCAN_DELETED
CHANGED: int = lib.DEVSCAN_CHANGED
MISSED: int = lib.DEVSCAN_MISSED
UEVENTS_LOST: int = lib.DEVSCAN_UEVENTS_LOST
WOKEN: int = lib.DEVSCAN_WOKEN
REMOVED: int = lib.DEVSCAN_REMOVED
WEDGED: int = lib.DEVSCAN_WEDGED
RESET_BEGUN: int = lib.DEVSCAN_RESET_BEGUN
RESET_DONE: int = lib.DEVSCAN_RESET_DONE
AER_BEGUN: int = lib.DEVSCAN_AER_BEGUN
AER_FAILED: int = lib.DEVSCAN_AER_FAILED
AER_DONE: int = lib.DEVSCAN_AER_DONE
SIGNALS = frozenset({WEDGED, RESET_BEGUN, RESET_DONE, AER_BEGUN, AER_FAILED, AER_DONE})

ENTRIES: int = lib.DEVSCAN_ENTRIES
ATTRIBUTES: int = lib.DEVSCAN_ATTRIBUTES
CONTENT: int = lib.DEVSCAN_CONTENT

_QUIET = 300  # Microseconds with no deletion, after which a group of losses is over.
_LONGEST_GROUP = 0.002  # Seconds after which it is over regardless.

Losses = Mapping[str, str]
"""Why each unit is lost, by its key."""


class Alarms(NamedTuple):
    """What the deletion of each name means, and whom to tell."""

    lose: Callable[[str, str, Callable[[], Iterable[Losses]]], object]
    losses: Mapping[str, tuple[str, str]]  # A unit's key, and why it is lost.


class CardNode(NamedTuple):
    name: str
    present: bool
    linked: bool  # udev has made its by-path link.
    group: int
    birth: tuple[int, int]  # Inode and birth time, which change when the node is recreated.


class Partition(NamedTuple):
    """A card's part of an AMD GPU, which may be all of it. A scan does not fill this in."""

    gpu: "Card"
    mode: str  # Like cpx_nps4, or empty for a GPU without modes.
    node_modes: tuple[str, ...]  # The modes of all the GPUs on this node.
    is_divided: bool
    memory: int | None
    compute: tuple[int, int] = (0, 0)  # Its SIMD units and compute units, if KFD shows them.


class Card(NamedTuple):
    """A DRM card or an NPU, as sysfs and /dev show it."""

    name: str
    address: str  # the PCI address, or a platform device's name
    devpath: str
    driver: str | None
    vendor: int | None
    device_id: int | None
    numa_node: int | None
    vfs: int | None  # enabled virtual functions; None unless it is an SR-IOV PF
    is_vf: bool
    nodes: tuple[CardNode, ...]  # the primary node, then any render node
    partition: Partition | None = None

    @property
    def gpu(self) -> "Card":
        """The card with the bus device: for a partition, the first card of its GPU."""
        return self.partition.gpu if self.partition else self

    @property
    def is_amd(self) -> bool:
        return self.driver == "amdgpu" or self.is_xcp

    @property
    def is_xcp(self) -> bool:
        """Whether amdgpu made it for a further partition, which may not be in use."""
        return self.address.startswith("amdgpu_xcp")

    @property
    def is_npu(self) -> bool:
        return self.name.startswith("accel")

    @property
    def folder(self) -> str:
        """Where in /dev its nodes are."""
        return "accel" if self.is_npu else "dri"

    @property
    def missing_nodes(self) -> list[str]:
        return [node.name for node in self.nodes if not node.present]

    @property
    def ancestry(self) -> tuple[str, ...]:
        """The PCI root and each bridge above the card, from the top."""
        return pci.ancestry(self.devpath)


class Tree:
    """A /sys and a /dev to read cards from."""

    def __init__(self, sys: str, dev: str) -> None:
        self._roots = os.fsencode(os.path.realpath(sys)), os.fsencode(dev)
        self._cards = ffi.new("struct devscan_card[]", 8)

    def scan(self) -> list[Card]:
        """Every card, in the order of their numbers."""
        while True:
            count = _check(lib.devscan_scan(*self._roots, self._cards, len(self._cards)))
            if count <= len(self._cards):
                break
            # An exact fit would scan again and again for as long as VFs keep appearing.
            self._cards = ffi.new("struct devscan_card[]", 2 * count)
        cards = [_card(self._cards[index]) for index in range(count)]
        return sorted(cards, key=lambda card: (card.is_npu, len(card.name), card.name))

    def probe(self, name: str) -> Card | None:
        """The card whose primary node has this name."""
        result = lib.devscan_probe(*self._roots, os.fsencode(name), self._cards)
        if result == -errno.ENODEV:
            return None
        _check(result)
        return _card(self._cards[0])


def _card(raw: Any) -> Card:
    primary, render = _node(raw.primary), _node(raw.render)
    devpath = _text(raw.devpath)
    address = devpath.rpartition("/")[2]
    vendor, device_id, numa_node, vfs = raw.vendor, raw.device, raw.numa_node, raw.vfs
    return Card(
        primary.name,
        primary.name if address == "device" else address,  # a hand-made tree with no link
        devpath,
        _text(raw.driver) or None,
        None if vendor < 0 else vendor,
        None if device_id < 0 else device_id,
        None if numa_node < 0 else numa_node,
        None if vfs < 0 else vfs,
        raw.is_vf,
        (primary, render) if render.name else (primary,),
    )


def _node(raw: Any) -> CardNode:
    return CardNode(_text(raw.name), raw.present, raw.linked, raw.group, (raw.inode, raw.born_ns))


class Waiter:
    """inotify and uevents, waited for with the GIL released. Only `wake` is thread-safe."""

    def __init__(self) -> None:
        waiter = lib.devscan_create()
        if not waiter:
            _check(-ffi.errno)
        self._waiter: Any = ffi.gc(waiter, lib.devscan_destroy)
        self._event = ffi.new("struct devscan_event *")
        self._name = self._event.name
        self._deleted = ffi.new("char[]", 1024)  # Room for the names of one group of deletions.
        self._alarmed: Set[int] = frozenset()
        self._losses: dict[bytes, tuple[str, str]] = {}
        self._read_ahead = deque[bytes]()  # Deleted names, under the watch of `_event`.

    def set_alarms(self, watches: Set[int], alarms: Alarms) -> None:
        """When one of their names leaves one of these watches, `wait` first reports the loss."""
        self._alarmed, self._lose = watches, alarms.lose
        self._losses = {os.fsencode(name): each for name, each in alarms.losses.items()}

    def watch(self, path: str, interest: int) -> int:
        return _check(lib.devscan_watch(self._waiter, os.fsencode(path), interest))

    def unwatch(self, watch: int) -> None:
        lib.devscan_unwatch(self._waiter, watch)

    def listen(self) -> None:
        _check(lib.devscan_listen(self._waiter))

    def wait(self, timeout: float) -> tuple[int, int, str] | None:
        """The next event's kind, watch and name, or None after `timeout` seconds."""
        if self._read_ahead:
            return DELETED, self._event.watch, os.fsdecode(self._read_ahead.popleft())
        milliseconds = -1 if timeout > 1e6 else math.ceil(timeout * 1000) if timeout > 0 else 0
        event = self._event
        result = lib.devscan_wait(self._waiter, milliseconds, event)
        if result > 0:
            kind, watch = event.kind, event.watch
            loss = kind == DELETED and self._losses.get(ffi.string(self._name))
            if loss and watch in self._alarmed:
                note_event()
                self._lose(loss[0], loss[1], self._more_losses)
            return kind, watch, _text(self._name)
        _check(result)
        return None

    def _more_losses(self) -> Iterator[Losses]:
        """Listens for the deletions that directly follow, and keeps their names for `wait`."""
        sleep(0.00001)  # The kubelet may be waiting for this core, to read the first loss.
        watch, buffer, until = self._event.watch, self._deleted, monotonic() + _LONGEST_GROUP
        while size := lib.devscan_deletions(self._waiter, watch, _QUIET, buffer, len(buffer)):
            names = ffi.string(buffer, size - 1).split(b"/")
            self._read_ahead += names
            # A unit's first deletion gives its reason.
            yield dict(filter(None, map(self._losses.get, reversed(names))))
            if monotonic() > until:
                return

    def detail(self) -> str:
        """The detail of the last uevent: for a wedge, the ways to recover."""
        return _text(self._event.detail)

    def wake(self) -> None:
        if waiter := self._waiter:  # This reference keeps it alive if `close` runs now.
            lib.devscan_wake(waiter)

    def close(self) -> None:
        self._waiter = None


def spare_memory() -> None:
    """Tunes malloc for the whole process, so only the command does it, and not the library."""
    lib.devscan_spare_memory()


def _text(chars: Any) -> str:
    return str(ffi.string(chars), "utf-8", "surrogateescape")


def _check(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
