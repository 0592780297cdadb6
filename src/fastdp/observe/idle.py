"""Which pods hold a GPU that nothing uses.

A shared GPU is idle only if none of its pods uses it. The times are not stored, so they start again
when fastdp restarts, as they do when a reading fails.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastdp.allocations import shares
from fastdp.inventory.terms import Allocation
from fastdp.model import Pod, Use
from fastdp.telemetry import Telemetry

_NOISE = 0.02  # A GPU that does nothing still shows a percent now and then.


class Rest(NamedTuple):
    """A time during which one pod has held a GPU, and every reading has found that unused."""

    pod: Pod
    holder: str  # Its key, since the next pod may have the same name.
    share: float
    since: float  # Unix time.
    began: float  # By the monotonic clock.
    seconds: float = 0


def is_used(reading: Telemetry, last: Telemetry | None, uses: Iterable[Use]) -> bool:
    # Work that falls between two readings often leaves a trace in the memory.
    sizes = {each.memory_used_bytes for each in (reading, last or reading)} - {None}
    per_pod = [busy for use in uses for busy in use.engines.values()]
    busy = max([reading.utilization or 0, *reading.engines.values(), *per_pod])
    return busy >= _NOISE or len(sizes) > 1


def go_on(rests: Sequence[Rest], held: Sequence[Allocation]) -> list[Rest]:
    """The rests of an unused GPU's holders, after one more reading."""
    earlier, now, found = {each[:2]: each for each in rests}, time.monotonic(), []
    for pod, share in shares.by_pod(held).items():
        holder = min(each.holder.key for each in held if pod in each.holder.pods)
        rest = earlier.get((pod, holder)) or Rest(pod, holder, share, time.time(), now)
        if share:  # A pod with admin access keeps nobody from the GPU.
            found.append(rest._replace(share=share, seconds=now - rest.began))
    return found
