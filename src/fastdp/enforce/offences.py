"""Which pods use more of a GPU than they hold, and since when. Nothing here does any I/O.

Each doubt favours the pod, so a hostile one can avoid eviction. Only a dmem limit stops that.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fastdp.allocations.shares import (
    TOLERANCE,
    Status,
    Tenant,
    by_container,
    memory_of,
    part_of,
    vram_in,
)
from fastdp.inventory.terms import Allocation
from fastdp.model import Use
from fastdp.runtime.text import gibibytes

MIN_SAMPLES = 3  # In a row, before a pod is so much as warned.


class Gpu(NamedTuple):
    """One device in one sample."""

    name: str
    vram: int | None
    allocations: Sequence[Allocation]
    uses: Sequence[Use]


class Offence(NamedTuple):
    tenant: Tenant
    of: str  # "memory" or "compute".
    excess: float  # In bytes, or as a part of an engine's time.
    description: str
    containers: frozenset[str]  # Those of the pod that use the GPU.

    @property
    def key(self) -> tuple[Tenant, str]:
        return self.tenant, self.of


class Findings(NamedTuple):
    """What one sample shows."""

    offences: list[Offence]
    statuses: dict[Tenant, Status]  # For every pod that uses a GPU.


class _Account(NamedTuple):
    """What a pod holds of a GPU, and what it uses."""

    part: float
    allowed: int | None  # Bytes, like `used`.
    used: int | None
    engines: Mapping[str, float]
    containers: frozenset[str]
    exempt: str | None


def examine(gpus: Sequence[Gpu], *, compute: bool) -> Findings:
    findings = Findings([], {})
    for gpu in gpus:
        uses = defaultdict(list)
        for use in gpu.uses:
            uses[Tenant(use.container.namespace, use.container.pod, gpu.name)].append(use)
        accounts = {tenant: _account(tenant, gpu, own) for tenant, own in uses.items()}
        for tenant, account in accounts.items():
            findings.statuses[tenant] = status = _status(account, compute=compute)
            if "evict" in status.by:
                findings.offences.extend(_over_memory(tenant, account))
            if "compute" in status.by:
                others = [other for each, other in accounts.items() if each != tenant]
                findings.offences.extend(_over_compute(tenant, account, others))
    return findings


def _account(tenant: Tenant, gpu: Gpu, uses: Sequence[Use]) -> _Account:
    holders = {c: own for c, own in by_container(gpu.allocations).items() if c[:2] == tenant[:2]}
    held = [each for own in holders.values() for each in own]
    part, allowed = part_of(held), memory_of(held, gpu.vram)
    exempt = None
    if not {use.container for use in uses} <= holders.keys():
        # That may be a monitor, a privileged pod or an init container.
        exempt = "the kubelet lists no share for a container that uses the GPU"
    elif any(each.holder.share and not each.holder.share.uid for each in held):
        exempt = "one of its claims has no readable record"
    elif doubts := [use.doubt for use in uses if use.doubt]:
        exempt = doubts[0]
    elif not all(each.part for each in held):
        exempt = "it has admin access"
    elif round(part, 6) >= 1:
        exempt = "it holds the whole GPU"
    engines: Counter[str] = Counter()
    for use in uses:
        engines.update(use.engines)
    containers = frozenset(use.container.container for use in uses)
    may_borrow = any(any(u.shared_vram) for u in gpu.uses if u.container[:2] != tenant[:2])
    used = _least_vram(uses, may_borrow=may_borrow)
    return _Account(part, allowed, used, engines, containers, exempt)


def _least_vram(uses: Sequence[Use], *, may_borrow: bool) -> int | None:
    """A shared buffer shows in each file that has it, so only the largest such amount counts.

    If another pod has shared buffers too, they may all be that pod's, and none counts.
    """
    if not (sizes := [size for use in uses if (size := vram_in(use.memory)) is not None]):
        return None
    shared = sorted(size for use in uses for size in use.shared_vram)
    return sum(sizes) - sum(shared if may_borrow else shared[:-1])


def _status(account: _Account, *, compute: bool) -> Status:
    if account.exempt:
        return Status(notes=(f"no eviction: {account.exempt}",))
    by = ("compute",) if compute and account.engines else ()
    if account.allowed is None:
        return Status(by, ("no eviction for memory: the GPU's size is unknown",))
    if account.used is None:
        return Status(by, ("no eviction for memory: the driver reports no VRAM",))
    return Status(("evict", *by))


def _over_memory(tenant: Tenant, account: _Account) -> Iterator[Offence]:
    used, allowed = account.used or 0, account.allowed or 0
    if used > allowed:
        text = f"uses {gibibytes(used)} of {tenant.device}'s memory and holds {gibibytes(allowed)}"
        yield Offence(tenant, "memory", used - allowed, text, account.containers)


def _over_compute(
    tenant: Tenant, account: _Account, others: Sequence[_Account]
) -> Iterator[Offence]:
    """Spare capacity is free: only an engine on which a holder gets less than its share counts."""
    short = [o for o in others if not o.exempt and max(o.engines.values(), default=0) < o.part]
    wanted = {name for other in short for name, busy in other.engines.items() if busy > TOLERANCE}
    busy = min(1.0, max((account.engines.get(name, 0) for name in wanted), default=0))
    if busy > account.part + TOLERANCE:
        text = (
            f"uses {busy:.0%} of {tenant.device} and holds {account.part:.0%}, "
            "while another pod is busy and under its share"
        )
        yield Offence(tenant, "compute", busy - account.part, text, account.containers)


class Streak(NamedTuple):
    """An offence that every sample from `first` to `last` has shown."""

    offence: Offence
    first: float
    last: float
    samples: int


Streaks = Mapping[tuple[Tenant, str], Streak]


def extend(streaks: Streaks, offences: Sequence[Offence], now: float, max_gap: float) -> Streaks:
    """After a gap in the samples a streak starts again, since the pod may have behaved in it."""
    extended = {}
    for offence in offences:
        old = streaks.get(offence.key)
        if old and 0 < now - old.last <= max_gap:
            extended[offence.key] = Streak(offence, old.first, now, old.samples + 1)
        else:
            extended[offence.key] = Streak(offence, now, now, 1)
    return extended
