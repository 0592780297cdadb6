"""One resource on offer to the kubelet, through either of its APIs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from fastdp.allocations.edits import Editor
from fastdp.health.counters import Counters
from fastdp.inventory.inventory import Inventory
from fastdp.inventory.kind import Item
from fastdp.model import Share


class Offer(ABC):
    """Nothing is visible outside the process until `open`."""

    def __init__(self, inventory: Inventory, editor: Editor, counters: Counters) -> None:
        self.name = inventory.snapshot.resource.name
        self.inventory, self.editor, self.counters = inventory, editor, counters

    @property
    @abstractmethod
    def listening(self) -> bool:
        """Whether the kubelet is connected."""

    @abstractmethod
    def unready(self) -> str | None:
        """Why pods cannot have the resource yet."""

    @abstractmethod
    def defers(self) -> bool:
        """Whether another instance serves the resource, and so owns its files on the host."""

    @abstractmethod
    def open(self) -> None:
        """Is called again after each config edit."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def mounted(self) -> Set[str]:
        """The host paths that pods have, or would get if restarted. Raises Error if unknown."""

    def shares(self, withdrawn: Sequence[Item] = ()) -> list[Share] | None:
        """What claims hold of it, and of devices that it had. None unless it uses DRA."""
        return None
