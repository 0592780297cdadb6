"""YAML or JSON as a tree of text that remembers its lines.

No scalar is typed here. YAML 1.1 would read the ID 0755 as octal and the word `no` as false; the
key says what was meant.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import yaml

from fastdp.host.files import read_bytes
from fastdp.model import Error
from fastdp.parsing import values

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000  # This counts every alias as expanded.

T = TypeVar("T")
Pairs = tuple[tuple["Value", "Value"], ...]


@dataclass(frozen=True)
class Value:
    where: str  # The file and line.
    content: "str | list[Value] | Pairs"
    is_null: bool = False
    weight: int = 1
    warnings: list[str] = field(default_factory=list, compare=False)  # The whole document's.

    def error(self, message: str) -> Error:
        return Error(f"{self.where}: {message}")

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.where}: {message}")

    def raw(self) -> str:
        if not isinstance(self.content, str):
            raise self.error(f"expected one value, found {self._describe()}")
        return self.content

    def read(self, parse: Callable[[str], T]) -> T:
        text = self.raw().strip()
        try:
            return parse(text)
        except Error as error:
            raise self.error(str(error)) from None

    def items(self) -> "list[Value]":
        """A lone item stands for a list of one."""
        return self.content if isinstance(self.content, list) else [] if self.is_null else [self]

    def read_set(self, parse: Callable[[str], T]) -> frozenset[T]:
        """A list, or several values on one line."""
        return frozenset().union(
            *(item.read(lambda text: set(map(parse, values.words(text)))) for item in self.items())
        )

    def pairs(self) -> Pairs:
        """With `<<` merged in, ahead of the pairs that may override it."""
        if self.is_null:
            return ()
        if not isinstance(self.content, tuple):
            raise self.error(f"expected keys and values, found {self._describe()}")
        merged = [value for key, value in self.content if key.content == "<<"]
        own = tuple(pair for pair in self.content if pair[0].content != "<<")
        seen = set()
        for key, _ in own:
            if key.raw() in seen:
                raise key.error(f"{key.raw()[:80]!r} is given twice")
            seen.add(key.raw())
        bases = [base for each in merged for base in reversed(each.items())]
        return (*(pair for base in bases for pair in base.pairs()), *own)

    def fields(self, *known: str) -> "Fields":
        """Keys match whatever their letter case, dashes and underscores."""
        spellings = {_fold(key): key for key in known}
        found: dict[str, Value] = {}
        written: dict[str, str] = {}
        for key, value in self.pairs():
            text = key.raw()
            if not (name := spellings.get(_fold(text))):
                (nearest,) = difflib.get_close_matches(text[:80].lower(), known, 1, cutoff=0)
                raise key.error(f"unknown key {text[:80]!r}; did you mean {nearest!r}?")
            if written.setdefault(name, text) != text:
                raise key.error(f"{name!r} is given twice")
            found[name] = value
        return Fields(self, found)

    def _describe(self) -> str:
        if isinstance(self.content, str):
            return repr(self.content[:80])
        return "a list" if isinstance(self.content, list) else "keys and values"


@dataclass(frozen=True)
class Fields:
    parent: Value
    written: dict[str, Value]

    def get(self, key: str) -> Value | None:
        value = self.written.get(key)
        return value if value and not value.is_null else None

    def need(self, key: str) -> Value:
        if value := self.get(key):
            return value
        raise self.parent.error(f"{key!r} is missing")

    def read(self, key: str, parse: Callable[[str], T], default: T) -> T:
        value = self.get(key)
        return value.read(parse) if value and value.content != "" else default

    def warn_of(self, keys: Iterable[str], why: str) -> None:
        for key in keys:
            if value := self.get(key):
                value.warn(f"{key!r} has no effect {why}")

    def items(self, key: str) -> list[Value]:
        return self.written[key].items() if key in self.written else []


def _fold(key: str) -> str:
    return re.sub(r"[-_\s]", "", key).lower()


def read(path: str) -> str:
    """The file's text, in any encoding that YAML allows."""
    data = read_bytes(path, MAX_BYTES)
    try:
        text: str = yaml.reader.Reader(data).buffer.strip("\ufeff\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise Error(f"{path}:{line}: not UTF-8 text: {error.reason}") from None
    return re.sub("\r\n?", "\n", text)


def parse(text: str, origin: str, *, may_be_empty: bool = False) -> Value:
    try:
        return _Builder(yaml.parse(text, _Loader), origin).document(may_be_empty)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Error(f"{origin}:{line}: not YAML or JSON: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Error(f"{origin}:{line}: {error.reason}") from None
    except (ValueError, OverflowError):  # PyYAML's chr() of an escape
        raise Error(f"{origin}: an escape names a character that does not exist") from None


class _Loader(yaml.BaseLoader):
    """PyYAML stops at a tab between tokens and at a ? in brackets, both of which YAML allows."""

    def peek(self, index: int = 0) -> str:
        """Only the scanner's decisions go by this. It takes the text itself from the buffer."""
        buffer: str = self.buffer
        at: int = self.pointer + index
        if buffer[at] == "\t":
            is_indentation = not self.flow_level and at in self._indenting_tabs
            return "\t" if is_indentation else " "
        return "x" if buffer[at] == "?" and at and buffer[at - 1] not in " \t\n,[{" else buffer[at]

    @cached_property
    def _indenting_tabs(self) -> set[int]:
        """Those that come before a line's content. JSON as a whole may be indented."""
        indents = re.finditer(r"^[ \t]+(?=[^\s#{\0])", self.buffer, re.MULTILINE)
        return {at for found in indents for at in range(*found.span())}


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], origin: str) -> None:
        self._events, self._origin = events, origin
        self._anchors: dict[str, tuple[Value, int]] = {}  # Each comes with its height.
        self._count, self._warnings = 0, list[str]()

    def document(self, may_be_empty: bool) -> Value:
        found = [self._value(e, 0)[0] for e in self._events if isinstance(e, yaml.NodeEvent)]
        found = [each for each in found if not each.is_null]
        if not found and may_be_empty:
            return Value(self._origin, "", is_null=True)
        if not found:
            raise Error(f"{self._origin}: it is empty")
        if found[1:]:
            raise found[1].error("a second document; expected one")
        return found[0]

    def _value(self, event: yaml.NodeEvent, depth: int) -> tuple[Value, int]:
        where = f"{self._origin}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Error(f"{where}: unknown alias *{event.anchor}")
            value, height = self._anchors[event.anchor]
            self._admit(where, value.weight, depth + height)
            return value, height

        if (tag := getattr(event, "tag", None) or "!") != "!" and tag[0] == "!":
            raise Error(f"{where}: unknown tag {tag[:80]}")
        before, height = self._count, 0
        self._admit(where, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value.lower() in ("", "~", "null")
            # JSON spells characters beyond 16 bits as two escapes.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            value = Value(where, text, is_null, warnings=self._warnings)
        else:
            items = []
            while isinstance(inner := next(self._events), yaml.NodeEvent):
                item, below = self._value(inner, depth + 1)
                items.append(item)
                height = max(height, below + 1)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            content = items if is_list else tuple(zip(items[::2], items[1::2], strict=True))
            value = Value(where, content, weight=self._count - before, warnings=self._warnings)
        if event.anchor:
            self._anchors[event.anchor] = value, height
        return value, height

    def _admit(self, where: str, weight: int, depth: int) -> None:
        self._count += weight
        if depth > MAX_DEPTH:
            raise Error(f"{where}: nested deeper than the limit of {MAX_DEPTH}")
        if self._count > MAX_VALUES:
            raise Error(f"{where}: more than the limit of {MAX_VALUES} values, aliases expanded")
