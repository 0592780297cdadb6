"""What a kind can do besides finding devices. It inherits from each of these that it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from fastdp.inventory.kind import Item
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Readings
from fastdp.model import Container, ContainerEdits, Use
from fastdp.settings import Resource


class AddsResources(ABC):
    @abstractmethod
    def expand(
        self, resource: Resource, units: Sequence[Unit], earlier: Resource | None
    ) -> Sequence[Resource]:
        """The resources that a configured one stands for. Must be pure.

        `earlier` is the resource that had its name in the last plan.
        """


class AddsEdits(ABC):
    @abstractmethod
    def edits(self, resource: Resource, items: Sequence[Item]) -> ContainerEdits | None:
        """What a container with these items needs besides their Devices, such as a control node."""


class ValidatesRequests(ABC):
    @abstractmethod
    def validate_request(self, resource: Resource, ids: Sequence[str]) -> None:
        """Raises Error if one container may not have all of these IDs."""


class KeepsFiles(ABC):
    @abstractmethod
    def make_files(self, resource: str, units: Sequence[Unit]) -> None:
        """Makes the host files for a container with these units, or soon raises Error."""

    @abstractmethod
    def keep_files(self, resource: str, present: Sequence[Unit]) -> None:
        """Updates the host files that earlier replies named. The kubelet replays those replies."""

    @abstractmethod
    def drop_files(self, resource: str, mounted: Callable[[], Set[str]]) -> None:
        """Removes the files that no pod needs any more. `mounted` gives the host paths in use."""


class HasSensors(ABC):
    @abstractmethod
    def sensors(self, unit: Unit) -> Callable[[], Readings] | None:
        """A function to poll for the unit's health, until its binding changes. That may block."""


class LabelsNode(ABC):
    @abstractmethod
    def labels(self, present: Sequence[Item]) -> Mapping[str, str]:
        """Node labels for its items in every resource, besides or in place of the general ones."""


class MeasuresUsage(ABC):
    @abstractmethod
    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        """Samples how hard these processes work its units."""
