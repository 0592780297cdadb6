"""`kubectl fastdp`. It runs on an operator's machine, and knows nodes only by their reports.

It exits with status 0, with 130 on Ctrl-C, or with 1 and one line that says why.
"""

import importlib
import io
import os
import signal
import sys
from typing import NoReturn

from fastdp.kubectl import options
from fastdp.model import Error
from fastdp.runtime.text import one_line

_MODULES = dict.fromkeys(("cordon", "uncordon", "drain", "clear"), "act")


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either may have to tidy up.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack a letter of someone's text.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 1
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
        status = 0
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        pass
    except (Error, OSError) as error:
        sys.stdout.flush()
        print(f"error: {one_line(str(error))}", file=sys.stderr, flush=True)
    os._exit(status)  # Freeing a whole fleet's records would take a tenth of the time of `get`.


def _run(arguments: list[str]) -> None:
    from fastdp.kubectl.proxy import Proxy

    given = options.parse(arguments)
    with Proxy(given.connection) as proxy:  # It starts while we import the rest.
        from fastdp.kubectl.client import Client

        module = importlib.import_module(f"{__name__}.{_MODULES.get(given.command, given.command)}")
        getattr(module, given.command)(Client(proxy, given.request_timeout), given)
