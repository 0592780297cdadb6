"""The interface between a kind of device and the rest of fastdp."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastdp.host.follow import Follower
from fastdp.inventory.unit import Facts, Skip, Unit
from fastdp.inventory.verdicts import Rule
from fastdp.model import Device
from fastdp.parsing.names import unique_label
from fastdp.runtime.supervisor import Worker
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.inventory.inventory import Snapshot
    from fastdp.parsing.document import Value


class Item(NamedTuple):
    """A unit on offer."""

    unit: Unit
    kind: "Kind"
    resource: Resource
    device: Device

    def facts(self) -> Facts:
        """May block."""
        facts = self.kind.describe(self.unit)
        return facts._replace(memory=facts.memory or self.resource.memory)

    def dra_names(self) -> list[str]:
        if self.unit.hardware.dra_name:
            return [self.unit.hardware.dra_name]
        stem = self.unit.name.partition("+")[0].rpartition("/")[2]
        return [unique_label(stem, f"{self.resource.name} {each}") for each in self.device.ids]


class Reporter(Protocol):
    """All that a kind's thread may call."""

    def report(self, units: Sequence[Unit]) -> float:
        """Takes every unit that exists now. Returns the seconds within which to report again."""

    def lose(self, key: str, reason: str) -> None:
        """Tells the kubelet of a vanished unit by the quickest route: no I/O and no placement."""

    def amend(self, key: str, rule: Rule) -> None:
        """Changes a unit's faults, for an event such as a wedge."""

    def follow(self, wake: Callable[[], object]) -> Callable[[], Sequence["Snapshot"]]:
        """For a kind that is made of other kinds' devices. Returns a way to read every resource."""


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

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config

    @staticmethod
    def parse(value: "Value", config: Config) -> object:
        """Reads its key in the config file. The result becomes the resource's `source`."""
        return value.raw().strip()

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
        """Reports once, and returns the thread that goes on reporting."""
        return Follower(lambda: self.paths(resources), lambda: to.report(self.scan(resources)))

    def select(self, unit: Unit, resource: Resource) -> Device | Skip | None:
        """What the resource makes of the unit, or None if it does not ask for it. Must be pure."""
        device: Device = unit.detail
        return device

    def missing_devices(self, resource: Resource, units: Sequence[Unit]) -> Iterable[str]:
        """What the resource asks for that is absent, or is there but not a unit. May block."""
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
