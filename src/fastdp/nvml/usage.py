"""Reads which processes use a GPU, and how hard."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pynvml as nvml

from fastdp.nvml.calls import Handle, optional
from fastdp.nvml.records import Process

_ENGINES = {"sm": "smUtil", "encoder": "encUtil", "decoder": "decUtil"}


def read(handle: Handle, since: float) -> list[Process]:
    """`since` is Unix time."""
    samples = defaultdict(list)
    for sample in optional(nvml.nvmlDeviceGetProcessUtilization, handle, int(since * 1e6)) or ():
        samples[sample.pid].append(sample)
    # A process that both computes and draws is in both lists, with the same memory.
    return [
        Process(
            pid,
            (each.gpuInstanceId, each.computeInstanceId),
            each.usedGpuMemory or 0,
            {engine: _mean(samples[pid], field) / 100 for engine, field in _ENGINES.items()},
        )
        for pid, each in {process.pid: process for process in _processes(handle)}.items()
    ]


def _mean(samples: list[Any], field: str) -> float:
    return float(sum(getattr(sample, field) for sample in samples)) / max(len(samples), 1)


def _processes(handle: Handle) -> Iterator[Any]:
    for newer, older in (
        (
            nvml.nvmlDeviceGetComputeRunningProcesses_v3,
            nvml.nvmlDeviceGetComputeRunningProcesses_v2,
        ),
        (
            nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
            nvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
        ),
    ):
        found = optional(newer, handle)
        yield from (optional(older, handle) or ()) if found is None else found
