"""Devices that exist only in a JSON file, for trying out clusters without hardware.

The file is a flat list of objects with `name` and optionally `health`, whose keys and health values
may be in any letter case. A device's ID is its name, or with shares NAME-0, NAME-1 and so on.
"""

import json
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastdp.host.files import read_bytes
from fastdp.inventory import limits
from fastdp.inventory.kind import Kind
from fastdp.inventory.unit import Unit
from fastdp.model import Device, Error, share_ids
from fastdp.parsing import values
from fastdp.settings import Config, Resource

if TYPE_CHECKING:
    from fastdp.parsing.document import Value

MAX_FILE_BYTES = 8 << 20
_MAX_DEVICES = limits.MAX_LIST_BYTES // limits.listed_size(Device("x"))

_Object = tuple[tuple[str, object], ...]  # A JSON object as its pairs, so repeated keys show.


class DummyFile(NamedTuple):
    path: str


class Dummy(Kind):
    options = ("shares",)

    @staticmethod
    def parse(value: "Value", config: Config) -> DummyFile:
        if value.is_null:
            raise value.error("expected the name of a dummy file")
        folder = os.path.dirname(config.file or "")
        path = value.read(lambda text: values.path(os.path.join(folder, text)))
        return DummyFile(os.path.normpath(path))

    def scan(self, resources: Sequence[Resource]) -> list[Unit]:
        return [
            Unit(f"{resource.source.path} {device.name}", device.name, device, resource.name)
            for resource in resources
            for device in read(resource.source.path, resource.shares)
        ]

    def missing_devices(
        self, resource: Resource, units: Sequence[Unit], others: Iterable[Resource]
    ) -> list[str]:
        is_empty = all(unit.resource != resource.name for unit in units)
        return [f"{resource.source.path} lists none"] if is_empty else []

    def paths(self, resources: Sequence[Resource]) -> list[str]:
        return [resource.source.path for resource in resources]


def read(path: str, shares: int) -> list[Device]:
    data = read_bytes(path, MAX_FILE_BYTES)
    if data.count(b"{") > _MAX_DEVICES:  # Parsing them all would take hundreds of megabytes.
        raise Error(f"{path}: more devices than fit in the kubelet's limit of 4 MiB")
    try:
        entries = json.loads(data, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        where = repr(found) if found else "the end of the file"
        raise Error(f"{path}:{error.lineno}: not JSON at {where}: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{path}:{line}: not UTF-8 text") from None
    except RecursionError:
        raise Error(f"{path}: nested too deeply: expected a flat list of devices") from None
    if not isinstance(entries, list):
        found = data.decode(errors="replace").strip()[:20]
        raise Error(f'{path}: expected a list like [{{"name": "dev_1"}}], found {found!r}')

    devices = []
    for number, entry in enumerate(entries, 1):
        try:
            devices.append(_device(entry))
        except Error as error:
            raise Error(f"{path}: device {number}: {error}") from None
    try:
        if shares > 1:
            limits.check_shares(devices, shares)
            devices = [
                Device(d.name, ids=share_ids(d.name, shares), env=d.env, fault=d.fault)
                for d in devices
            ]
        limits.check_devices(devices)
    except Error as error:
        raise Error(f"{path}{f' at {shares} shares' * (shares > 1)}: {error}") from None
    return devices


def _device(entry: object) -> Device:
    if not isinstance(entry, tuple):
        raise Error(f'expected an object like {{"name": "dev_1"}}, found {_show(entry)}')
    fields = _fields(entry)
    name, health = fields.get("name"), fields.get("health") or "Healthy"
    if not name:
        raise Error('it has no "name"')
    if "," in name or not name.isprintable():
        raise Error(f"the name {_show(name)} has a comma or an unprintable character")
    if health.lower() not in ("healthy", "unhealthy"):
        raise Error(f'the health {_show(health)} is neither "Healthy" nor "Unhealthy"')
    fault = "its file says so" if health.lower() == "unhealthy" else None
    return Device(name, env={"DUMMY_DEVICES": name}, fault=fault)


def _fields(entry: _Object) -> dict[str, str]:
    fields = {}
    for written, value in entry:
        key = written.strip().lower()
        if key not in ("name", "health"):
            raise Error(f'unknown key {_show(written)}: expected "name" or "health"')
        if key in fields:
            raise Error(f"{_show(written)} is given twice")
        if not isinstance(value, str | None):
            raise Error(f"{_show(written)} must be text, not {_show(value)}")
        fields[key] = (value or "").strip()
    return fields


def _show(value: object) -> str:
    if isinstance(value, list | tuple):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, ensure_ascii=False)[:80]
