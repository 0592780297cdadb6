"""Puts off the imports that a library makes for features that fastdp does not use."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

# absl names these in its signatures, and calls them only for --helpxml, which fastdp lacks.
_ANNOTATIONS = ("xml.dom.minidom.Document", "xml.dom.minidom.Element")


class _Postponed(ModuleType):
    """Stands in for a module, and imports it when one of its names is first used."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # The import system probes for these.
            raise AttributeError(name)
        if f"{self.__name__}.{name}" in _ANNOTATIONS:
            return object
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def postponed(*names: str) -> Iterator[None]:
    """Code that is imported in this block gets stand-ins for these modules.

    Later imports get the real ones. No other thread may be importing meanwhile.
    """
    stand_ins = {name: _Postponed(name) for name in names if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
