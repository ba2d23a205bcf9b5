"""Read and change the flags of the user's command."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence


def _is_flag(argument: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", argument))


def _names(argument: str, flag: str) -> bool:
    """Return whether the argument is this flag. Some parsers take a long flag with one dash too."""
    return argument.partition("=")[0] in (
        flag,
        flag[1:] if len(flag) > 3 and flag[1] == "-" else flag,
    )


def span_of(argv: Sequence[str], flag: str) -> range | None:
    """Return the indices of a flag's last use, with all the arguments up to the next flag."""
    start = next((i for i in reversed(range(len(argv))) if _names(argv[i], flag)), None)
    if start is None:
        return None
    end = start + 1
    while "=" not in argv[start] and end < len(argv) and not _is_flag(argv[end]):
        end += 1
    return range(start, end)


def values_of(argv: Sequence[str], flag: str) -> list[str] | None:
    span = span_of(argv, flag)
    if span is None:
        return None
    _, equals, joined = argv[span.start].partition("=")
    return [joined] if equals else list(argv[span.start + 1 : span.stop])


def changed(argv: Sequence[str], changes: Mapping[str, str | None]) -> list[str]:
    """Take each changed flag out with its value, and add it again unless it is to go.

    An empty value makes a switch, and None removes the flag.
    """
    kept = []
    may_be_value = False
    for argument in argv:
        is_value = may_be_value and not _is_flag(argument)
        named = any(_names(argument, flag) for flag in changes)
        may_be_value = named and "=" not in argument
        if not is_value and not named:
            kept.append(argument)
    for flag, value in changes.items():
        kept += [] if value is None else [flag, value] if value else [flag]
    return kept
