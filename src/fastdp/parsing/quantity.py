"""Kubernetes' way to write an amount, such as 500m, 16Gi or 1e3."""

import re

from fastdp.model import Error

_FORM = re.compile(r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d\d?)?)(.*)", re.ASCII)
_UNITS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}


def quantity(text: str) -> int:
    """Its whole part. Raises Error."""
    if (found := _FORM.fullmatch(text)) and found[2] in _UNITS:
        return int(round(float(found[1]) * _UNITS[found[2]], 3))
    raise Error(f"{text!r:.80} is not a quantity")
