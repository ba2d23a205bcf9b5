"""Wording that messages share, and making any text safe for a terminal."""

import re
import signal
from typing import Iterable, List, Sequence

_UNPRINTABLE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]"


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a path cannot steer the terminal."""
    return re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return "{:,} {}{}".format(number, noun, "s" * (number != 1))


def size_of(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def clock(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def columns(rows: Sequence[Sequence[str]]) -> List[str]:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a fix for a misspelt name."""
    import difflib

    known = sorted(known)
    close = difflib.get_close_matches(word.lower().replace("-", "_"), known, 1)
    return f"did you mean `{close[0]}`?" if close else "use one of: " + ", ".join(known)


def ending(status: int) -> str:
    """Return how a process ended, from a status that is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return "was killed by " + signal.Signals(-status).name
    except ValueError:
        return f"was killed by signal {-status}"
