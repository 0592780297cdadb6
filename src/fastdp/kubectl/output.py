"""All that is printed passes through here, so that no text from a node or pod drives a terminal."""

import json
import sys
from collections.abc import Iterable, Sequence

from fastdp.runtime.text import one_line

_SHOWN = 3


def say(*lines: str) -> None:
    print(*map(one_line, lines), sep="\n", flush=True)


def warn(text: str) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr, flush=True)


def nothing(text: str) -> None:
    """As in kubectl, an empty list is no error, and leaves stdout empty."""
    print(one_line(text), file=sys.stderr, flush=True)


def dump(value: object, form: str, *, is_one_of_many: bool = False) -> None:
    """Both forms are ASCII, with an escape for every other character."""
    if form == "json":
        print(json.dumps(value, indent=None if is_one_of_many else 2), flush=True)
        return
    import yaml

    text = yaml.dump(value, Dumper=yaml.CSafeDumper, sort_keys=False, explicit_start=is_one_of_many)
    print(text, end="", flush=True)


class Table:
    """Later rows keep the widths of the earlier ones, as under `kubectl get --watch`."""

    def __init__(self, headings: Sequence[str], *, has_headings: bool = True) -> None:
        self._unshown, self._widths = [headings] * has_headings, [0] * len(headings)

    def add(self, rows: Iterable[Sequence[str]], indent: str = "") -> None:
        cells = [[one_line(cell) or "-" for cell in row] for row in (*self._unshown, *rows)]
        if len(cells) > len(self._unshown):
            widths = (max(map(len, column)) for column in zip(*cells, strict=True))
            self._unshown, self._widths = [], list(map(max, self._widths, widths))
            lines = ("   ".join(map(str.ljust, row, self._widths)).rstrip() for row in cells)
            print(indent + f"\n{indent}".join(lines), flush=True)


def word(text: str) -> str:
    """For a column that others follow, so that awk and sort can count them."""
    return text.replace(" ", "-")


def age(seconds: float) -> str:
    for unit, size, least in ("d", 86400, 2), ("h", 3600, 3), ("m", 60, 2):
        if seconds >= size * least:
            return f"{int(seconds // size)}{unit}"
    return f"{max(0, int(seconds))}s"


def count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'s' * (number != 1)}"


def some(names: Sequence[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(names) - _SHOWN} more" if names[_SHOWN:] else ""
    return separator.join(names[:_SHOWN]) + more
