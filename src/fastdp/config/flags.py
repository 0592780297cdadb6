"""The command line's flags, and their help."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from absl import flags

from fastdp import config
from fastdp.model import Error

T = TypeVar("T")


class Flag(NamedTuple):
    name: str
    argument: str  # a switch has none
    help: str
    default: str = ""
    repeats: bool = False


_USAGE = """\
fastdp gives Kubernetes pods their GPUs.

  fastdp [flags]                  serve the kubelet
  fastdp list [--json] [flags]    show each device, and its resource or why it is skipped
  fastdp status [--watch|--json]  show what the running daemon sees; needs --query-port
  fastdp cordon DEVICE [--reason TEXT]
  fastdp uncordon DEVICE          take a GPU out of service, and put it back
  fastdp demo                     watch it work; needs no root, GPU or cluster
"""

_GROUPS = {
    "What to offer (by default gpu.intel.com/i915 and gpu.intel.com/xe)": [
        Flag("resource", "NAME", "gpu.intel.com/DRIVER, amd.com/gpu, or any name", repeats=True),
        Flag("driver", "NAME", "select by kernel driver; one for each --resource", repeats=True),
        Flag("dummy-devices", "FILE", "serve a JSON list as the --resource"),
        Flag("config", "FILE", "resources in YAML or JSON; edits apply live"),
        Flag("device", "YAML", "device nodes by path or USB ID", repeats=True),
        Flag("domain", "NAME", "of --device resources", "squat.ai"),
        Flag("allow-ids", "IDS", "offer only these PCI device IDs"),
        Flag("deny-ids", "IDS", "offer all but these"),
        Flag("enable-monitoring", "", "add a resource that gives every Intel GPU at once"),
        Flag("monitoring-mode", "MODE", "single, or split by driver", "single"),
    ],
    "How to hand it out": [
        Flag("shared-dev-num", "N", "containers that may share a device", "1"),
        Flag("allocation-policy", "P", ", ".join(config.POLICIES), "none"),
        Flag("bypath", "MODE", "/dev/dri/by-path: " + ", ".join(config.BYPATH_MODES), "single"),
        Flag("cdi", "", "give GPUs through CDI specs"),
        Flag("cdi-render-group", "", "with --cdi or --dra, let non-root pods open their GPU"),
    ],
    "Dynamic Resource Allocation": [
        Flag("dra", "", "serve DRA instead of the device plugin API"),
        Flag("dra-driver", "NAME", "instead of the resource's domain"),
        Flag("share-mode", "", "share GPUs by millicores and memory"),
        Flag("dra-evict", "", "evict the pods of an unhealthy GPU"),
    ],
    "Health": [
        Flag("health-period", "TIME", "between polls", "5s"),
        Flag("health-hold-down", "TIME", "how long a polled fault must be gone to clear", "15s"),
        Flag("disable-checks", "LIST", ",".join(config.CHECKS)),
        Flag("health-management", "", "check temperatures too"),
        Flag("temp-limit", "C", "for every sensor", "100"),
        Flag("gpu-temp-limit", "C", "for the GPU's own", "100"),
        Flag("memory-temp-limit", "C", "for its memory's", "100"),
    ],
    "Operating it (all off by default)": [
        Flag("probe-port", "PORT", "serve /healthz and /readyz"),
        Flag("query-port", "PORT", "serve those, /metrics, /devices, /usage and /graph"),
        Flag("query-addr", "ADDR", "of the query server", "127.0.0.1"),
        Flag("usage", "", "sample each pod's use of its GPU; needs hostPID"),
        Flag("sample-period", "TIME", "between samples", "1s"),
        Flag("node-labels", "K=V,...", "label the node with these, and with its GPUs"),
        Flag("delete-rejected-pods", "", "those that failed admission and have a controller"),
        Flag("allocation-check-period", "T", "between checks of pods and labels", "30s"),
        Flag("kubeconfig", "FILE", "instead of the in-cluster token"),
        Flag("hostname-override", "NAME", "the node's name, instead of $NODE_NAME"),
    ],
    "Where things are": [
        Flag("registration", "MODE", " or ".join(config.REGISTRATIONS), "kubelet"),
        Flag("device-plugin-path", "DIR", "of kubelet.sock", config.DEVICE_PLUGIN_PATH),
        Flag("kubelet-dir", "DIR", "the kubelet's root", config.KUBELET_DIR),
        Flag("state-dir", "DIR", "what outlives a restart", "/var/lib/fastdp"),
        Flag("cdi-dir", "DIR", "where the runtime reads specs", "/var/run/cdi"),
        Flag("dev-root", "DIR", "where the host's /dev is mounted; replies still say /dev"),
        Flag("prefix", "DIR", "use DIR/sys and DIR/dev, in replies too"),
    ],
    "Other": [
        Flag("v", "N", "from 1, also log each allocation and attempt to register", "0"),
        Flag("version", "", "print the version"),
        Flag("help", "", "print this"),
    ],
}

_UNLISTED = [
    Flag("json", "", "for commands that print"),
    Flag("watch", "", "for status"),
    Flag("reason", "TEXT", "for cordon"),
    Flag("wsl", "", "Intel's; refused"),
    Flag("xpumd-endpoint", "PATH", "Intel's; refused"),
    Flag("logtostderr", "", "klog's; ignored"),
    Flag("alsologtostderr", "", "klog's; ignored"),
    Flag("stderrthreshold", "LEVEL", "klog's; ignored"),
    Flag("vmodule", "LIST", "klog's; ignored"),
]


def usage() -> str:
    lines = [_USAGE]
    for heading, group in _GROUPS.items():
        lines.append(f"{heading}:")
        for flag in group:
            spelling = f"{'-' if len(flag.name) == 1 else '--'}{flag.name} {flag.argument}"
            note = " (repeatable)" if flag.repeats else flag.default and f" [{flag.default}]"
            lines.append(f"  {spelling:<28} {flag.help}{note}")
    return "\n".join(lines)


class Flags:
    """Parsed flags, by name. Each accessor's error names the flag and the value."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._values = values = flags.FlagValues()  # type: ignore[no-untyped-call]
        for flag in (each for group in (*_GROUPS.values(), _UNLISTED) for each in group):
            if flag.repeats:
                flags.DEFINE_multi_string(flag.name, [], flag.help, flag_values=values)
            elif flag.argument:
                flags.DEFINE_string(flag.name, flag.default, flag.help, flag_values=values)
            else:
                short = "h" if flag.name == "help" else None
                flags.DEFINE_bool(flag.name, False, flag.help, flag_values=values, short_name=short)
        if any(word.lstrip("-").startswith("flagfile") and word[0] == "-" for word in arguments):
            raise Error("unknown flag --flagfile; did you mean --config?")  # absl would read it
        try:
            self.words = values(["fastdp", *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            raise Error(f"unknown flag --{error.flagname}{self._hint(error.flagname)}") from None
        except flags.Error as error:
            raise Error(str(error)) from None

    def switch(self, name: str) -> bool:
        return bool(self._values[name].value)

    def is_given(self, name: str) -> bool:
        return bool(self._values[name].present)

    def text(self, name: str) -> str:
        return str(self._values[name].value).strip()

    def texts(self, name: str) -> list[str]:
        return list(self._values[name].value or ())

    def read(self, name: str, parse: Callable[[str], T], text: str | None = None) -> T:
        try:
            return parse(self.text(name) if text is None else text.strip())
        except Error as error:
            raise Error(f"--{name} {error}") from None

    def path(self, name: str) -> str:
        path = str(self._values[name].value)
        if not path.isprintable() or (self._values[name].default and not path):
            raise Error(f"--{name} {path!r}: expected a path")
        return path and os.path.abspath(path)

    def directory(self, name: str, *, may_come_later: bool = False) -> str:
        path = self.path(name)
        if path and not os.path.isdir(path) and (os.path.exists(path) or not may_come_later):
            raise Error(f"--{name} {path}: no such directory")
        return path

    def _hint(self, name: str) -> str:
        import difflib

        close = difflib.get_close_matches(name, list(self._values), n=1)
        return f"; did you mean --{close[0]}?" if close else "; see --help"
