"""What the kubelet accepts: resource names, device IDs and the size of a list."""

import bisect
import re
import zlib
from collections.abc import Iterable, Sequence

from fastdp.model import Device, Error

MAX_LIST_BYTES = 4 << 20  # the kubelet ends the stream at a longer message
MAX_ID_LENGTH = 63

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9._]{0,61}[A-Za-z0-9])?")


def check_resource_name(resource: str) -> None:
    domain, slash, name = resource.partition("/")
    if not slash:
        problem = "expected domain/name, like gpu.intel.com/i915"
    elif not is_domain(domain, 244):
        problem = "the domain must be a lower-case DNS name of at most 244 characters"
    elif not _NAME.fullmatch(name):
        problem = "the name takes 1 to 63 of A-Z a-z 0-9 . _ - with a letter or digit at each end"
    elif "kubernetes.io/" in resource or resource.startswith("requests."):
        problem = "Kubernetes keeps that domain for itself"
    else:
        return
    raise Error(f"{resource!r} is not a resource name: {problem}")


def is_domain(text: str, longest: int = 253) -> bool:
    return len(text) <= longest and bool(_DOMAIN.fullmatch(text))


def is_label(key: str, value: str) -> bool:
    domain, slash, name = key.rpartition("/")
    return (not slash or is_domain(domain)) and all(map(_NAME.fullmatch, [name, value or name]))


def slug(resource: str) -> str:
    """A short stand-in for a resource's name, safe in file names and CDI kinds."""
    short = re.sub(r"[^A-Za-z0-9]", "", resource.rpartition("/")[2])[:8]
    return f"{short}-{zlib.crc32(resource.encode()):08x}"


def check_devices(devices: Sequence[Device]) -> None:
    _check_unique("name", (device.name for device in devices))
    ids = [each for device in devices for each in device.ids]
    _check_unique("ID", ids)
    for each in ids:
        if not 0 < len(each) <= MAX_ID_LENGTH or not each.isprintable():
            raise Error(f"the ID {each[:80]!r} is not 1 to {MAX_ID_LENGTH} printable characters")
    check_size(devices)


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


def _entry_size(id_bytes: int, numa_node: int | None) -> int:
    def field(size: int) -> int:  # a tag, a length and the content
        return 1 + varint(size) + size

    def varint(value: int) -> int:
        return max(1, (value.bit_length() + 6) // 7)

    topology = 0 if numa_node is None else field(field(numa_node and 1 + varint(numa_node)))
    return field(field(id_bytes) + field(len("Unhealthy")) + topology)
