"""The `fastdp` command."""

import os
import signal
import sys
import traceback
from typing import NoReturn

from fastdp import __version__, flags, logs
from fastdp.model import Error
from fastdp.supervisor import STOP_SIGNALS


def main() -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # it remarks on every closed connection
    status = 1
    try:
        _run(flags.Flags(sys.argv[1:]))
        sys.stdout.flush()
        status = 0
    except BrokenPipeError:
        pass
    except (Error, OSError) as error:
        print(f"fastdp: {logs.one_line(str(error))}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    # Nothing is left to tidy, and a thread stuck in a read from a hung GPU must not hold us up.
    os._exit(status)


def _run(given: flags.Flags) -> None:
    if given.switch("help"):
        print(flags.usage())
    elif given.switch("version"):
        print(f"fastdp {__version__}")
    elif given.words == ["demo"]:
        from fastdp import demo

        demo.run()
    elif given.words:
        raise Error(f"unexpected argument {given.words[-1]!r}; see --help")
    else:
        for number in STOP_SIGNALS:  # until there is a socket to remove
            signal.signal(number, lambda *_: os._exit(0))
        config = flags.to_config(given)
        logs.start(config.verbosity)
        from fastdp import daemon  # only now, so that --help and bad flags answer at once

        daemon.run(config)
