"""A GPU's compute mode."""

import contextlib
from collections.abc import Mapping

from fastdp.nvml.client import Nvml
from fastdp.nvml.records import Failure

EXCLUSIVE_PROCESS = 3  # In this mode, no program can go around MPS's server.


def swap(nvml: Nvml, uuid: str, new: int | None) -> int:
    """Returns the mode that it had. With None, it only reads. Raises Failure."""
    return int(nvml.call("compute_mode", uuid, new).answer())


def restore(nvml: Nvml, modes: Mapping[str, int]) -> dict[str, int]:
    """Returns those that are left, since one lost GPU must not hold up the others."""
    left = dict(modes)
    for uuid, mode in modes.items():
        with contextlib.suppress(Failure):
            swap(nvml, uuid, mode)
            del left[uuid]
    return left
