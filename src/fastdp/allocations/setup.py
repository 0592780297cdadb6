"""The capability of a kind whose hardware must be set up for its holders."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from fastdp.allocations.shares import Status
from fastdp.inventory.placement import Placement
from fastdp.inventory.terms import Allocation
from fastdp.model import ContainerEdits, Error

if TYPE_CHECKING:
    from fastdp.allocations.claims import Claim

T = TypeVar("T")

_PATIENCE, _POLL = 20.0, 0.02  # Seconds. The kubelet allows 30 before a start, and 45 for Prepare.


class NotYet(Error):
    """The setup is under way, so ask again soon."""


class SetsUp(ABC):
    """It makes slices, or keeps a daemon. What it makes for a claim lasts as long as the record."""

    @abstractmethod
    def needs_setup(self, claim: "Claim") -> bool:
        """Whether `set_up` makes anything, so that the record must be stored first."""

    @abstractmethod
    def set_up(self, claim: "Claim") -> Mapping[int, ContainerEdits]:
        """Returns what more the claim's devices need, by index. Raises Error or NotYet.

        It is called again and again, and is quick if all is as it should be.
        """

    @abstractmethod
    def tear_down(self) -> None:
        """Removes what no claim needs. It never fails, since a pod must be able to end."""

    @abstractmethod
    def before_start(self, held: Sequence[Allocation]) -> None:
        """Raises as `set_up` does unless a container of the device plugin API may start."""

    @abstractmethod
    def enforcement(self, held: Sequence[Allocation]) -> Status:
        """How its hardware keeps one container within these, which are of one device."""


def patiently(work: Callable[[], T]) -> T:
    """Tries again after NotYet. No lock is held meanwhile, so other pods are not held up."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return work()
        except NotYet:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL)


def in_hardware(held: Sequence[Allocation], placement: Placement) -> Status:
    """What a container's kind enforces of its share of one device."""
    entry = placement.by_key.get(held[0].terms.key) if held else None
    return entry.kind.enforcement(held) if entry and isinstance(entry.kind, SetsUp) else Status()
