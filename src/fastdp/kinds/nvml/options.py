"""The settings of NVIDIA's plugin. A flag outranks its variable, and both outrank the file."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fastdp.model import Error
from fastdp.parsing import values

LIST_STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")


class Sharing(NamedTuple):
    """One entry of sharing.timeSlicing.resources."""

    name: str
    rename: str
    replicas: int
    devices: frozenset[str] | int | None  # Indexes and UUIDs, a count, or None for all.
    asked: int = 0  # The count, once `devices` has the UUIDs that it stands for.


class Options(NamedTuple):
    mig_strategy: str = "none"
    device_list_strategy: frozenset[str] = frozenset({"envvar"})
    device_id_strategy: str = "uuid"
    pass_device_specs: bool = False
    nvidia_driver_root: str = "/"
    fail_on_init_error: bool = True
    shared_devices_allocation_policy: str = "distributed"
    sharing: tuple[Sharing, ...] = ()
    fail_requests_greater_than_one: bool = False


def _list_strategies(text: str) -> frozenset[str]:
    return frozenset(values.choice(word, LIST_STRATEGIES) for word in values.words(text) or [text])


PARSERS: Mapping[str, Callable[[str], Any]] = {
    "mig_strategy": partial(values.choice, choices=("none", "single", "mixed")),
    "device_list_strategy": _list_strategies,
    "device_id_strategy": partial(values.choice, choices=("uuid", "index")),
    "pass_device_specs": values.boolean,
    "nvidia_driver_root": lambda text: os.path.normpath(values.path(text)),
    "fail_on_init_error": values.boolean,
    "shared_devices_allocation_policy": partial(values.choice, choices=("distributed", "packed")),
}
"""A setting's flag, variable and key in the file are all spellings of its name."""

UNSUPPORTED = {
    "gds_enabled": "false|0",
    "gdrcopy_enabled": "false|0",
    "mofed_enabled": "false|0",
    "imex_channel_ids": "",
    "nvidia_dev_root": "",
    "device_discovery_strategy": "auto|nvml",
    "cdi_annotation_prefix": r"cdi\.k8s\.io/",
}
"""Settings that fastdp lacks, with the values that ask for nothing."""


def check_unused(name: str, text: str) -> None:
    if text and not re.fullmatch(UNSUPPORTED[name], text, re.IGNORECASE):
        raise Error(f"{text[:80]!r}: fastdp does not support this setting of NVIDIA's plugin")


def given(flags: Mapping[str, str]) -> dict[str, Any]:
    """The settings that the flags and the environment have, parsed."""
    found = {}
    for name in (*PARSERS, *UNSUPPORTED):
        variable, flag = name.upper(), name.replace("_", "-")
        text = flags.get(flag, os.environ.get(variable, "")).strip()
        try:
            if name in UNSUPPORTED:
                check_unused(name, text)
            elif text or flag in flags:
                found[name] = PARSERS[name](text)
        except Error as error:
            raise Error(f"{f'--{flag}' if flag in flags else variable} {error}") from None
    return found
