"""Works out what a container gets, and keeps the host files that this refers to up to date."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fastdp.allocations.gate import Refused
from fastdp.allocations.replay import uses_spec
from fastdp.allocations.setup import SetsUp, patiently
from fastdp.inventory.capabilities import AddsEdits, KeepsFiles, MakesFiles
from fastdp.inventory.kind import Item
from fastdp.inventory.placement import Placement, Skipped
from fastdp.inventory.snapshot import Snapshot
from fastdp.inventory.terms import Allocation
from fastdp.model import ContainerEdits, Device, Error, Mount, Node, combine
from fastdp.runtime.calls import Pool
from fastdp.settings import Config, Extra

if TYPE_CHECKING:
    from fastdp.allocations.cdi import CdiSpec
    from fastdp.allocations.claims import Claim

log = logging.getLogger(__name__)


_SPEC_TIMEOUT = 2.0  # Seconds. The kubelet admits no other pod while it waits for us.


class Editor:
    """Thread-safe."""

    def __init__(self, config: Config, snapshot: Callable[[], Snapshot]) -> None:
        self._cdi, self._spec_config, self._snapshot = config.cdi, config.specs, snapshot
        self._keeps_links = config.bypath == "links"
        self._specs: dict[str, CdiSpec] = {}  # By resource.
        self._writers = Pool(4, "specs")

    def adds_nothing(self, item: Item) -> bool:
        """Whether a container with this item alone is sure to get just what its Device says."""
        writes_files = self._cdi or self._keeps_links
        return not (writes_files or any(item.resource.extra) or _of_kind(item, [item]))

    def for_plugin(self, items: Sequence[Item]) -> ContainerEdits:
        """For one resource's items, under the device plugin API."""
        if not items:
            return ContainerEdits()
        edits, first = _of_devices(items), items[0]
        if self._cdi and first.kind.is_hardware and self._sync_spec(first.resource.name):
            edits = self.spec(first.resource.name).edits(items, edits)
        with contextlib.suppress(Error):  # A refusal would fail the pod, but a start is retried.
            _make_files(first, items)
        return _complete(edits, first, items)

    def before_start(self, held: Sequence[Allocation]) -> None:
        """Brings the files that a container's reply names up to date. Raises Refused."""
        placement = self._snapshot().placement
        entries = list(filter(None, (placement.by_key.get(each.terms.key) for each in held)))
        for first in held[:1]:
            if uses_spec(first.holder) and not self._sync_spec(first.terms.plugin):
                raise Refused("other", "its CDI spec cannot be written")
            try:
                for unit, kind, *_ in entries:
                    if not kind.is_current(unit):
                        raise Error(f"{unit.name} has just changed")
                if entries and isinstance(kind := entries[0].kind, MakesFiles):
                    kind.make_files(first.terms.resource, [each.unit for each in entries])
                if entries and isinstance(kind := entries[0].kind, SetsUp):
                    patiently(partial(kind.before_start, held))
            except (Error, OSError) as error:
                raise Refused("other", str(error)) from None
        self.pre_start(placement.in_order([each for each in entries if isinstance(each, Item)]))

    def for_claim(self, item: Item, together: Sequence[Item]) -> ContainerEdits:
        """What `item`'s resource gives a container with these items, which are of its kind."""
        _make_files(item, together)
        return _complete(_of_devices(together), item, together)

    def needs_setup(self, claim: "Claim") -> bool:
        return any(kind.needs_setup(claim) for kind in self._setters())

    def set_up(self, claim: "Claim") -> dict[int, ContainerEdits]:
        """See `SetsUp`, as for the next."""
        edits = {at: each for kind in self._setters() for at, each in kind.set_up(claim).items()}
        for index, each in enumerate(claim.devices):
            if each.mps and not (each.admin or index in edits):
                raise Error(f"request {each.request}: MPS needs an NVIDIA GPU")
        return edits

    def tear_down(self) -> None:
        for kind in self._setters():
            kind.tear_down()

    def go_together(self, one: Item, other: Item) -> bool:
        return one.kind is other.kind

    def keeps_mounts(self, item: Item) -> bool:
        """Whether its edits mount files that are removed once nothing uses them."""
        return self._keeps_links and isinstance(item.kind, KeepsFiles)

    def spec(self, resource: str) -> "CdiSpec":
        if resource not in self._specs:
            from fastdp.allocations.cdi import CdiSpec

            self._specs.setdefault(resource, CdiSpec(resource, self._snapshot, self._spec_config))
        return self._specs[resource]

    def pre_start(self, items: Sequence[Item]) -> None:
        """Runs the hooks of a library user's resources. Raises Refused if one fails."""
        for resource in dict.fromkeys(item.resource for item in items):
            devices = {item.unit.key: item.device for item in items if item.resource == resource}
            try:
                if resource.pre_start:
                    resource.pre_start(list(devices.values()))
            except Exception as error:
                raise Refused("other", f"pre-start failed: {error}") from None

    def _setters(self) -> list[SetsUp]:
        return [kind for kind, _ in self._snapshot().placement.found if isinstance(kind, SetsUp)]

    def _sync_spec(self, resource: str) -> bool:
        writing = self._writers.submit(self.spec(resource).sync)
        try:
            return writing.result(_SPEC_TIMEOUT)
        except TimeoutError:
            writing.cancel()
            return False


def unselected(placement: Placement) -> Iterator[tuple[str, Item]]:
    """Each sound GPU that no resource has now, by its DRA name, with no more than its nodes."""
    of_kind = {kind: resource for resource, kind in placement.resources.items()}
    for unit, kind, *_ in (each for each in placement.entries if isinstance(each, Skipped)):
        if kind in of_kind and unit.hardware.dra_name and not unit.hardware.defect:
            nodes = [Node(kind.config.host.reported_path(path)) for path in unit.nodes]
            resource, device = replace(of_kind[kind], extra=Extra()), Device(unit.name, nodes=nodes)
            yield unit.hardware.dra_name, Item.of(unit, kind, resource, device)


def _make_files(item: Item, together: Sequence[Item]) -> None:
    if isinstance(item.kind, MakesFiles):
        item.kind.make_files(item.resource.name, [each.unit for each in together])


def _of_devices(items: Sequence[Item]) -> ContainerEdits:
    if items[1:]:
        _warn_of_hidden_paths(items)
    return combine([item.device for item in items])


def _of_kind(item: Item, together: Sequence[Item]) -> ContainerEdits | None:
    return item.kind.edits(item.resource, together) if isinstance(item.kind, AddsEdits) else None


def _complete(edits: ContainerEdits, item: Item, together: Sequence[Item]) -> ContainerEdits:
    if more := _of_kind(item, together):
        edits = combine([edits, more])
    if any(extra := item.resource.extra):
        edits = combine([edits, ContainerEdits(extra.nodes, extra.mounts)])
        edits = edits._replace(env={**edits.env, **dict(extra.env)})
    return edits


def _warn_of_hidden_paths(items: Sequence[Item]) -> None:
    seen: dict[str, str] = {}
    for item in items:
        paths: list[Node | Mount] = [*item.device.nodes, *item.device.mounts]
        for inside, outside in ((each.container_path, each.host_path) for each in paths):
            if (hidden := seen.setdefault(inside, outside)) != outside:
                log.warning(
                    "%s: a container gets %s and %s both at %s, and so sees only one; "
                    "end the mountPath with / to keep their names",
                    *(item.resource.name, hidden, outside, inside),
                )
