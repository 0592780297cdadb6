"""The command line, after kubectl's."""

import argparse
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from fastdp import __version__
from fastdp.model import Error

Options = argparse.Namespace

_KUBECTLS = (  # These go to kubectl as they are.
    *("as", "as-group", "as-uid", "certificate-authority", "client-certificate", "client-key"),
    *("cluster", "server", "tls-server-name", "token", "user"),
)
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_TOP = {"gpu": "gpus", "po": "pods", "pod": "pods", "ns": "namespaces", "namespace": "namespaces"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see `{self.prog} --help`")


def parse(arguments: Sequence[str]) -> Options:
    """`connection` has the flags for kubectl."""
    parser = _parser()
    given, rest = parser.parse_known_args(arguments)
    # argparse takes no more names once a flag has come between them.
    if "nodes" in given and not any(word.startswith("-") for word in rest):
        given.nodes.extend(rest)
    elif rest:
        parser.error(f"unexpected argument {rest[0]!r}")
    if not given.command:
        parser.print_help()
        parser.exit()
    if given.command == "top":
        vars(given).update(_subject(given.by, given.nodes))
    if vars(given).get("nodes") and given.selector:
        parser.error("give names of nodes or -l, and not both")
    if vars(given).get("all_namespaces"):
        vars(given).pop("namespace", None)
    flags = vars(given).items()
    connection = [f"{name}={value}" for name, values in flags if name[0] == "-" for value in values]
    usual = {"namespace": None, "request_timeout": 60.0, "connection": connection}
    return Options(**{**usual, **vars(given)})


def _subject(first: str, nodes: list[str]) -> dict[str, object]:
    """The first word after `top` may already be a node."""
    by = _TOP.get(first, first)
    return {"by": by} if by in _TOP.values() else {"by": "gpus", "nodes": [first, *nodes]}


def _parser() -> argparse.ArgumentParser:
    common = _common()
    about = "See and steer the GPUs that fastdp serves. kubectl's flags for connecting work too."
    parser = _Parser(prog="kubectl fastdp", description=about, parents=[common])
    parser.add_argument("--version", action="version", version=f"kubectl-fastdp {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, parents=[common])

    def on_a_device(name: str, text: str) -> argparse.ArgumentParser:
        own = command(name, text)
        own.add_argument("node", metavar="NODE")
        own.add_argument("device", metavar="DEVICE", help="its name or address, as `get` shows it")
        return own

    get = command("get", "list every GPU, with its health and its pods")
    _add_listing(get)
    get.add_argument("-w", "--watch", action="store_true", help="then print each that changes")
    for name, text in (
        ("unhealthy", "out of service, missing or unknown"),
        ("free", "healthy, and with room for a pod"),
        ("idle", "held, but long unused"),
    ):
        get.add_argument(f"--{name}", action="store_true", help=f"those that are {text}")
    _add_output(on_a_device("describe", "show one GPU's faults and history"), "json", "yaml")

    top = command("top", "show use by GPU, pod or namespace")
    top.add_argument("by", nargs="?", default="gpus", metavar="gpus|pods|namespaces")
    _add_listing(top)

    for name, text, timeout in (
        ("cordon", "give a GPU to no new pod", "30s"),
        ("drain", "cordon a GPU, and evict its pods", "10m"),
        ("uncordon", "end a GPU's cordons and drains", "30s"),
        ("clear", "end a lasting fault or a quarantine, or forget a missing GPU", "30s"),
    ):
        own = on_a_device(name, text)
        _add_timeout(own, timeout)
        if name in ("cordon", "drain"):
            own.add_argument("--reason", default="", metavar="TEXT")

    command("why", "say why a GPU pod is Pending, or was rejected").add_argument(
        "pod", metavar="POD"
    )
    uninstall = command("uninstall", "remove fastdp and all that it has left, unless pods need it")
    uninstall.add_argument("release", nargs="?", default="fastdp", metavar="RELEASE")
    _add_timeout(uninstall, "2m")
    return parser


def _common() -> _Parser:
    """With no defaults, so that each may come before the command or after it."""
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, metavar in ("kubeconfig", "FILE"), ("context", "NAME"):
        common.add_argument(f"--{name}", dest=f"--{name}", action="append", metavar=metavar)
    for name in _KUBECTLS:
        common.add_argument(f"--{name}", dest=f"--{name}", action="append", help=argparse.SUPPRESS)
    insecure = "--insecure-skip-tls-verify"
    common.add_argument(
        insecure, dest=insecure, action="append_const", const="true", help=argparse.SUPPRESS
    )
    common.add_argument("-n", "--namespace", help="of the pods, or for uninstall of the release")
    common.add_argument("--request-timeout", type=_seconds, help=argparse.SUPPRESS)
    return common


def _add_listing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="*", metavar="NODE")
    parser.add_argument("-l", "--selector", default="", help="of nodes, such as pool=video")
    parser.add_argument("-A", "--all-namespaces", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--no-headers", action="store_true", help="nor the summary")
    _add_output(parser, "wide", "json", "yaml")


def _add_output(parser: argparse.ArgumentParser, *formats: str) -> None:
    parser.add_argument("-o", "--output", choices=formats)


def _add_timeout(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"how long to wait for a node, or 0 for no limit [{default}]"
    parser.add_argument("--timeout", type=_seconds, default=default, metavar="TIME", help=text)


def _seconds(text: str) -> float:
    """As Go writes a duration, such as 1m30s."""
    part = r"(\d{1,6}(?:\.\d+)?)(ms|s|m|h|$)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a time like 30s or 5m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text)) or math.inf
