"""A device list prepared for the wire, so that a change of health costs only a join."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.inventory.limits import MAX_LIST_BYTES
from fastdp.inventory.snapshot import Listed
from fastdp.model import ContainerEdits, Faults

log = logging.getLogger(__name__)

_BATCH = 1000  # IDs in one message, which takes five times the memory of its encoding.
_MAX_PREPARED_BYTES = 256 << 10  # For the lists that would follow each device's loss.


class _Encoded(NamedTuple):
    """A part of a list. Encoded messages add up to the message with all their items."""

    row: Listed
    healthy: bytes | memoryview
    unhealthy: bytes

    def under(self, faults: Faults) -> bytes | memoryview:
        own = faults.get(self.row.key)
        is_spared = own and self.row.is_held and not any(each.loses_work for each in own)
        return self.unhealthy if own and not is_spared else self.healthy


class Catalog:
    def __init__(self, rows: Sequence[Listed], previous: "Catalog | None" = None) -> None:
        self.rows = rows
        self._encoded: list[_Encoded] = []
        self._by_key: dict[str, list[_Encoded]] = defaultdict(list)
        self._left_out: list[str] = []
        room = MAX_LIST_BYTES
        for row in rows:
            known = previous._by_key.get(row.key, ()) if previous and not row.is_held else ()
            encoded = next((each for each in known if each.row == row), None) or _Encoded(
                row, _encode(row, "Healthy"), _encode(row, "Unhealthy")
            )
            if len(encoded.unhealthy) <= room:
                room -= len(encoded.unhealthy)
                self._encoded.append(encoded)
            else:
                self._left_out.append(row.ids[0])
        if self._left_out and not (previous and previous._left_out == self._left_out):
            log.error(
                "leaving out %s and their like: the list would pass 4 MiB; use fewer shares",
                ", ".join(self._left_out),
            )
        self._all_healthy = b"".join([each.healthy for each in self._encoded])
        rest = memoryview(self._all_healthy)
        for index, (row, healthy, unhealthy) in enumerate(self._encoded):
            # Each part becomes a view of the whole, which spares a copy of up to 4 MiB.
            self._encoded[index] = encoded = _Encoded(row, rest[: len(healthy)], unhealthy)
            self._by_key[row.key].append(encoded)
            rest = rest[len(healthy) :]
        self._first_losses: dict[str, bytes] = {}  # What that list becomes, by the lost unit's key.
        if len(self._by_key) * len(self._all_healthy) <= _MAX_PREPARED_BYTES:
            self._first_losses = {k: self.after_loss(self._all_healthy, k) for k in self._by_key}

    def listing(self, faults: Faults) -> bytes:
        if not faults or faults.keys().isdisjoint(self._by_key):
            return self._all_healthy
        return b"".join([each.under(faults) for each in self._encoded])

    def healthy_ids(self, faults: Faults) -> Iterator[str]:
        rows = (each.row for each in self._encoded if each.under(faults) is each.healthy)
        return chain.from_iterable(row.ids for row in rows)

    def after_loss(self, listing: bytes, key: str) -> bytes:
        """What one of this catalog's listings becomes when a device is lost."""
        if listing is self._all_healthy and key in self._first_losses:
            return self._first_losses[key]
        for row, healthy, unhealthy in self._by_key.get(key, ()):
            listing = listing.replace(healthy, unhealthy if row.lingers else b"", 1)
        return listing


def _encode(row: Listed, health: str) -> bytes:
    numa_node, parts = row.numa_node, []
    topology = None if numa_node is None else pb.TopologyInfo(nodes=[pb.NUMANode(ID=numa_node)])
    for start in range(0, len(row.ids), _BATCH):
        message = pb.ListAndWatchResponse()
        for each in row.ids[start : start + _BATCH]:
            message.devices.add(ID=each, health=health, topology=topology)
        parts.append(message.SerializeToString())
    return b"".join(parts)


def encode_edits(edits: ContainerEdits) -> bytes:
    """One container's part of an Allocate reply."""
    message = pb.AllocateResponse()
    reply = message.container_responses.add(envs=edits.env, annotations=edits.annotations)
    for node in edits.nodes:
        reply.devices.add(**vars(node))
    for mount in edits.mounts:
        reply.mounts.add(**vars(mount))
    for name in edits.cdi_devices:
        reply.cdi_devices.add(name=name)
    return message.SerializeToString()
