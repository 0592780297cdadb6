"""What Kubernetes accepts of a resource's devices: their IDs, attributes and number."""

import bisect
import re
from collections.abc import Iterable, Sequence
from functools import cache

from fastdp.api import deviceplugin_pb2 as pb
from fastdp.model import Device, Error
from fastdp.parsing.names import is_domain

MAX_LIST_BYTES = 4 << 20  # The kubelet ends the stream at a longer message.
MAX_ID_LENGTH = 63
MAX_ATTRIBUTES = 27  # DRA allows 32, and fastdp adds up to five.

_ATTRIBUTE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_CDI_NAME = re.compile(r"[A-Za-z][-.\w]*/[A-Za-z][-.\w]*=[A-Za-z0-9][-.:\w]*", re.ASCII)


def check_devices(devices: Sequence[Device]) -> None:
    _check_unique("name", (device.name for device in devices))
    ids = [each for device in devices for each in device.ids]
    _check_unique("ID", ids)
    for each in ids:
        if not 0 < len(each) <= MAX_ID_LENGTH or not each.isprintable():
            raise Error(f"the ID {each[:80]!r} is not 1 to {MAX_ID_LENGTH} printable characters")
    for device in devices:
        _check_attributes(device)
        for name in device.cdi_devices:
            if not _CDI_NAME.fullmatch(name):
                raise Error(f"the CDI device {name[:80]!r} is not like vendor.com/class=name")
    check_size(devices)


def _check_attributes(device: Device) -> None:
    """One attribute that the API server refuses would keep the whole slice from being published."""
    if len(device.attributes) > MAX_ATTRIBUTES:
        raise Error(f"{device.name} has more than the limit of {MAX_ATTRIBUTES} attributes")
    for key, value in device.attributes.items():
        domain, slash, name = key.rpartition("/")
        if not _ATTRIBUTE.fullmatch(name) or (slash and not is_domain(domain, 63)):
            problem = "is not a C identifier of up to 32 characters, with or without a domain/"
        elif key in ("resource", "health"):
            problem = "is one that fastdp sets"
        elif len(value.encode()) > 64 if isinstance(value, str) else abs(value) >= 1 << 63:
            problem = "holds more than 64 bytes of text, or a number of more than 64 bits"
        else:
            continue
        raise Error(f"{device.name}: the attribute {key[:80]!r} {problem}")


def check_size(devices: Sequence[Device]) -> None:
    if sum(map(listed_size, devices)) > MAX_LIST_BYTES:
        count = sum(len(device.ids) for device in devices)
        raise Error(f"a list of {count} IDs could pass the kubelet's limit of 4 MiB")


def _check_unique(what: str, values: Iterable[str]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise Error(f"two devices have the {what} {value[:80]!r}")
        seen.add(value)


def listed_size(device: Device) -> int:
    """The most bytes that the device can take in a list."""
    return sum(_entry_size(len(each.encode()), device.numa_node) for each in device.ids)


def check_shares(devices: Sequence[Device], shares: int) -> None:
    """Refuses more shares of each device than a list holds, without making their IDs."""

    def size(count: int) -> int:
        return sum(
            max(0, min(count, 10**digits) - (10 ** (digits - 1) if digits > 1 else 0))
            * _entry_size(len(device.name.encode()) + 1 + digits, device.numa_node)
            for device in devices
            for digits in range(1, len(str(count)) + 1)
        )

    if size(shares) > MAX_LIST_BYTES:
        most = bisect.bisect_right(range(min(shares, MAX_LIST_BYTES)), MAX_LIST_BYTES, key=size) - 1
        raise Error(
            f"the list could pass the kubelet's limit of 4 MiB; with {len(devices)} "
            f"device{'s' * (len(devices) > 1)}, the largest count that fits is {most}"
        )


@cache
def _entry_size(id_bytes: int, numa_node: int | None) -> int:
    topology = None if numa_node is None else pb.TopologyInfo(nodes=[pb.NUMANode(ID=numa_node)])
    entry = pb.Device(ID="x" * id_bytes, health="Unhealthy", topology=topology)
    return pb.ListAndWatchResponse(devices=[entry]).ByteSize()
