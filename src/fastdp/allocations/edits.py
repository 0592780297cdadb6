"""Works out what a container gets, and keeps the host files that this refers to up to date."""

import logging
import threading
from collections.abc import Callable, Sequence, Set

from fastdp.inventory.capabilities import (
    AddsEdits,
    KeepsFiles,
    ValidatesRequests,
)
from fastdp.inventory.inventory import Inventory
from fastdp.inventory.kind import Item
from fastdp.model import ContainerEdits, Error, Mount, Node, combine
from fastdp.settings import Cdi

log = logging.getLogger(__name__)


class Editor:
    """For one resource. Thread-safe."""

    def __init__(self, inventory: Inventory, cdi: Cdi | None) -> None:
        self._inventory, self._spec = inventory, None
        if cdi:
            from fastdp.allocations.cdi import CdiSpec

            self._spec = CdiSpec(inventory, cdi)
        self._keeping = threading.Lock()  # Whoever keeps the files last has read the latest state.

    def can_grant(self, item: Item) -> bool:
        """Whether the item is of this resource's kind, even if it is another resource's."""
        return item.kind is self._inventory.snapshot.kind

    @property
    def keeps_mounts(self) -> bool:
        """Whether its grants mount files that `drop_files` could remove."""
        return self._inventory.snapshot.kind.config.bypath == "links" and isinstance(
            self._inventory.snapshot.kind, KeepsFiles
        )

    def objection(self, ids: Sequence[str]) -> str | None:
        resource, kind, _, _ = self._inventory.snapshot
        try:
            if isinstance(kind, ValidatesRequests):
                kind.validate_request(resource, ids)
        except Error as error:
            return str(error)
        return None

    def adds_nothing(self, items: Sequence[Item]) -> bool:
        """Whether their grant is sure to be just what their Devices say."""
        resource, kind, _, _ = self._inventory.snapshot
        writes_files = self._spec or self.keeps_mounts
        return not (
            writes_files
            or any(resource.extra)
            or (isinstance(kind, AddsEdits) and kind.edits(resource, items))
        )

    def grant(self, items: Sequence[Item]) -> ContainerEdits:
        grant = combine([item.device for item in items])
        if items[1:]:
            _warn_of_hidden_paths(items)
        resource, kind, _, _ = self._inventory.snapshot
        if self._spec and kind.is_hardware and self._spec.sync():
            grant = self._spec.grant(items, grant)
        if isinstance(kind, AddsEdits) and (more := kind.edits(resource, items)):
            grant = combine([grant, more])
        if any(extra := resource.extra):
            grant = combine([grant, ContainerEdits(extra.nodes, extra.mounts)])
            grant = grant._replace(env={**grant.env, **dict(extra.env)})
        return grant

    def keep_files(self) -> None:
        """The kubelet replays old replies, so the files that they name must follow the hardware.

        Raises Error if that has to be tried again.
        """
        with self._keeping:
            resource, kind, _, _ = snapshot = self._inventory.snapshot
            written = not (self._spec and kind.is_hardware) or self._spec.sync()
            if isinstance(kind, KeepsFiles):
                kind.keep_files(resource, snapshot.present())
        if not written:
            raise Error(f"the CDI spec of {resource.name} is not written")

    def drop_files(self, mounted: Callable[[], Set[str]]) -> None:
        resource, kind, _, _ = self._inventory.snapshot
        if isinstance(kind, KeepsFiles):
            kind.drop_files(resource, mounted)


def _warn_of_hidden_paths(items: Sequence[Item]) -> None:
    seen: dict[str, str] = {}
    for _, _, resource, device in items:
        paths: list[Node | Mount] = [*device.nodes, *device.mounts]
        for inside, outside in ((each.container_path, each.host_path) for each in paths):
            if (hidden := seen.setdefault(inside, outside)) != outside:
                log.warning(
                    "%s: a container gets %s and %s both at %s, and so sees only one; "
                    "end the mountPath with / to keep their names",
                    *(resource.name, hidden, outside, inside),
                )
