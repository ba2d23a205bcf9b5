"""Host ranges such as `gpu[01-04,07]`: expanding them, and folding names back into them."""

import itertools
import re
from collections.abc import Iterable

from hvdlaunch.errors import UsageError

MAX_HOSTS = 4096
_LONGEST_NAME = 253

_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_NUMBERED = re.compile(r"(.*?)([0-9]+)([^0-9]*)")


def check_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise UsageError(f"more than {MAX_HOSTS:,} hosts", "check the list for a mistyped range")


def split(text: str) -> list[str]:
    """Split a list at the commas and spaces that are outside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)


def expand(pattern: str) -> list[str]:
    """Return the names that one pattern stands for, in order and with their padding."""
    pieces = _BRACKETS.split(pattern)
    if any("[" in piece or "]" in piece for piece in pieces[::2]):
        raise UsageError(f"unbalanced brackets in {pattern!r}", "write a range as gpu[01-04]")
    choices = []
    total = 1
    for index, piece in enumerate(pieces):
        choices.append(numbers(piece) if index % 2 else [piece])
        total *= len(choices[-1])
        check_count(total)
    if sum(len(each[-1]) for each in choices) > _LONGEST_NAME:
        raise UsageError(f"{pattern[:40]!r}... is too long for a host's name", "check the list")
    return ["".join(parts) for parts in itertools.product(*choices)]


def expand_list(text: str) -> list[str]:
    names: list[str] = []
    for pattern in split(text):
        names += expand(pattern)
        check_count(len(names))
    return names


def numbers(spans: str) -> list[str]:
    """Expand ranges: `01-03,7` gives 01, 02, 03 and 7."""
    found: list[str] = []
    for span in spans.split(","):
        match = _SPAN.fullmatch(span.strip())
        if not match:
            raise UsageError(f"{span!r} is not a number or a range", "write it as in 01-04,07")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise UsageError(f"the range {span} runs backwards", f"write {match[2]}-{match[1]}")
        check_count(len(found) + last - first + 1)
        found += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return found


def fold_numbers(digits: Iterable[str]) -> str:
    """Fold numbers into ranges. This is the inverse of `numbers`."""
    spans: list[list[str]] = []
    for item in sorted(digits, key=lambda item: (len(item), item)):
        if spans and item == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = item
        else:
            spans.append([item, item])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in spans)


def fold(names: Iterable[str]) -> str:
    """Return a short list that expands to these names."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        if match:
            families.setdefault((match[1], match[3]), []).append(match[2])
        else:
            families[name, "\0"] = []
    folded = []
    for (prefix, suffix), digits in families.items():
        if len(digits) > 1:
            folded.append(f"{prefix}[{fold_numbers(digits)}]{suffix}")
        else:
            folded.append(prefix + digits[0] + suffix if digits else prefix)
    return ",".join(folded)
