"""Runs the command that a command line names. Each one imports only what it needs."""

from collections.abc import Callable, Sequence

from fastdp import __version__
from fastdp.config.commandline import to_config, to_config_anywhere
from fastdp.config.flags import Flags
from fastdp.model import Error
from fastdp.runtime import logs
from fastdp.settings import Resource

_ON_A_DEVICE = ("cordon", "uncordon", "drain", "repair", "clear")
_COMMANDS = "list", "status", "check", *_ON_A_DEVICE, "pause", "resume", "mps", "leftovers", "demo"
_USAGE = """\
fastdp gives Kubernetes pods their GPUs. With no command, it serves the kubelet.
  fastdp list [--json] [flags]    show each device, and its resource or why it is skipped
  fastdp status [--watch|--json]  show what the running daemon sees
  fastdp check [flags]            validate flags and a config; needs no hardware
  fastdp cordon DEVICE            take it out of service [--reason TEXT]; fastdp uncordon undoes it
  fastdp drain|repair DEVICE      with --heal: cordon it and evict its pods, or reset it now
  fastdp clear DEVICE             end a lasting fault or a quarantine, or forget a missing GPU
  fastdp pause|resume             let go of NVIDIA's driver, as for a reset, or take it up again
  fastdp demo                     watch it work; needs no root, GPU or cluster
"""


def run(
    given: Flags, plugins: Sequence[Resource] = (), on_started: Callable[[], None] = lambda: None
) -> None:
    """`plugins` are a library user's resources. `on_started` is for the daemon."""
    match given.words:
        case _ if given.help:
            print(_USAGE, *given.help_lines(), sep="\n")
        case _ if given.version:
            print(f"fastdp {__version__}")
        case []:
            logs.start("debug" if given.v else given.log_level or "info")
            config = to_config(given, plugins)
            from fastdp.daemon import main

            main.run(config, on_started)
        case ["list"]:
            from fastdp.cli import listing

            has_flags = bool(plugins or given.names() - {"json", "state-dir"})
            listing.run(to_config(given, plugins), as_json=given.json, has_flags=has_flags)
        case ["check"]:
            from fastdp.cli import check

            check.run(to_config_anywhere(given, plugins))
        case ["status"]:
            from fastdp.cli import status

            status.run(to_config(given), as_json=given.json, watch=given.watch)
        case ["cordon", device]:
            from fastdp.cli.cordon import cordon

            cordon(to_config(given, plugins), device, given.reason)
        case ["uncordon", device]:
            from fastdp.cli.cordon import uncordon

            uncordon(to_config(given, plugins), device)
        case ["drain", device]:
            from fastdp.cli.heal import drain

            drain(to_config(given, plugins), device, given.reason)
        case ["repair", device]:
            from fastdp.cli.heal import repair

            repair(given.state_dir, device)
        case ["clear", device]:
            from fastdp.cli.clear import clear

            clear(given.state_dir, device)
        case [command] if command in _ON_A_DEVICE:
            raise Error(f"{command} needs a DEVICE: a bus address, or a name like card0")
        case ["pause" | "resume" as verb]:
            from fastdp.cli import pause

            pause.run(given.state_dir, verb)
        case ["mps"]:
            from fastdp.kinds.nvidia.mps import tender

            logs.start()
            tender.run(given.state_dir, to_config(given).host)
        case ["leftovers", "list" | "delete" as verb]:
            from fastdp.cli import leftovers

            leftovers.run(to_config_anywhere(given), delete=verb == "delete")
        case ["leftovers"]:
            raise Error("leftovers needs list or delete")
        case ["demo"]:
            from fastdp.cli import demo

            demo.run()
        case words:
            stray = words[-1] if words[0] in _COMMANDS else words[0]
            raise Error(f"unexpected argument {stray!r}; see --help")
