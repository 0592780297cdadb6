"""Text for terminals and logs."""

from collections.abc import Iterable
from datetime import UTC, datetime

from fastdp.model import Error


def one_line(text: str) -> str:
    """Escapes whatever could forge a log line or drive a terminal."""
    if text.isprintable():  # This makes a table of a whole fleet several times quicker.
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(rows: Iterable[Iterable[object]]) -> str:
    cells = [["-" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.3g}Gi"


def iso_time(unix: float) -> str:
    return datetime.fromtimestamp(min(max(unix, 0), 2**37), UTC).isoformat("T", "seconds")


def describe(error: Exception) -> str:
    """Names the type of an exception whose message was not written for operators."""
    return str(error) if isinstance(error, Error | OSError) else f"{type(error).__name__}: {error}"
