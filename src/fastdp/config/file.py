"""The config file's keys, and those of --device."""

import os
import re
from functools import partial

from fastdp.config import (
    POLICIES,
    Config,
    Defaults,
    DummyFile,
    Extra,
    Group,
    Groups,
    Host,
    PathSpec,
    Resource,
    Selector,
    Source,
    UsbSpec,
    document,
    values,
)
from fastdp.config.document import Fields, Value
from fastdp.files import read_text
from fastdp.model import Error, Mount, Node

MAX_COUNT = 70_000  # a list holds about this many IDs of 40 characters


def read(path: str) -> str:
    return read_text(path, document.MAX_BYTES)


def resources(text: str, path: str, config: Config) -> tuple[Resource, ...]:
    """The flags' resources, then the file's."""
    root = document.parse(text, path)
    top = root.fields("resources", "devices", "domain")
    if not (top.get("resources") or top.get("devices")):
        raise root.error("expected a list of 'resources' or of 'devices'")
    domain = top.read("domain", values.name, config.defaults.domain)
    found = [(each, _resource(each, path, config)) for each in top.items("resources")]
    found += [(each, _device(each, domain, config.defaults)) for each in top.items("devices")]

    result = list(config.resources)
    for value, resource in found:
        for other in result:
            if other.name == resource.name:
                raise value.error(f"the resource {resource.name} is given twice")
            if isinstance(other.source, DummyFile) and other.source == resource.source:
                raise value.error(f"{other.source.path} is {other.name} already")
        result.append(resource)
    return tuple(result)


def device_flag(text: str, defaults: Defaults) -> Resource:
    return _device(document.parse(text, "--device"), defaults.domain, defaults)


def _resource(value: Value, path: str, config: Config) -> Resource:
    fields = value.fields("name", "drm", "dummy", "groups", "shares", "policy", "memory", "extra")
    name, defaults = fields.need("name").read(values.resource_name), config.defaults
    kinds = [kind for kind in ("drm", "dummy", "groups") if kind in fields.written]
    if len(kinds) != 1:
        raise value.error(f"{name} needs exactly one of 'drm', 'dummy' and 'groups'")
    shares, memory, extra = fields.get("shares"), fields.get("memory"), fields.get("extra")
    if memory and kinds != ["drm"]:
        raise memory.error("'memory' goes with 'drm' only")

    source: Source
    if kinds == ["drm"]:
        source = _selector(fields.written["drm"], defaults)
    elif kinds == ["dummy"]:
        file = fields.need("dummy").read(
            lambda t: values.path(os.path.join(os.path.dirname(path), t))
        )
        source = DummyFile(os.path.normpath(file))
    elif shares:
        raise shares.error("groups are shared by their 'count', not by 'shares'")
    else:
        source = _groups(fields)
    return Resource(
        name,
        source,
        shares=fields.read("shares", values.number, defaults.shares),
        shares_origin=f"{shares.where}: shares" if shares else "--shared-dev-num",
        policy=fields.read("policy", partial(values.choice, choices=POLICIES), defaults.policy),
        memory=fields.read("memory", values.size, None),
        extra=_extra(extra, config.host) if extra else None,
    )


def _selector(value: Value, defaults: Defaults) -> Selector:
    fields = value.fields("driver", "vendor", "device_ids", "addresses", "exclude", "sriov")
    # A list that is there but empty selects nothing, rather than everything.
    ids, addresses = fields.written.get("device_ids"), fields.written.get("addresses")
    exclude = fields.get("exclude")
    for key in ("driver", "vendor", "sriov"):
        if (blank := fields.written.get(key)) and (blank.is_null or not blank.raw().strip()):
            raise blank.error(f"{key!r} has no value; leave it out to take any")
    return Selector(
        driver=fields.read("driver", values.name, None),
        vendor=fields.read("vendor", values.vendor, None),
        device_ids=ids.read_set(values.hardware_id) if ids else None,
        addresses=addresses.read_set(values.address) if addresses else None,
        exclude=exclude.read_set(values.address_or_id) if exclude else frozenset(),
        sriov=fields.read("sriov", partial(values.choice, choices=("vf", "pf")), None),
        allow_ids=defaults.allow_ids,
        deny_ids=defaults.deny_ids,
    )


