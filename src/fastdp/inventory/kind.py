"""The interface between a kind of device and the rest of fastdp."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastdp.host import boot_id
from fastdp.host.devscan import Losses
from fastdp.host.follow import Follower
from fastdp.inventory.terms import Terms, naming, parts_of
from fastdp.inventory.unit import Facts, Skip, Unit
from fastdp.inventory.verdicts import Readings, Rule
from fastdp.model import Device
from fastdp.parsing.names import unique_label
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.inventory.snapshot import Snapshot
    from fastdp.parsing.document import Value


class Item(NamedTuple):
    """A unit that a resource has taken."""

    unit: Unit
    kind: "Kind"
    resource: Resource
    device: Device
    ids: Sequence[str]
    """What the kubelet asks for: its Device's IDs or, under DRA, the names of DRA devices."""
    terms: Terms

    @classmethod
    def of(cls, unit: Unit, kind: "Kind", resource: Resource, device: Device) -> "Item":
        config = kind.config
        plugin, dra = (
            config.plugin(resource, unit.hardware.vendor),
            config.for_resource(resource).dra,
        )
        ids = _dra_names(unit, resource, device) if dra else device.ids
        setup = kind.setup(unit, resource)
        terms = Terms(
            plugin=plugin,
            naming=naming(
                plugin, unit, ids, setup, shareable=bool(dra and dra.share) and is_shareable(unit)
            ),
            resource=resource.name,
            device=unit.name,
            key=unit.key,
            shares=len(ids),
            parts=parts_of(unit),
            nodes=frozenset(unit.nodes if kind.is_hardware and device.nodes else ()),
            numa_node=device.numa_node,
            boot_id=boot_id(config.host) if dra else "",
            kind=kind.name,
            shared=frozenset((part.name, other) for part, other in unit.shared),
            handle=_handle(unit, device),
            setup=setup,
        )
        return cls(unit, kind, resource, device, ids, terms)

    def facts(self) -> Facts:
        """May block."""
        facts = self.kind.describe(self.unit)
        return facts._replace(memory=self.resource.memory or facts.memory)

    def dra_names(self) -> list[str]:
        """Those that it has under DRA, whichever API serves it."""
        return _dra_names(self.unit, self.resource, self.device)


def is_shareable(unit: Unit) -> bool:
    """Before 1.36.2, the scheduler forgets the counters that a shared device uses."""
    return bool(unit.hardware.dra_name) and not unit.hardware.cut


def _handle(unit: Unit, device: Device) -> str:
    if not (handle := unit.hardware.handle):
        return ""
    texts = [*device.env.values(), *device.annotations.values(), *device.cdi_devices]
    texts += (mount.container_path for mount in device.mounts)
    return handle if any(re.split("[=/]", text)[-1] == handle for text in texts) else ""


def _dra_names(unit: Unit, resource: Resource, device: Device) -> list[str]:
    if unit.hardware.dra_name:
        return [unit.hardware.dra_name]
    stem = unit.name.partition("+")[0].rpartition("/")[2]
    return [unique_label(stem, f"{resource.name} {each}") for each in device.ids]


class Reporter(Protocol):
    """All that a kind's thread may call."""

    is_alone: bool
    """No other kind's devices would wait for a slow first report."""

    def report(
        self, units: Sequence[Unit], readings: Mapping[str, Readings] = ..., *, failed: bool = ...
    ) -> float:
        """Takes every unit that exists now. Returns the seconds within which to report again.

        `readings` are by key. No list shows a new unit without them. `failed` says that
        the driver does not answer, so a unit that is left out may still exist.
        """

    def lose(self, key: str, reason: str, more: Callable[[], Iterable[Losses]] = ...) -> None:
        """Tells the kubelet of a vanished unit by the quickest route: no I/O and no placement.

        `more` may listen for a moment, and yields the losses that follow.
        """

    def amend(self, key: str, rule: Rule) -> None:
        """Changes a unit's faults, for an event such as a wedge."""

    def condemn(self, key: str, rule: Rule, listen: Callable[[], object]) -> None:
        """Like `amend`, and quicker, for a rule that is sure to add a fault that loses work.

        `listen` waits a moment, or until the next event. That leaves the core to the kubelet.
        """

    def follow(self, follower: Callable[["Snapshot"], object]) -> Callable[[], "Snapshot"]:
        """For a kind that is made of other kinds' devices. Returns a way to read the snapshot."""


