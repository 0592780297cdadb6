"""Values as people type them, in flags and files alike. Each error quotes the text."""

import re
from collections.abc import Sequence

from fastdp.model import Error
from fastdp.parsing import names

INTEL, AMD, NVIDIA = 0x8086, 0x1002, 0x10DE
_VENDORS = {"intel": INTEL, "amd": AMD, "nvidia": NVIDIA}
_SECONDS = {"ms": 0.001, "m": 60, "h": 3600}
# lspci leaves the domain out, nvidia-smi gives it eight digits, and a DRA name has dashes.
_PCI_SPELLING = r"(?:([0-9a-f]{4,8})[-:])?([0-9a-f]{2})[-:]([0-9a-f]{2})[-.]([0-7])(?:-0x\w{4})?"


def _bad(text: str, expected: str) -> Error:
    return Error(f"{text[:80]!r}: expected {expected}")


def words(text: str) -> list[str]:
    """The items of a list typed on one line."""
    return re.findall(r"[^\s,;\"'\[\]]+", text)


def name(text: str) -> str:
    if not re.fullmatch(r"[^\s/,]+", text):
        raise _bad(text, "one name")
    return text


def resource_name(text: str) -> str:
    names.check_resource_name(text)
    return text


def number(text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,30}", text) or int(text) < least:
        raise _bad(text, f"a whole number, {least} or more")
    return int(text)


def choice(text: str, choices: Sequence[str]) -> str:
    if text.lower() not in choices:
        raise _bad(text, f"one of {', '.join(choices)}")
    return text.lower()


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise _bad(text, "true or false")
    return text.lower() in ("true", "yes", "on", "1")


def hardware_id(text: str) -> int:
    """A PCI or USB ID: hexadecimal, as lspci prints it, with or without 0x."""
    if found := re.fullmatch(r"(?:0[xX])?([0-9a-fA-F]{1,4})", text):
        return int(found[1], 16)
    if re.fullmatch(r"[1-6][0-9]{4}", text) and int(text) <= 0xFFFF:
        return int(text)  # A converter to JSON writes 0x9a49 as these five decimal digits.
    raise _bad(text, "a hexadecimal ID like 0x56a0")


def vendor(text: str) -> int:
    return _VENDORS.get(text.lower()) or hardware_id(text)


def address(text: str) -> str:
    """A PCI address as the kernel spells it, or a platform device's name."""
    if found := re.fullmatch(_PCI_SPELLING, text.lower()):
        return f"{int(found[1] or '0', 16):04x}:{found[2]}:{found[3]}.{found[4]}"
    if re.fullmatch(
        r"(?i:pci)[-_:@].*|[0-9a-fA-F:.]*|0[xX].*|.*:\w\w\.\d.*|(card|renderD|accel)\d+|.*[\s/].*",
        text,
        re.DOTALL,
    ):
        raise _bad(text, "a bus address like 0000:03:00.0")
    return text


def address_or_id(text: str) -> str | int:
    try:
        return hardware_id(text)
    except Error:
        return address(text)


def size(text: str) -> int:
    """Bytes, from a quantity like 16Gi, 16 GiB or 1.5G."""
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,9})?) *(?:([KMGT])(I?))?B?", text.upper())
    if found:
        power = " KMGT".index(found[2] or " ")
        value = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        if value >= 1 << 20:  # A smaller size has probably lost its unit.
            return value
    raise _bad(text, "a size like 16Gi")


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text or "0") or int(text or 0) > 65535:
        raise _bad(text, "a port number")
    return int(text or 0)


def label(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not names.is_label(key, value):
        raise _bad(text, "key=value, as Kubernetes allows them in a label")
    return key, value


def seconds(text: str, least: float = 0) -> float:
    """From 5, 5s, 500ms, 2m or 1h."""
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+) *(ms|s|m|h|)", text.lower())
    if found and (value := float(found[1]) * _SECONDS.get(found[2], 1)) >= least:
        return value
    raise _bad(text, f"a time like 5s or 500ms, {least:g}s or more")


def path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable():
        raise _bad(text, "an absolute path")
    return text


def permissions(text: str) -> str:
    if not re.fullmatch(r"[rwm]{1,3}", text.lower()):
        raise _bad(text, "letters out of rwm")
    return text.lower()