def _extra(value: Value, host: Host) -> Extra:
    def place(item: Value, option: str) -> tuple[str, str, Fields]:
        """A bare path, or keys."""
        bare = isinstance(item.content, str)
        fields = Fields(item, {"path": item}) if bare else item.fields("path", "mountPath", option)
        path = host.said(fields.need("path").read(values.path))
        inside = fields.read("mountPath", values.path, path)
        return path, inside + os.path.basename(path) * inside.endswith("/"), fields

    fields = value.fields("devices", "mounts", "env")
    nodes = [place(item, "permissions") for item in fields.items("devices")]
    mounts = [place(item, "readOnly") for item in fields.items("mounts")]
    env = fields.need("env").pairs() if fields.get("env") else ()
    return Extra(
        tuple(
            Node(path, inside, permissions=more.read("permissions", values.permissions, "rw"))
            for path, inside, more in nodes
        ),
        tuple(
            Mount(path, inside, read_only=more.read("readOnly", values.boolean, True))
            for path, inside, more in mounts
        ),
        tuple({key.read(_variable): _variable_value(text) for key, text in env}.items()),
    )


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][-.\w]*", text, re.ASCII):
        raise Error(f"{text[:80]!r}: expected the name of an environment variable")
    return text


def _variable_value(value: Value) -> str:
    if "\0" in value.raw():
        raise value.error("an environment variable cannot hold a NUL")
    return value.raw()


def _device(value: Value, domain: str, defaults: Defaults) -> Resource:
    fields = value.fields("name", "groups")
    name = fields.need("name").read(lambda text: values.resource_name(f"{domain}/{text}"))
    return Resource(name, _groups(fields), policy=defaults.policy)


def _groups(fields: Fields) -> Groups:
    if not (groups := fields.need("groups").items()):
        raise fields.need("groups").error("expected at least one group")
    return Groups(tuple(map(_group, groups)))


def _group(value: Value) -> Group:
    fields = value.fields("count", "paths", "usb")
    paths, usb = fields.items("paths"), fields.items("usb")
    if bool(paths) == bool(usb):
        raise value.error("a group needs either 'paths' or 'usb'")
    count = fields.read("count", _at_least_one, 1)
    if count > MAX_COUNT:
        raise fields.need("count").error(f"count {count}: a list of 4 MiB holds {MAX_COUNT}")
    return Group(count, tuple(map(_path, paths)), tuple(map(_usb, usb)))


def _at_least_one(text: str) -> int:
    return values.number(text, least=0) or 1  # generic-device-plugin reads 0 as unset


def _path(value: Value) -> PathSpec:
    fields = value.fields(
        "path", "mountPath", "type", "permissions", "readOnly", "limit", "optional"
    )
    kind = fields.read("type", partial(values.choice, choices=("device", "mount")), "device")
    return PathSpec(
        glob=os.path.normpath(fields.need("path").read(values.path)),
        mount_path=fields.read("mountPath", values.path, ""),
        is_mount=kind == "mount",
        permissions=fields.read("permissions", values.permissions, "mrw"),
        read_only=fields.read("readOnly", values.boolean, False),
        limit=fields.read("limit", _at_least_one, 1),
        optional=fields.read("optional", values.boolean, False),
    )


def _usb(value: Value) -> UsbSpec:
    fields = value.fields("vendor", "product", "serial")
    return UsbSpec(
        fields.need("vendor").read(values.hardware_id),
        fields.need("product").read(values.hardware_id),
        fields.read("serial", str, None),
    )
