"""glog-style lines on stderr."""

import logging

from absl.logging import get_absl_log_prefix

from fastdp.text import one_line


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
        self.message: str | None = None

    def make(self, message: str) -> None:
        if message != self.message:
            self.message = message
            self._logger.warning("%s", message, stacklevel=2)

    def withdraw(self) -> bool:
        """Returns whether there was one."""
        message, self.message = self.message, None
        return message is not None
