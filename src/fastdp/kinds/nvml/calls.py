"""Calls into NVML, which may lack a function, and may never return."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml

TIMEOUT = 5.0  # Seconds.

_UNAVAILABLE = (
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_NOT_SUPPORTED,
)


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """None if this driver or GPU does not have it. A GPU that fails still raises."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in _UNAVAILABLE:
            return None
        raise
