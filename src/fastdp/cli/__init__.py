"""The `fastdp` command."""

import gc
import importlib
import io
import os
import resource
import signal
import sys
import traceback
from typing import NoReturn

from fastdp.runtime.imports import postponed
from fastdp.runtime.signals import STOP_SIGNALS

# A daemon at rest never uses these, and they would add a quarter to its start.
_UNUSED = (
    *("asyncio", "grpc.aio", "csv", "shutil", "tempfile", "calendar", "ipaddress", "random"),
    *("getpass", "timeit", "xml.dom.minidom"),
    # These are for a protobuf without its C part.
    "google.protobuf.descriptor_database",
    "google.protobuf.internal.python_message",
    "google.protobuf.text_encoding",
)


def main() -> NoReturn:
    for number in STOP_SIGNALS:  # Until the daemon has a socket to remove, it can just exit.
        signal.signal(number, lambda *_: os._exit(0))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # 1,024 is too few for 256 resources.
    gc.disable()  # Starting up makes many objects and no garbage.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC would log every closed connection.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack a letter of someone's text.
        sys.stdout.reconfigure(errors="backslashreplace")
    with postponed(*_UNUSED):
        from fastdp.model import Error
        from fastdp.runtime import logs
        from fastdp.runtime.text import one_line
    status, message = 1, ""
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
        status = 0
    except BrokenPipeError:
        pass
    except (Error, OSError) as error:
        message = f"fastdp: {one_line(str(error))}\n"
    except Exception:
        message = traceback.format_exc()
    if logs.flush():
        print(message, end="", file=sys.stderr, flush=True)
    # Nothing is left to tidy, and a thread stuck in a read from a hung GPU must not hold us up.
    os._exit(status)


def _run(arguments: list[str]) -> None:
    with postponed(*_UNUSED):
        from fastdp.cli import commands
        from fastdp.config.flags import Flags
        from fastdp.host.devscan import spare_memory

        spare_memory()
        given = Flags(arguments)
        if not (given.words or given.help or given.version):
            importlib.import_module("fastdp.daemon.main")
    if given.words:
        gc.enable()
        for number in STOP_SIGNALS:  # An interrupted command has not succeeded.
            signal.signal(number, signal.SIG_DFL)
    commands.run(given, on_started=_enable_gc)


def _enable_gc() -> None:
    gc.freeze()  # A full collection could otherwise hold up an event for milliseconds.
    gc.enable()
