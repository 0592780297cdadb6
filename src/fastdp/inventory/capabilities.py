"""What a kind can do besides finding devices. It inherits from each of these that it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING

from fastdp.inventory.kind import Item
from fastdp.inventory.unit import Unit
from fastdp.inventory.verdicts import Readings
from fastdp.model import Container, ContainerEdits, Fault, Use
from fastdp.settings import Resource

if TYPE_CHECKING:
    from fastdp.telemetry import Telemetry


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


class MakesFiles(ABC):
    @abstractmethod
    def make_files(self, resource: str, units: Sequence[Unit]) -> None:
        """Makes the host files for a container with these units, or soon raises Error."""


class KeepsFiles(MakesFiles):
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


class HasTelemetry(ABC):
    @abstractmethod
    def telemetry(self, unit: Unit) -> Callable[[], "Telemetry"] | None:
        """Like `sensors`, for a whole GPU's readings. The function raises Error or OSError."""


class ReviewsFaults(ABC):
    @abstractmethod
    def review(self, fault: Fault) -> Fault | None:
        """What a stored fault amounts to under the present settings."""


class HoldsDriver(ABC):
    """It keeps a driver open, which a reset or an upgrade cannot bear."""

    @abstractmethod
    def pause(self) -> bool:
        """Takes its units out of service and lets go. False if it has no driver. Raises Error."""

    @abstractmethod
    def resume(self) -> bool:
        """Returns whether it was paused."""


class Repairs(ABC):
    """It can reset its hardware. Each method may block, and raises Error or OSError."""

    cures: tuple[str, ...]
    """Those of `CURES` that it can apply, mildest first."""
    helpers: tuple[str, ...] = ()
    """The programs that may have the hardware open, since they let go for a reset."""

    @abstractmethod
    def reach(self, unit: Unit, units: Sequence[Unit]) -> Set[str]:
        """The keys or addresses of all that a repair disturbs. Raises Error if none may be made."""

    @abstractmethod
    def settings(self, unit: Unit, units: Sequence[Unit]) -> Mapping[str, str]:
        """All that the next two need. It is stored, so another process may do the restoring."""

    @abstractmethod
    def repair(self, settings: Mapping[str, str], cure: str) -> None:
        """`restore` follows, whether this returns, raises or is killed."""

    @abstractmethod
    def restore(self, settings: Mapping[str, str]) -> None:
        """Puts back whatever `repair` may have changed. Doing it again does no harm."""


class LabelsNode(ABC):
    @abstractmethod
    def labels(
        self, present: Sequence[Item], units: Sequence[Unit], resources: Sequence[Resource]
    ) -> Mapping[str, str]:
        """Node labels, besides or in place of the general ones. All three are the kind's own."""


class MeasuresUsage(ABC):
    @abstractmethod
    def usage(self, processes: Iterable[tuple[int, Container]]) -> Iterable[Use]:
        """Samples how hard these processes work its units."""
