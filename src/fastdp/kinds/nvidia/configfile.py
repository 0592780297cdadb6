"""The config file of NVIDIA's plugin, for --config-file."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastdp.kinds.nvidia import options, selection
from fastdp.kinds.nvidia.options import Options, Sharing
from fastdp.model import Error
from fastdp.parsing import document, values
from fastdp.parsing.document import Fields, Value

_KEYS = {  # By section.
    "": ("version", "flags", "sharing", "resources", "imex"),
    "flags": (
        *("migStrategy", "failOnInitError", "nvidiaDriverRoot", "nvidiaDevRoot", "gdsEnabled"),
        *("gdrcopyEnabled", "mofedEnabled", "deviceDiscoveryStrategy", "plugin"),
        *("mpsRoot", "useNodeFeatureAPI", "gfd"),
    ),
    "flags.plugin": (
        *("passDeviceSpecs", "deviceListStrategy", "deviceIDStrategy", "cdiAnnotationPrefix"),
        *("sharedDevicesAllocationPolicy", "nvidiaCTKPath", "containerDriverRoot"),
    ),
    "sharing": ("timeSlicing", "mps"),
    "sharing.timeSlicing": ("renameByDefault", "failRequestsGreaterThanOne", "resources"),
    "sharing.mps": ("renameByDefault", "failRequestsGreaterThanOne", "resources"),
    "imex": ("channelIDs", "required"),
}


def parse(text: str, path: str, flags: Mapping[str, str]) -> tuple[Options, list[str]]:
    """Also returns what the file says in vain."""
    root = document.parse(text, path, may_be_empty=True)
    sections = {"": _fields(root, "")}
    for name in list(_KEYS)[1:]:
        parent, _, key = name.rpartition(".")
        value = sections[parent].get(key)
        sections[name] = _fields(value, name) if value else Fields(root, {})
    top, general, slicing = sections[""], sections["flags"], sections["sharing.timeSlicing"]
    top.read("version", partial(values.choice, choices=("v1",)), "v1")
    if uses_mps := bool(sections["sharing.mps"].items("resources")):
        sections["sharing"].warn_of(
            ["timeSlicing"] * bool(slicing.items("resources")), "beside 'mps'"
        )
    shared = sections["sharing.mps"] if uses_mps else slicing
    top.warn_of(["resources"], "in NVIDIA's plugin or in fastdp: select GPUs with --config")
    others = "useNodeFeatureAPI", "gfd"
    general.warn_of(others, "in fastdp, which does not run that part of NVIDIA's software")
    settings = _settings(general) | _settings(sections["flags.plugin"])
    settings |= _settings(sections["imex"], prefix="imex")
    if settings.get("device_list_strategy") == {"envvar"}:
        # NVIDIA's sample configs spell out its default. Ours has that, and works with runc too.
        del settings["device_list_strategy"]
    given = options.given(flags)
    for name in (name for name in settings if given.get(name, settings[name]) != settings[name]):
        root.warn(f"a flag or the variable {options.variable(name)} overrides this file's setting")
    rename = shared.read("renameByDefault", options.boolean, False)
    for empty in (e for e in (slicing, sections["sharing.mps"]) if not e.items("resources")):
        empty.warn_of(["renameByDefault", "failRequestsGreaterThanOne"], "with no 'resources'")
    most = selection.MAX_MPS_CLIENTS if uses_mps else selection.MAX_REPLICAS
    parsed = Options(
        **settings | given,
        sharing=tuple(_sharing(entry, rename, most) for entry in shared.items("resources")),
        uses_mps=uses_mps,
        fail_requests_greater_than_one=shared.read(
            "failRequestsGreaterThanOne", options.boolean, uses_mps
        ),
    )
    return parsed, root.warnings


def _fields(value: Value, section: str) -> Fields:
    """NVIDIA's plugin ignores a key that is in the wrong place, so many files have one."""
    for key, _ in value.pairs():
        homes = [name for name, keys in _KEYS.items() if key.raw() in keys]
        if homes and section not in homes:
            where = f"under {homes[0]}" if homes[0] else "at the top"
            raise key.error(f"{key.raw()!r} belongs {where}")
    return value.fields(*_KEYS[section])


def _settings(fields: Fields, prefix: str = "") -> dict[str, Any]:
    names = {name.replace("_", ""): name for name in options.PARSERS}
    found = {}
    for key, value in fields.written.items():
        name = names.get(prefix + key.lower())
        if not name or not (text := ",".join(item.raw().strip() for item in value.items())):
            continue
        try:
            found[name] = options.PARSERS[name](text)
        except Error as error:
            raise value.error(f"{key} {error}") from None
    return found


def _sharing(entry: Value, rename_by_default: bool, most: int) -> Sharing:
    fields = entry.fields("name", "rename", "replicas", "devices")
    name, devices = fields.need("name").read(_resource), fields.get("devices")
    return Sharing(
        name,
        fields.read("rename", _resource, f"{name}.shared" if rename_by_default else name),
        fields.need("replicas").read(partial(_replicas, most=most)),
        _devices(devices) if devices else None,
    )


def _resource(text: str) -> str:
    return values.resource_name(text if "/" in text else f"nvidia.com/{text}")


def _replicas(text: str, most: int) -> int:
    if (count := values.number(text, least=2)) > most:
        raise Error(f"{count}: more than the limit of {most} replicas")
    return count


def _devices(value: Value) -> frozenset[str] | int | None:
    """As in NVIDIA's format, `2` is a count and `[2]` is an index."""
    if isinstance(value.content, str):
        if value.content.strip().lower() == "all":
            return None
        if re.fullmatch(r"\d+", value.content.strip()):
            return value.read(values.number)
    return value.read_set(selection.index_or_uuid)
