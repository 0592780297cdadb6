"""The names that Kubernetes accepts, and short forms of them."""

import re
import zlib

from fastdp.model import Error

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


def cdi_class(resource: str) -> str:
    """The class of a resource's CDI devices, under the vendor `fastdp`."""
    return f"gpu-{slug(resource)}"


def dns_label(text: str) -> str:
    """The text as the start of a DRA device's name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:50].strip("-") or "device"


def unique_label(text: str, key: str) -> str:
    """A DRA device's name that resembles `text`, and differs for each `key`."""
    return f"{dns_label(text)}-{zlib.crc32(key.encode()):08x}"
