"""Calls into NVML, which may lack a function."""

from collections.abc import Callable, Container
from typing import Any

import pynvml as nvml

Handle = Any

ABSENT = (
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_NOT_SUPPORTED,
)
LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


def optional(
    function: Callable[..., Any],
    *arguments: object,
    unless: Container[int] = (*ABSENT, nvml.NVML_ERROR_NO_PERMISSION),
) -> Any:
    """None if this driver or GPU does not have it. A GPU that fails still raises."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in unless:
            return None
        raise


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """None unless it answers. One question that fails must not hide the other answers."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in LOST:
            raise
        return None


def field(handle: Handle, number: int) -> int | None:
    found = ask(nvml.nvmlDeviceGetFieldValues, handle, [number])
    return found[0].value.uiVal if found and found[0].nvmlReturn == nvml.NVML_SUCCESS else None
