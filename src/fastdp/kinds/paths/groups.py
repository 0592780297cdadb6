"""The `groups` key of the config file, and of --device."""

import os
from functools import partial
from typing import NamedTuple

from fastdp.parsing import values
from fastdp.parsing.document import Value

MAX_COUNT = 70_000  # A list holds about this many IDs of 40 characters.


class PathSpec(NamedTuple):
    glob: str
    mount_path: str = ""
    is_mount: bool = False
    permissions: str = "mrw"
    read_only: bool = False
    limit: int = 1
    optional: bool = False


class UsbSpec(NamedTuple):
    vendor: int
    product: int
    serial: str | None
    children: bool  # Whether the nodes of its interfaces, such as a tty, come with it.


class Group(NamedTuple):
    replicas: int
    paths: tuple[PathSpec, ...]
    usb: tuple[UsbSpec, ...]


def parse(value: Value) -> tuple[Group, ...]:
    if not value.items():
        raise value.error("expected at least one group")
    return tuple(map(_group, value.items()))


def _group(value: Value) -> Group:
    fields = value.fields("count", "paths", "usb")
    paths, usb = fields.items("paths"), fields.items("usb")
    if bool(paths) == bool(usb):
        raise value.error("a group needs either 'paths' or 'usb'")
    count = fields.read("count", _at_least_one, 1)
    if not fields.read("count", partial(values.number, least=0), 1):
        fields.need("count").warn("count 0 means 1, as in generic-device-plugin")
    if count > MAX_COUNT:
        raise fields.need("count").error(f"count {count}: a list of 4 MiB holds {MAX_COUNT}")
    return Group(count, tuple(map(_path, paths)), tuple(map(_usb, usb)))


def _at_least_one(text: str) -> int:
    return values.number(text, least=0) or 1  # generic-device-plugin reads 0 as unset.


def _path(value: Value) -> PathSpec:
    fields = value.fields(
        "path", "mountPath", "type", "permissions", "readOnly", "limit", "optional"
    )
    kind = fields.read("type", partial(values.choice, choices=("device", "mount")), "device")
    fields.warn_of(["permissions" if kind == "mount" else "readOnly"], f"on a {kind}")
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
    fields = value.fields("vendor", "product", "serial", "children")
    return UsbSpec(
        fields.need("vendor").read(values.hardware_id),
        fields.need("product").read(values.hardware_id),
        fields.read("serial", str, None),
        fields.read("children", values.boolean, False),
    )
