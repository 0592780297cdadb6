"""What the records outside this process say of who holds what."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from fastdp.inventory.terms import Holder, Share, Terms
from fastdp.model import Container

DraDevice = tuple[str, str, str, str]
"""A namespace, a claim in it, and the driver and name of one of the claim's devices."""


class Peers(NamedTuple):
    """The other instances of fastdp on the node."""

    offered: Sequence[Terms] = ()
    serving: Set[str] = frozenset()  # The slug of each plugin for which one has devices.
    silent: Set[str] = frozenset()  # Those of them for which it does not say what it offers.


class Reading(NamedTuple):
    """One look at the kubelet's records, and at the other instances."""

    began: float = -math.inf
    holders: Sequence[Holder] = ()  # Under the device plugin API.
    claim_users: Mapping[DraDevice, Sequence[Container]] = {}
    unrecorded: Set[DraDevice] = frozenset()  # Those that had no claim record at the time.
    lists: Mapping[str, str] | None = None
    """The kubelet's healthy IDs, by resource. As lines of one text they take a fifth the memory."""
    checkpoint_problem: str | None = None  # With one, the reading may lack holders.
    pods_problem: str | None = "it has not been asked yet"  # With one, it may have ended pods.
    peers: Peers = Peers()
    is_first: bool = False
    has_asked: bool = False  # Otherwise it took only files, and may lack the names of new pods.
    resized: Set[str] = frozenset()  # The keys of holders whose IDs have since changed in worth.


class Claims(NamedTuple):
    """The prepared claims of every driver."""

    holders: Sequence[Holder] = ()
    problem: str | None = None  # Why a record could not be read.


def dra_device(holder: Holder) -> DraDevice:
    namespace, claim = holder.share[:2] if holder.share else ("", "")
    return namespace, claim, holder.plugin, holder.ids[0]


def holders_of(reading: Reading, claims: Claims) -> Iterator[Holder]:
    """Every holder under both APIs."""
    yield from reading.holders
    recorded = set()
    for holder in claims.holders:
        recorded.add(device := dra_device(holder))
        users = tuple(reading.claim_users.get(device, ()))
        yield holder._replace(containers=users) if users else holder
    # Another driver prepared these, or their records are damaged. Each may hold a whole device.
    for device in sorted(reading.unrecorded - recorded):
        namespace, claim, driver, name = device
        users = tuple(reading.claim_users[device])
        yield Holder("/".join(device), driver, (name,), users, Share(namespace, claim))
