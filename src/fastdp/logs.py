"""glog-style lines on stderr."""

import logging

from absl.logging import get_absl_log_prefix


def one_line(text: str) -> str:
    """Escapes whatever could forge a log line or drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return get_absl_log_prefix(record) + one_line(record.message)


def start(verbosity: int = 0) -> None:
    """Does nothing in a program that has set up logging itself."""
    logger = logging.getLogger("fastdp")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if verbosity > 0 else logging.INFO)


class Complaint:
    """A lasting problem, logged when it begins or changes rather than at every retry."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._message: str | None = None

    def make(self, message: str) -> None:
        if message != self._message:
            self._message = message
            self._logger.warning("%s", message, stacklevel=2)

    def withdraw(self) -> bool:
        """Returns whether there was one."""
        message, self._message = self._message, None
        return message is not None
