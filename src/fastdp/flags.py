"""The command line's flags, and the Config that they make."""

import os
import re
from collections.abc import Sequence

from absl import flags

from fastdp import config, limits
from fastdp.config import INTEL, Config, DummyFile, Host, KubeletConfig, Resource, Selector
from fastdp.model import Error

_USAGE = """\
fastdp gives Kubernetes pods their GPUs.

  fastdp [flags]    serve the kubelet
  fastdp demo       watch it work; needs no root, GPU or cluster
"""

# Name, argument, default and help. Without an argument it is a switch; a list default repeats.
_FLAGS: dict[str, list[tuple[str, str, str | list[str], str]]] = {
    "What to offer": [
        ("resource", "NAME", [], "repeatable (default: gpu.intel.com/i915 and gpu.intel.com/xe)"),
        ("driver", "NAME", [], "select cards by kernel driver; one for each --resource"),
        ("dummy-devices", "FILE", "", "serve the devices of a JSON list instead"),
        ("shared-dev-num", "N", "1", "containers that may share a device"),
        ("allocation-policy", "|".join(config.POLICIES), "none", "which shares to prefer"),
    ],
    "Where things are": [
        ("registration", "|".join(config.REGISTRATIONS), "kubelet", "how to register"),
        ("device-plugin-path", "DIR", config.DEVICE_PLUGIN_PATH, "where kubelet.sock is"),
        ("kubelet-dir", "DIR", config.KUBELET_DIR, "the kubelet's root"),
        ("dev-root", "DIR", "", "where the host's /dev is mounted; replies still say /dev"),
        ("prefix", "DIR", "", "use DIR/sys and DIR/dev, in replies too"),
    ],
    "Other": [
        ("v", "N", "0", "from 1, also log each allocation and registration attempt"),
        ("version", "", "", "print the version"),
        ("help", "", "", "print this"),
    ],
}


def usage() -> str:
    lines = [_USAGE]
    for heading, group in _FLAGS.items():
        lines.append(f"{heading}:")
        for name, argument, default, text in group:
            flag = f"{'-' if len(name) == 1 else '--'}{name} {argument}"
            gap = " " * (26 - len(flag)) if len(flag) < 26 else "\n" + " " * 28
            lines.append(f"  {flag}{gap}{text}{f' (default: {default})' if default else ''}")
    return "\n".join(lines)


class Flags:
    """Parsed flags, by name. Each accessor's error names the flag and the value."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._values = values = flags.FlagValues()  # type: ignore[no-untyped-call]
        for name, argument, default, text in (flag for each in _FLAGS.values() for flag in each):
            if isinstance(default, list):
                flags.DEFINE_multi_string(name, default, text, flag_values=values)
            elif argument:
                flags.DEFINE_string(name, default, text, flag_values=values)
            else:
                short = "h" if name == "help" else None
                flags.DEFINE_bool(name, False, text, flag_values=values, short_name=short)
        try:
            self.words = values(["fastdp", *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            raise Error(f"unknown flag --{error.flagname}{_hint(error.flagname, values)}") from None
        except flags.Error as error:
            raise Error(str(error)) from None

    def switch(self, name: str) -> bool:
        return bool(self._values[name].value)

    def text(self, name: str) -> str:
        return str(self._values[name].value).strip()

    def texts(self, name: str) -> list[str]:
        return [value.strip() for value in self._values[name].value or ()]

    def path(self, name: str) -> str:
        path = str(self._values[name].value or self._values[name].default)
        try:
            path.encode()
        except UnicodeError:
            raise Error(f"--{name} {path!r}: not UTF-8") from None
        return path and os.path.abspath(path)

    def directory(self, name: str) -> str:
        path = self.path(name)
        if path and not os.path.isdir(path):
            raise Error(f"--{name} {path}: no such directory")
        return path

    def number(self, name: str, least: int) -> int:
        text = self.text(name)
        if not re.fullmatch(r"[-+]?[0-9]{1,30}", text) or int(text) < least:
            raise Error(f"--{name} {text!r}: expected a whole number, {least} or more")
        return int(text)

    def choice(self, name: str, choices: Sequence[str]) -> str:
        text = self.text(name)
        if text.lower() not in choices:
            raise Error(f"--{name} {text!r}: expected one of {', '.join(choices)}")
        return text.lower()


def _hint(name: str, values: flags.FlagValues) -> str:
    import difflib

    close = difflib.get_close_matches(name, list(values), n=1)
    return f"; did you mean --{close[0]}?" if close else "; see --help"


def to_config(given: Flags) -> Config:
    prefix = given.directory("prefix").rstrip("/")
    return Config(
        _resources(given),
        Host(f"{prefix}/sys", given.directory("dev-root") or f"{prefix}/dev", f"{prefix}/dev"),
        KubeletConfig(
            given.choice("registration", config.REGISTRATIONS),
            given.path("device-plugin-path"),
            given.path("kubelet-dir"),
        ),
        given.number("v", 0),
    )


def _resources(given: Flags) -> tuple[Resource, ...]:
    names, drivers, dummy = (
        given.texts("resource"),
        given.texts("driver"),
        given.path("dummy-devices"),
    )
    for name in names:
        try:
            limits.check_resource_name(name)
        except Error as error:
            raise Error(f"--resource {error}") from None
    for flag, values in (("resource", names), ("driver", drivers)):
        for value in values:
            if not value or values.count(value) > 1:
                raise Error(f"--{flag} {value!r}: {'given twice' if value else 'empty'}")

    sources: list[Selector | DummyFile]
    on_demand = not names
    if dummy:
        if len(names) != 1 or drivers:
            raise Error(f"--dummy-devices {dummy}: needs exactly one --resource, and no --driver")
        sources = [DummyFile(dummy)]
    elif drivers:
        if len(names) != len(drivers):
            raise Error(f"--driver {drivers[-1]!r}: give one --driver for each --resource")
        sources = [Selector(driver=driver) for driver in drivers]
    else:
        names = names or ["gpu.intel.com/i915", "gpu.intel.com/xe"]
        sources = [_implied_selector(name) for name in names]

    shares = given.number("shared-dev-num", 1)
    policy = given.choice("allocation-policy", config.POLICIES)
    return tuple(
        Resource(name, source, shares=shares, policy=policy, on_demand=on_demand)
        for name, source in zip(names, sources, strict=True)
    )


def _implied_selector(resource: str) -> Selector:
    domain, _, name = resource.partition("/")
    if domain == "gpu.intel.com":
        return Selector(driver=name, vendor=INTEL)
    raise Error(f"--resource {resource!r}: say what it offers, with --driver or --dummy-devices")
