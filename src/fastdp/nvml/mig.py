"""Makes and destroys MIG slices. It does as it is told: the daemon knows whose each one is."""

import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint
from functools import partial
from typing import Any

import pynvml as nvml

from fastdp.nvml import probe
from fastdp.nvml.calls import ABSENT, Handle, optional
from fastdp.nvml.records import Engines, Failure, Gpu, Instance, Layout, Profile

_MOST = 32  # Instances or placements of one profile. No GPU has more than eight.


class Divider:
    """One GPU. Its calls take turns, so a late one cannot undo the work of a newer one."""

    def __init__(self, handle: Handle, gpu: Gpu) -> None:
        self._handle, self._gpu, self._lock = handle, gpu, threading.Lock()
        self._profiles: dict[int, Profile] = {}  # By ID.

    def run(self, method: str, arguments: tuple[int, ...]) -> Layout:
        """Returns the layout afterwards."""
        with self._lock:
            self._profiles = self._profiles or {each.id: each for each in self._read_profiles()}
            getattr(self, method)(*arguments)
            is_enabled = self._is_enabled()
            instances = tuple(self._instances() if is_enabled else ())
            node = probe.node_of(self._handle)
            return Layout(node, is_enabled, tuple(self._profiles.values()), instances)

    def look(self) -> None:
        """Changes nothing."""

    def switch(self, on: bool) -> None:
        if self._is_enabled() == on:
            return
        if not self._gpu.switches_freely:
            raise Failure("changing its MIG mode takes a reset")
        if status := nvml.nvmlDeviceSetMigMode(self._handle, int(on)):
            # Otherwise the new mode would come by surprise, at the next reset.
            nvml.nvmlDeviceSetMigMode(self._handle, int(not on))
            raise Failure(f"its MIG mode does not change: {nvml.NVMLError(status)}")

    def make(self, profile: int, start: int) -> None:
        place = next(each for each in self._profiles[profile].places if each.start == start)
        at = byref(nvml.c_nvmlGpuInstancePlacement_t(start, len(place)))
        made = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(self._handle, profile, at)
        # A profile such as 1g.20gb has two ways to fill it, and one leaves multiprocessors unused.
        best = max(_compute_profiles(made), key=lambda p: (p.sliceCount, p.multiprocessorCount))
        nvml.nvmlGpuInstanceCreateComputeInstance(made, best.id)

    def destroy(self, number: int) -> None:
        instance = nvml.nvmlDeviceGetGpuInstanceById(self._handle, number)
        ask = partial(_list, nvml.c_nvmlComputeInstance_t, nvml.nvmlGpuInstanceGetComputeInstances)
        for profile in _compute_profiles(instance):
            for each in ask(instance, profile.id):
                nvml.nvmlComputeInstanceDestroy(each)
        nvml.nvmlGpuInstanceDestroy(instance)

    def _is_enabled(self) -> bool:
        return bool(nvml.nvmlDeviceGetMigMode(self._handle)[0])

    def _instances(self) -> Iterator[Instance]:
        indexes = range(nvml.nvmlDeviceGetMaxMigDeviceCount(self._handle))
        slices = dict(filter(None, (optional(self._slice, n, unless=ABSENT) for n in indexes)))
        of = partial(_list, nvml.c_nvmlGpuInstance_t, nvml.nvmlDeviceGetGpuInstances, self._handle)
        for profile in self._profiles:
            for info in map(nvml.nvmlGpuInstanceGetInfo, of(profile)):
                yield Instance(info.id, profile, _range(info.placement), *slices.get(info.id, ()))

    def _slice(self, index: int) -> tuple[int, tuple[int, str]]:
        handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(self._handle, index)
        names = nvml.nvmlDeviceGetComputeInstanceId(handle), nvml.nvmlDeviceGetUUID(handle)
        return nvml.nvmlDeviceGetGpuInstanceId(handle), names

    def _read_profiles(self) -> Iterator[Profile]:
        placements = (
            nvml.c_nvmlGpuInstancePlacement_t,
            nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
        )
        for index in range(nvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
            # Only the first version of this call is documented to work while MIG is off.
            if info := optional(nvml.nvmlDeviceGetGpuInstanceProfileInfo, self._handle, index, 1):
                memory = info.memorySizeMB << 20
                engines = info.copyEngineCount, info.decoderCount, info.encoderCount
                yield Profile(
                    info.id,
                    probe.profile_name(self._gpu, info.sliceCount, memory, index),
                    info.sliceCount,
                    memory,
                    Engines(info.multiprocessorCount, *engines, info.jpegCount, info.ofaCount),
                    tuple(map(_range, optional(_list, *placements, self._handle, info.id) or ())),
                )


def _compute_profiles(instance: Handle) -> Iterator[Any]:
    ask = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    engines = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for index in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        if profile := optional(ask, instance, index, engines, 1, unless=ABSENT):
            yield profile


def _list(of: Any, function: Callable[..., object], *arguments: object) -> list[Any]:
    found, count = (of * _MOST)(), c_uint(_MOST)
    function(*arguments, found, byref(count))
    return list(found[: count.value])


def _range(placement: Any) -> range:
    return range(placement.start, placement.start + placement.size)
