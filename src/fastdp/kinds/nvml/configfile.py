"""The config file of NVIDIA's plugin, for --config-file."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastdp.kinds.nvml import options, selection
from fastdp.kinds.nvml.options import Options, Sharing
from fastdp.model import Error
from fastdp.parsing import document, values
from fastdp.parsing.document import Fields, Value

_IGNORED = "mpsRoot", "useNodeFeatureAPI", "gfd", "nvidiaCTKPath", "containerDriverRoot", "required"
_FLAGS = (
    *("migStrategy", "failOnInitError", "nvidiaDriverRoot", "nvidiaDevRoot", "gdsEnabled"),
    *("gdrcopyEnabled", "mofedEnabled", "deviceDiscoveryStrategy", "plugin"),
    *("mpsRoot", "useNodeFeatureAPI", "gfd"),
)
_PLUGIN = (
    *("passDeviceSpecs", "deviceListStrategy", "deviceIDStrategy", "cdiAnnotationPrefix"),
    *("sharedDevicesAllocationPolicy", "nvidiaCTKPath", "containerDriverRoot"),
)


def parse(text: str, path: str, flags: Mapping[str, str]) -> tuple[Options, list[str]]:
    """Also returns what the file says in vain."""
    root = document.parse(text, path)
    top = root.fields("version", "flags", "sharing", "resources", "imex")
    top.read("version", partial(values.choice, choices=("v1",)), "v1")
    sharing = _section(top, "sharing", "timeSlicing", "mps")
    imex = _section(top, "imex", "channelIDs", "required")
    for name, unsupported in {
        "sharing.mps": sharing.get("mps"),
        "imex.channelIDs": imex.get("channelIDs"),
        "resources (select GPUs with --config instead)": top.get("resources"),
    }.items():
        if unsupported and unsupported.content:
            raise unsupported.error(f"fastdp does not support {name}")
    general = _section(top, "flags", *_FLAGS)
    plugin = _section(general, "plugin", *_PLUGIN)
    for section in (general, plugin, imex):
        section.warn_of(_IGNORED, "in fastdp, which does not run that part of NVIDIA's software")
    settings, given = _settings(general) | _settings(plugin), options.given(flags)
    for name in (name for name in settings if given.get(name, settings[name]) != settings[name]):
        root.warn(f"a flag or the variable {name.upper()} overrides this file's setting")
    slicing = _section(
        sharing, "timeSlicing", "renameByDefault", "failRequestsGreaterThanOne", "resources"
    )
    rename = slicing.read("renameByDefault", values.boolean, False)
    if not slicing.items("resources"):
        slicing.warn_of(["renameByDefault", "failRequestsGreaterThanOne"], "with no 'resources'")
    parsed = Options(
        **settings | given,
        sharing=tuple(_sharing(entry, rename) for entry in slicing.items("resources")),
        fail_requests_greater_than_one=slicing.read(
            "failRequestsGreaterThanOne", values.boolean, False
        ),
    )
    return parsed, root.warnings


def _section(parent: Fields, key: str, *known: str) -> Fields:
    value = parent.get(key)
    return value.fields(*known) if value else Fields(parent.parent, {})


def _settings(fields: Fields) -> dict[str, Any]:
    names = {name.replace("_", ""): name for name in (*options.PARSERS, *options.UNSUPPORTED)}
    found = {}
    for key, value in fields.written.items():
        name = names.get(key.lower())
        if not name or not (text := ",".join(item.raw().strip() for item in value.items())):
            continue
        try:
            if name in options.UNSUPPORTED:
                options.check_unused(name, text)
            else:
                found[name] = options.PARSERS[name](text)
        except Error as error:
            raise value.error(f"{key} {error}") from None
    return found


def _sharing(entry: Value, rename_by_default: bool) -> Sharing:
    fields = entry.fields("name", "rename", "replicas", "devices")
    name, devices = fields.need("name").read(_resource), fields.get("devices")
    return Sharing(
        name,
        fields.read("rename", _resource, f"{name}.shared" if rename_by_default else name),
        fields.need("replicas").read(_replicas),
        _devices(devices) if devices else None,
    )


def _resource(text: str) -> str:
    return values.resource_name(text if "/" in text else f"nvidia.com/{text}")


def _replicas(text: str) -> int:
    if (count := values.number(text, least=2)) > selection.MAX_REPLICAS:
        raise Error(f"{count}: more than the limit of {selection.MAX_REPLICAS} replicas")
    return count


def _devices(value: Value) -> frozenset[str] | int | None:
    """As in NVIDIA's format, `2` is a count and `[2]` is an index."""
    if isinstance(value.content, str):
        if value.content.strip().lower() == "all":
            return None
        if re.fullmatch(r"\d+", value.content.strip()):
            return value.read(values.number)
    return value.read_set(selection.index_or_uuid)