class Kind(ABC):
    """A kind of device. Only `scan` is required.

    The other defaults suit a kind that finds devices for one resource at a time, and puts each
    Device in its unit's `detail`. `capabilities.py` has what else a kind can do.
    """

    is_hardware = False
    options: tuple[str, ...] = ()
    """Which of the config keys `shares` and `memory` go with it."""
    sits_on: tuple[str, ...] = ()
    """The kinds that watch the hardware in its units' `on`. They run whenever this one does."""
    vendor: int | None = None
    """The maker of all its units, if there is just one."""
    monitors: int | None = None
    """The vendor whose every GPU its containers may open, although they hold none."""

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config

    @staticmethod
    def parse(value: "Value", config: Config) -> object:
        """Reads its key in the config file. The result becomes the resource's `source`."""
        return value.raw().strip()

    def validate(self, resource: Resource) -> None:  # noqa: B027
        """Raises Error if the resource cannot be served with the daemon's other settings."""

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        """The sets of its resources that share one scan and one thread."""
        return [(resource,) for resource in resources]

    @abstractmethod
    def scan(self, resources: Sequence[Resource]) -> Sequence[Unit]:
        """What exists now, for one batch. On Error or OSError, the last good result stays."""

    def paths(self, resources: Sequence[Resource]) -> Iterable[str]:
        """The files and directories whose changes call for a scan."""
        return ()

    def watch(self, resources: Sequence[Resource], to: Reporter) -> Worker:
        """Reports once, and returns the thread that goes on reporting.

        Hardware that is slow to answer may leave the first report to that thread.
        """
        return Follower(lambda: self.paths(resources), lambda: to.report(self.scan(resources)))

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        """What the resource makes of the unit, or None if it does not ask for it. Must be pure."""
        device: Device = unit.detail
        return device

    def setup(self, unit: Unit, resource: Resource) -> str:
        """Names what it keeps running for the unit's holders, if anything. Must be pure.

        Another name means other terms. A reply of the device plugin API must mention it.
        """
        return ""

    def may_own(self, unit: Unit) -> bool:
        """Whether another kind's unit may be one of its devices. Asked until its first report."""
        return False

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> Iterable[str]:
        """What the resource asks for that is absent, or is there but not a unit. May block.

        `others` has every resource of this kind.
        """
        return ()

    def is_current(self, unit: Unit) -> bool:
        """False if the hardware has changed, and its thread has yet to say so. Must not block."""
        return True

    def problem(self) -> str | None:
        """Why it may lack a unit for hardware that has the right driver."""
        return None

    def names(self, unit: Unit) -> Iterable[str | int | None]:
        """The addresses and PCI device IDs by which a setting can mean the unit."""
        return [unit.address]

    def excluded(self, resource: Resource) -> Iterable[str | int]:
        """The names that the resource leaves out."""
        return ()

    def warnings(self, unit: Unit) -> Iterable[str]:
        """What ails the unit without taking it out of service."""
        return ()

    def describe(self, unit: Unit) -> Facts:
        """May block."""
        return Facts(self.name, {"name": unit.name})


class HardwareKind(Kind):
    """GPUs or the like, which exist whatever the resources ask for.

    They are placed first, go into CDI specs, and stay listed for a while when lost.
    """

    is_hardware = True

    def batches(self, resources: Sequence[Resource]) -> Iterable[tuple[Resource, ...]]:
        return [()]

    @abstractmethod
    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None: ...
