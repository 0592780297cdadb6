"""The resources that the flags, --config and --config-file give together."""

from collections.abc import Mapping
from dataclasses import replace

from fastdp.config import file
from fastdp.parsing import document
from fastdp.settings import Config, Resource


def read(config: Config) -> dict[str, str]:
    """The text of each file, by its path."""
    return {path: document.read(path) for path in config.files}


def matches(labels: Mapping[str, str] | None, selector: file.Selector) -> bool | None:
    return None if labels is None else selector.items() <= labels.items()


def resources(
    texts: Mapping[str, str], config: Config, matches: file.Matcher
) -> tuple[Resource, ...]:
    found = config.resources
    if config.file:
        found = file.resources(texts[config.file], config.file, config, matches)
    if path := config.nvidia.file:
        from fastdp.kinds.nvml import configfile

        options, warnings = configfile.parse(texts[path], path, config.nvidia.flags)
        found = tuple(
            replace(
                each,
                source=each.source._replace(options=options),
                warnings=(*each.warnings, *warnings),
            )
            if each.kind == "nvidia"
            else each
            for each in found
        )
    return found
