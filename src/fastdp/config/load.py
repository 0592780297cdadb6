"""The resources that the flags, --config and --config-file give together."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace

from fastdp.config import file
from fastdp.host.files import list_folder
from fastdp.model import Error
from fastdp.parsing import document
from fastdp.settings import Config, Resource

_SAVE_TIME = 0.1  # Seconds that an editor may leave a file empty while it writes it.


class OnlyOthers(Error):
    """The files are valid, but none of NVIDIA's is for this node."""

    def __init__(self, message: str, others: tuple[Resource, ...]) -> None:
        super().__init__(message)
        self.others = others


def read(config: Config) -> dict[str, str]:
    """The text of each file, by its path."""
    texts = {config.file: document.read(config.file)} if config.file else {}
    if (path := config.nvidia.file) and os.path.isdir(path):
        # A ConfigMap's own entries start with dots.
        paths = [f"{path}/{name}" for name in list_folder(path) if not name.startswith(".")]
        return texts | {each: _read_nvidias(each) for each in paths}
    return texts | {path: _read_nvidias(path)} if path else texts


def _read_nvidias(path: str) -> str:
    """An empty one means the defaults. NVIDIA's config manager says so by a link to /dev/null."""
    if os.path.realpath(path) == os.devnull:
        return ""
    if text := document.read(path):
        return text
    time.sleep(_SAVE_TIME)
    return document.read(path)


def matches(labels: Mapping[str, str] | None, selector: file.Selector) -> bool | None:
    """The value * asks only for the label."""
    if labels is None:
        return None
    return all(key in labels and value in ("*", labels[key]) for key, value in selector.items())


def resources(
    texts: Mapping[str, str], config: Config, matches: file.Matcher
) -> tuple[Resource, ...]:
    found = config.resources
    if config.file:
        found = file.resources(texts[config.file], config.file, config, matches)
    if not (path := config.nvidia.file):
        return found
    from fastdp.kinds.nvidia import configfile, named

    config_name = ""
    if path not in texts:
        others = tuple(each for each in found if each.kind != "nvidia")
        names = [os.path.basename(each) for each in texts if os.path.dirname(each) == path]
        try:
            name = named.choose(path, names, matches)
        except named.UnknownName as error:
            raise OnlyOthers(str(error), others) from None
        if name is None:
            return others
        path, config_name = f"{path}/{name}", name or "none, so the defaults apply"
    options, warnings = configfile.parse(texts.get(path, ""), path, config.nvidia.flags)
    return tuple(
        replace(
            each,
            source=each.source._replace(options=options._replace(config_name=config_name)),
            warnings=(*each.warnings, *warnings),
        )
        if each.kind == "nvidia"
        else each
        for each in found
    )
