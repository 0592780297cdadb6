"""Declares flags as typed attributes of a class. absl splits the command line."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from absl import flags

from fastdp.model import Error

T = TypeVar("T")


class Heading(NamedTuple):
    """Starts a section of the help. Flags under an empty heading are not listed."""

    text: str


class _Declaration(Generic[T]):
    def __init__(
        self,
        argument: str,
        help: str,
        parse: Callable[[str], T],
        default: str = "",
        *,
        alias: str | None = None,
    ) -> None:
        self._alias = alias
        self.argument, self.help, self._parse, self.default = argument, help, parse, default

    def __set_name__(self, _owner: type, name: str) -> None:
        self.name = name.replace("_", "-")

    def define(self, values: flags.FlagValues) -> None:
        flags.DEFINE_string(self.name, self.default, self.help, values, short_name=self._alias)

    def help_line(self) -> str:
        spelling = f"{'-' if len(self.name) == 1 else '--'}{self.name} {self.argument}"
        return f"  {spelling:<28} {self.help}{self.default and f' [{self.default}]'}"

    def parse(self, text: str) -> T:
        try:
            # YAML needs its indentation kept even.
            return self._parse(textwrap.dedent(text).strip())
        except Error as error:
            raise Error(f"--{self.name} {error}") from None


class Flag(_Declaration[T]):
    """Reading the attribute parses the value, and raises an Error that names the flag."""

    def __get__(self, given: "FlagSet", _owner: type) -> T:
        return self.parse(given.raw[self.name].value)


class OptionalFlag(_Declaration[T]):
    """Is None unless the command line has it."""

    def __get__(self, given: "FlagSet", _owner: type) -> T | None:
        raw = given.raw[self.name]
        return self.parse(raw.value) if raw.present else None


class RepeatedFlag(_Declaration[T]):
    def define(self, values: flags.FlagValues) -> None:
        flags.DEFINE_multi_string(self.name, [], self.help, flag_values=values)

    def help_line(self) -> str:
        return f"{super().help_line()} (repeatable)"

    def __get__(self, given: "FlagSet", _owner: type) -> list[T]:
        return [self.parse(text) for text in given.raw[self.name].value or ()]


class SetFlag(_Declaration[frozenset[T]]):
    """A list on one line. If it is given again, the lists add up."""

    def define(self, values: flags.FlagValues) -> None:
        flags.DEFINE_multi_string(self.name, [], self.help, flag_values=values)

    def __get__(self, given: "FlagSet", _owner: type) -> frozenset[T]:
        return self.parse(",".join(given.raw[self.name].value))


class Switch(_Declaration[bool]):
    def __init__(self, help: str, short_name: str | None = None) -> None:
        super().__init__("", help, bool)
        self._short_name = short_name

    def define(self, values: flags.FlagValues) -> None:
        flags.DEFINE_bool(self.name, False, self.help, values, short_name=self._short_name)

    def __get__(self, given: "FlagSet", _owner: type) -> bool:
        return bool(given.raw[self.name].value)


class OptionalSwitch(_Declaration[bool]):
    """Is None unless the command line has it."""

    def __init__(self, help: str, default: str = "") -> None:
        super().__init__("", help, bool, default)

    def define(self, values: flags.FlagValues) -> None:
        flags.DEFINE_bool(self.name, None, self.help, values)

    def __get__(self, given: "FlagSet", _owner: type) -> bool | None:
        value: bool | None = given.raw[self.name].value
        return value


class FlagSet:
    """A parsed command line. A subclass declares the flags."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.raw: Any = flags.FlagValues()  # type: ignore[no-untyped-call]
        for flag in vars(type(self)).values():
            if isinstance(flag, _Declaration):
                flag.define(self.raw)
        if any(word.lstrip("-").startswith("flagfile") and word[0] == "-" for word in arguments):
            raise Error("unknown flag --flagfile; did you mean --config?")  # absl would read it.
        try:
            self.words: list[str] = self.raw(["fastdp", *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            raise Error(f"unknown flag --{error.flagname}{self._hint(error.flagname)}") from None
        except flags.Error as error:
            raise Error(str(error)) from None

    def names(self) -> set[str]:
        """Those of the flags that the command line has."""
        return {name for name in self.raw if self.raw[name].present}

    def help_lines(self) -> Iterator[str]:
        heading = ""
        for member in vars(type(self)).values():
            if isinstance(member, Heading) and (heading := member.text):
                yield f"{heading}:"
            elif isinstance(member, _Declaration) and heading:
                yield member.help_line()

    def _hint(self, name: str) -> str:
        import difflib

        flag, _, value = name.partition(" ")
        if value and flag in self.raw:  # A YAML list of arguments is not split at spaces.
            return f"; did you mean --{flag}={value}?"
        close = difflib.get_close_matches(name, list(self.raw), n=1)
        return f"; did you mean --{close[0]}?" if close else "; see --help"
