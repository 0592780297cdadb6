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
# The index of the compute profile for each number of sevenths.
_COMPUTE = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6}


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
            instances = tuple(map(self._describe, self._instances() if is_enabled else ()))
            node = probe.node_of(self._handle)
            return Layout(node, is_enabled, tuple(self._profiles.values()), instances)

    def look(self) -> None:
        """Changes nothing."""

    def make(self, profile: int, start: int) -> None:
        self._switch(True)
        place = next(each for each in self._profiles[profile].places if each.start == start)
        placement = nvml.c_nvmlGpuInstancePlacement_t(start, len(place))
        made = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(
            self._handle, profile, byref(placement)
        )
        whole = _compute_profile(made, _COMPUTE[self._profiles[profile].sevenths])
        nvml.nvmlGpuInstanceCreateComputeInstance(made, whole.id)

    def destroy(self, profile: int, start: int) -> None:
        """Undoes as much of `make` as was done."""
        for each in self._instances() if self._is_enabled() else ():
            info = nvml.nvmlGpuInstanceGetInfo(each)
            if (info.profileId, info.placement.start) == (profile, start):
                for index in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
                    for compute in _compute_instances(each, index):
                        nvml.nvmlComputeInstanceDestroy(compute)
                nvml.nvmlGpuInstanceDestroy(each)
        if self._gpu.switches_freely:
            self.make_whole()

    def make_whole(self) -> None:
        """Does nothing while the GPU has an instance."""
        if self._is_enabled() and not self._instances():
            self._switch(False)

    def _is_enabled(self) -> bool:
        return bool(nvml.nvmlDeviceGetMigMode(self._handle)[0])

    def _switch(self, on: bool) -> None:
        if self._is_enabled() == on:
            return
        if not self._gpu.switches_freely:
            raise Failure("changing its MIG mode takes a reset")
        if status := nvml.nvmlDeviceSetMigMode(self._handle, int(on)):
            # Otherwise the new mode would come by surprise, at the next reset.
            nvml.nvmlDeviceSetMigMode(self._handle, int(not on))
            raise Failure(f"its MIG mode does not change: {nvml.NVMLError(status)}")

    def _instances(self) -> list[Handle]:
        of = partial(_list, nvml.c_nvmlGpuInstance_t, nvml.nvmlDeviceGetGpuInstances, self._handle)
        return [each for profile in self._profiles for each in of(profile)]

    def _describe(self, handle: Handle) -> Instance:
        info = nvml.nvmlGpuInstanceGetInfo(handle)
        whole = _compute_instances(handle, _COMPUTE[self._profiles[info.profileId].sevenths])
        compute = nvml.nvmlComputeInstanceGetInfo(whole[0]).id if whole else None
        return Instance(info.id, info.profileId, _range(info.placement), compute)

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


def _compute_profile(instance: Handle, index: int) -> Any:
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    return nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, shared, 1)


def _compute_instances(instance: Handle, index: int) -> list[Handle]:
    if not (profile := optional(_compute_profile, instance, index, unless=ABSENT)):
        return []
    ask = nvml.nvmlGpuInstanceGetComputeInstances
    return _list(nvml.c_nvmlComputeInstance_t, ask, instance, profile.id)


def _list(of: Any, function: Callable[..., object], *arguments: object) -> list[Any]:
    found, count = (of * _MOST)(), c_uint(_MOST)
    function(*arguments, found, byref(count))
    return list(found[: count.value])


def _range(placement: Any) -> range:
    return range(placement.start, placement.start + placement.size)
