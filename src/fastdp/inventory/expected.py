"""Compares the GPUs that a resource has with the number that its `expect` names."""

from collections.abc import Iterator
from typing import NamedTuple

from fastdp.inventory.snapshot import Snapshot


class Count(NamedTuple):
    resource: str
    found: int
    expected: int

    def __str__(self) -> str:
        gpus = f"{self.expected} GPU{'s' * (self.expected != 1)}"
        return f"{self.resource} has {self.found} of the {gpus} that it expects"


def counts(snapshot: Snapshot) -> Iterator[Count]:
    """A GPU counts once, whatever its shares, slices, partitions or VFs, and healthy or not."""
    placement = snapshot.placement
    # The resources that a kind adds for a configured one carry its expectation.
    wanted = {r.expects for r in placement.resources if r.kind not in placement.pending}
    for expects in sorted(filter(None, wanted)):
        items = (item for item in placement.offers if item.resource.expects == expects)
        gpus = {placement.parent(item.unit) or item.unit.key for item in snapshot.present(items)}
        yield Count(expects[0], len(gpus), expects[1])


def shortfalls(snapshot: Snapshot) -> list[Count]:
    return [each for each in counts(snapshot) if each.found < each.expected]
