"""glog-style lines on stderr. No thread waits for whoever reads them."""

import contextlib
import logging
import os
from concurrent.futures import wait
from functools import partial

from absl.logging import get_absl_log_prefix

from fastdp.runtime.calls import Pool
from fastdp.runtime.losses import LOSSES
from fastdp.runtime.text import one_line

LEVELS = {
    "all": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "none": logging.CRITICAL,
}
MAX_BACKLOG = 1 << 20  # Bytes that may wait for the reader. Further lines are dropped.
_FLUSH_TIMEOUT = 1.0


class _Handler(logging.Handler):
    """Hands each line to another thread, since a write to a full pipe blocks."""

    def __init__(self) -> None:
        super().__init__()
        self._writer = Pool(1, "log")
        self._queued = self._written = self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued - self._written > MAX_BACKLOG:
            self._dropped += 1
            LOSSES["log_lines_dropped_total"] += 1
            return
        prefix = get_absl_log_prefix(record)
        text = f"{prefix}{one_line(record.getMessage())}\n"
        if self._dropped:
            text = f"W{prefix[1:]}dropped {self._dropped} lines while nobody read the log\n{text}"
            self._dropped = 0
        self._queued += len(line := text.encode())
        self._writer.post(partial(self._write, line))

    def flush(self) -> None:
        self.drain()

    def drain(self) -> bool:
        """Waits briefly for the lines so far to be written. Returns whether they were."""
        if self._written == self._queued:
            return True
        return bool(wait([self._writer.submit(lambda: None)], _FLUSH_TIMEOUT).done)

    def _write(self, line: bytes) -> None:
        # This avoids sys.stderr, whose lock a blocked write would still hold at exit.
        with contextlib.suppress(OSError):
            rest = line
            while rest:
                rest = rest[os.write(2, rest) :]
        self._written += len(line)


def start(level: str = "info") -> None:
    """Does nothing in a program that has set up logging itself."""
    logger = logging.getLogger("fastdp")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(LEVELS[level])


def flush() -> bool:
    """Call this before exiting. Returns False if stderr is blocked."""
    handlers = logging.getLogger("fastdp").handlers
    return all(each.drain() for each in handlers if isinstance(each, _Handler))


class WarnOnce:
    """Logs a lasting problem when it begins or changes, and not at every retry."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self.message: str | None = None

    def warn(self, message: str) -> None:
        if message != self.message:
            self.message = message
            self._logger.warning("%s", message, stacklevel=2)

    def clear(self) -> bool:
        """Returns whether there had been a problem."""
        message, self.message = self.message, None
        return message is not None
