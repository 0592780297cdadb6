"""Which of NVIDIA's config files is this node's, when --config-file is a folder of them."""

import os
from collections.abc import Callable, Collection, Mapping

from fastdp.model import Error
from fastdp.parsing import values

LABEL = "nvidia.com/device-plugin.config"


class UnknownName(Error):
    pass


def choose(
    folder: str, names: Collection[str], matches: Callable[[Mapping[str, str]], bool | None]
) -> str | None:
    """The config's name, or an empty one for the defaults. None until the labels are known."""
    fallback = _fallback(folder, names)
    for name in sorted(names):
        if (is_met := matches({LABEL: name})) is not False:
            return name if is_met else None
    if matches({LABEL: "*"}):
        known = ", ".join(sorted(names))[:200]
        raise UnknownName(
            f"the node's label {LABEL} names none of the configs in {folder}: {known}"
        )
    return fallback


def _fallback(folder: str, names: Collection[str]) -> str:
    """The variables are those of NVIDIA's config manager."""
    if (default := os.environ.get("DEFAULT_CONFIG", "").strip()) and default not in names:
        raise Error(f"DEFAULT_CONFIG {default[:80]!r}: {folder} has no such config")
    by_strategy = {
        "named": "default" if "default" in names else None,
        "single": next(iter(names)) if len(names) == 1 else None,
        "empty": "",
    }
    try:
        words = values.words(os.environ.get("FALLBACK_STRATEGIES") or "named,single")
        found = [by_strategy[values.choice(word, list(by_strategy))] for word in words]
    except Error as error:
        raise Error(f"FALLBACK_STRATEGIES {error}") from None
    return default or next((name for name in found if name is not None), "")
