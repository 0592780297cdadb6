"""The `fastdp` command."""

import gc
import os
import signal
import sys
from functools import partial
from typing import NoReturn

from fastdp import __version__
from fastdp.model import Error
from fastdp.supervisor import STOP_SIGNALS
from fastdp.text import one_line

_COMMANDS = ("list", "status", "cordon", "uncordon", "demo")


def main() -> NoReturn:
    for number in STOP_SIGNALS:  # until there is a socket to remove
        signal.signal(number, lambda *_: os._exit(0))
    gc.disable()  # starting up makes many objects and no garbage; the daemon turns it on again
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # it remarks on every closed connection
    status = 1
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
        status = 0
    except BrokenPipeError:
        pass
    except (Error, OSError) as error:
        print(f"fastdp: {one_line(str(error))}", file=sys.stderr)
    except Exception:
        sys.excepthook(*sys.exc_info())
    # Nothing is left to tidy, and a thread stuck in a read from a hung GPU must not hold us up.
    os._exit(status)


def _run(arguments: list[str]) -> None:
    # Each command imports only what it needs, so that --help and bad flags answer at once.
    from fastdp import logs
    from fastdp.config import flags, values
    from fastdp.config.commandline import to_config

    given = flags.Flags(arguments)
    if given.words:
        gc.enable()
        for number in STOP_SIGNALS:  # an interrupted command has not succeeded
            signal.signal(number, signal.SIG_DFL)
    match given.words:
        case _ if given.switch("help"):
            print(flags.usage())
        case _ if given.switch("version"):
            print(f"fastdp {__version__}")
        case []:
            logs.start(given.read("v", partial(values.number, least=0)))
            config = to_config(given)
            from fastdp import daemon

            daemon.run(config)
        case ["list"]:
            from fastdp.commands import listing

            listing.run(to_config(given), given.switch("json"))
        case ["status"]:
            from fastdp.commands import status

            status.run(to_config(given), as_json=given.switch("json"), watch=given.switch("watch"))
        case ["cordon", device]:
            from fastdp.commands.cordon import cordon

            cordon(to_config(given), device, given.text("reason"))
        case ["uncordon", device]:
            from fastdp.commands.cordon import uncordon

            uncordon(to_config(given), device)
        case ["cordon" | "uncordon" as command]:
            raise Error(f"{command} needs a DEVICE: a bus address, or a name like card0")
        case ["demo"]:
            from fastdp.commands import demo

            demo.run()
        case words:
            stray = words[-1] if words[0] in _COMMANDS else words[0]
            raise Error(f"unexpected argument {stray!r}; see --help")
