"""The settings of NVIDIA's plugin. A flag outranks its variable, and both outrank the file."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fastdp.model import Error
from fastdp.parsing import names, values

LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")


class Sharing(NamedTuple):
    """One entry of the resources of sharing.timeSlicing or sharing.mps."""

    name: str
    rename: str
    replicas: int
    devices: frozenset[str] | int | None  # Indexes and UUIDs, a count, or None for all.
    asked: int = 0  # The count, once `devices` has the UUIDs that it stands for.


class Options(NamedTuple):
    """An empty value leaves the choice to fastdp."""

    mig_strategy: str = ""
    device_list_strategy: frozenset[str] = frozenset()
    device_id_strategy: str = "uuid"
    pass_device_specs: bool = False
    cdi_annotation_prefix: str = "cdi.k8s.io/"
    nvidia_driver_root: str = ""
    nvidia_dev_root: str = ""
    container_driver_root: str = ""
    nvidia_ctk_path: str = ""
    device_discovery_strategy: str = "auto"
    fail_on_init_error: bool = True
    gdrcopy_enabled: bool = False
    gds_enabled: bool = False
    mofed_enabled: bool = False
    imex_channel_ids: tuple[int, ...] = ()
    imex_required: bool = False
    shared_devices_allocation_policy: str = "distributed"
    mps_root: str = "/run/nvidia/mps"
    config_name: str = ""  # Which of the named configs these are.
    sharing: tuple[Sharing, ...] = ()
    uses_mps: bool = False  # Otherwise `sharing` is by time-slicing.
    fail_requests_greater_than_one: bool = False


def boolean(text: str) -> bool:
    """Go also takes a single letter."""
    return values.boolean({"t": "true", "f": "false"}.get(text.lower(), text))


def _list_strategies(text: str) -> frozenset[str]:
    return frozenset(values.choice(word, LIST_STRATEGIES) for word in values.words(text) or [text])


def _path(text: str) -> str:
    return os.path.normpath(f"/{values.path(text).lstrip('/')}")


def _prefix(text: str) -> str:
    if not (text.endswith("/") and names.is_domain(text[:-1])):
        raise Error(f"{text[:80]!r}: expected a domain and a slash, like cdi.k8s.io/")
    return text


def _channels(text: str) -> tuple[int, ...]:
    return tuple(sorted({values.number(word, least=0) for word in values.words(text)}))


PARSERS: Mapping[str, Callable[[str], Any]] = {
    "mig_strategy": partial(values.choice, choices=("none", "single", "mixed", "dynamic")),
    "device_list_strategy": _list_strategies,
    "device_id_strategy": partial(values.choice, choices=("uuid", "index")),
    "cdi_annotation_prefix": _prefix,
    "device_discovery_strategy": partial(values.choice, choices=("auto", "nvml", "tegra")),
    "imex_channel_ids": _channels,
    "shared_devices_allocation_policy": partial(values.choice, choices=("distributed", "packed")),
    **dict.fromkeys(("nvidia_driver_root", "nvidia_dev_root", "container_driver_root"), _path),
    **dict.fromkeys(("nvidia_ctk_path", "mps_root"), _path),
    **dict.fromkeys(("pass_device_specs", "fail_on_init_error", "imex_required"), boolean),
    **dict.fromkeys(("gdrcopy_enabled", "gds_enabled", "mofed_enabled"), boolean),
}
"""A setting's flag, variable and key in the file are all spellings of its name."""

_NEWER_VARIABLES = {
    "container_driver_root": "DRIVER_ROOT_CTR_PATH",
    "nvidia_ctk_path": "NVIDIA_CDI_HOOK_PATH",
}


def variable(name: str) -> str:
    newer = _NEWER_VARIABLES.get(name, "")
    return newer if os.environ.get(newer) else name.upper()


def given(flags: Mapping[str, str]) -> dict[str, Any]:
    """The settings that the flags and the environment have, parsed."""
    found = {}
    for name, parse in PARSERS.items():
        flag = name.replace("_", "-")
        text = flags.get(flag, os.environ.get(variable(name), "")).strip()
        try:
            if text or flag in flags:
                found[name] = parse(text)
        except Error as error:
            raise Error(f"{f'--{flag}' if flag in flags else variable(name)} {error}") from None
    return found
