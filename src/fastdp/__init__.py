"""Kubernetes device plugins: say what exists, and fastdp tells the kubelet.

The names in `__all__`, here and in `fastdp.testing`, are public. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastdp.library import Plugin, serve
    from fastdp.model import Device, Error, Mount, Node

__version__ = "0.3.0"
__all__ = ["Device", "Error", "Mount", "Node", "Plugin", "serve"]


def __getattr__(name: str) -> object:
    """They are imported at first use, so that the command decides what its start pays for."""
    if name not in __all__:
        raise AttributeError(f"module 'fastdp' has no attribute {name!r}")
    module = "library" if name in ("Plugin", "serve") else "model"
    return getattr(importlib.import_module(f"fastdp.{module}"), name)
