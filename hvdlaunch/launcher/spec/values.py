"""A value as the user wrote it, which remembers where, and the readers that give it a type.

Flags and YAML both arrive as text, and the option decides what the text means. That is why
`lr: 1e-4` is a number, and a host called `no` or `010` keeps its name.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.text import suggestion

_LARGEST = 10**9
_Reader = TypeVar("_Reader", bound=Callable[..., Any])
SCALAR = ["string", "number", "boolean"]
# To most parsers of YAML, 1e-4 is text.
_NUMBER = {"type": ["number", "string"], "pattern": r"^[0-9._]+([eE][-+]?[0-9]+)?$"}


def shaped(**schema: Any) -> Callable[[_Reader], _Reader]:
    """Say in JSON Schema what a reader takes."""

    def mark(read: _Reader) -> _Reader:
        vars(read)["shape"] = schema
        return read

    return mark


def shape_of(read: Callable[..., Any]) -> dict[str, Any]:
    return dict(vars(read).get("shape", {}))


@dataclass(frozen=True)
class Value:
    content: str | list[Value] | dict[str, Value] | None
    origin: str
    """A flag, or a file and line."""

    def error(self, message: str, fix: str) -> UsageError:
        return UsageError(f"{self.origin}: {message}", fix)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this value's origin on errors from code that does not know it."""
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.origin}: {error.message}", error.fix) from None


def text(value: Value) -> str:
    if isinstance(value.content, str):
        if "\0" in value.content:
            raise value.error("the text holds a NUL character", "remove it")
        return value.content
    found = (
        "a list" if isinstance(value.content, list) else "a mapping" if value.content else "nothing"
    )
    raise value.error(
        f"expected a single value, found {found}",
        'put text that holds braces, brackets or ": " in quotes, as in "{lr}"',
    )


@shaped(type=SCALAR)
def word(value: Value) -> str:
    """Read text that is not empty."""
    if not text(value).strip():
        raise value.error("the value is empty", "give one, or leave the option out")
    return text(value)


def items(value: Value) -> list[Value]:
    """Read a list. A single value is a list of one."""
    return value.content if isinstance(value.content, list) else [value]


def mapping(value: Value, known: Collection[str] | None = None) -> dict[str, Value]:
    """Read a mapping without its empty entries, and check it against the `known` keys."""
    if not isinstance(value.content, dict):
        raise value.error("expected `key: value` entries", "put a space after each colon")
    entries: dict[str, Value] = {}
    for written, entry in value.content.items():
        key = written if known is None else written.replace("-", "_")
        if known is not None and key not in known:
            raise entry.error(f"unknown key `{written}`", suggestion(key, known))
        if key in entries:
            raise entry.error(f"`{key}` is given twice", "keep one of them")
        if entry.content is not None:
            entries[key] = entry
    return entries


def integer(lowest: int, highest: int = _LARGEST) -> Callable[[Value], int]:
    @shaped(type="integer", minimum=lowest, maximum=highest)
    def read(value: Value) -> int:
        written = text(value).strip()
        if not re.fullmatch(r"[-+]?[0-9]{1,18}(_[0-9]{3}){0,6}(\.0+)?", written):
            raise value.error(f"{written!r} is not a whole number", "write digits only, as in 4")
        number = int(written.partition(".")[0])
        if number < lowest:
            raise value.error(f"{number} is too small", f"use {lowest} or more")
        if number > highest:
            raise value.error(f"{number} is too large", f"use at most {highest}")
        return number

    return read


@shaped(**_NUMBER, minimum=0)
def non_negative(value: Value) -> float:
    try:
        number = float(text(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise value.error(
            f"{text(value)!r} is not a number of 0 or more", "write it as in 2, 0.001 or 1e-4"
        )
    return number


@shaped(**_NUMBER, exclusiveMinimum=0)
def positive(value: Value) -> float:
    if not non_negative(value):
        raise value.error("0 is too small", "use a number above 0")
    return non_negative(value)


@shaped(**_NUMBER, minimum=0, maximum=_LARGEST)
def duration(value: Value) -> float:
    if non_negative(value) > _LARGEST:
        raise value.error(f"{text(value)} seconds is too long", f"use at most {_LARGEST}")
    return non_negative(value)


def choice(*choices: str) -> Callable[[Value], str]:
    @shaped(enum=list(choices))
    def read(value: Value) -> str:
        written = text(value).strip().lower()
        if written not in choices:
            raise value.error(f"unknown choice {text(value)!r}", suggestion(written, choices))
        return written

    return read


@shaped(type="boolean")
def switch(value: Value) -> bool:
    written = text(value).strip().lower()
    if written not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise value.error(f"{text(value)!r} is neither true nor false", "write true or false")
    return written in ("true", "yes", "on", "1")


def matching(pattern: str, what: str, fix: str) -> Callable[[Value], str]:
    @shaped(type=SCALAR)
    def read(value: Value) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise value.error(f"{text(value)[:100]!r} is not {what}", fix)
        return text(value)

    return read


def assignments(value: Value) -> Iterator[tuple[Value, Value | None]]:
    """Yield names and values, from a mapping or from a list of `NAME=VALUE` or bare names."""
    for item in items(value):
        if isinstance(item.content, dict):
            for key, entry in item.content.items():
                yield Value(key, entry.origin), None if entry.content is None else entry
        else:
            name, equals, rest = text(item).partition("=")
            yield Value(name, item.origin), Value(rest, item.origin) if equals else None
