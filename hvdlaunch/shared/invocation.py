"""Parse a Python command line."""

import os
import re
from typing import List, NamedTuple, Optional, Sequence

_INTERPRETER = re.compile(r"python[\d.]*")


class Invocation(NamedTuple):
    options: List[str]
    """The interpreter's own options."""
    target: List[str]
    """`FILE`, `-m MODULE` or `-c CODE`. Empty if there is none."""
    arguments: List[str]


def is_python(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(os.path.basename(program)))


def parse_python_arguments(argv: Sequence[str]) -> Invocation:
    """Split the arguments that follow the interpreter's name."""
    start = 0
    while start < len(argv) and argv[start].startswith("-") and argv[start] not in ("-m", "-c"):
        start += 2 if argv[start] in ("-W", "-X") else 1
    end = start + (2 if argv[start : start + 1] and argv[start] in ("-m", "-c") else 1)
    return Invocation(list(argv[:start]), list(argv[start:end]), list(argv[end:]))


def program_of(command: Sequence[str]) -> Optional[str]:
    """Return the script or module that Python or a shell is given, or else the program itself."""
    if command and (is_python(command[0]) or command[0] in ("bash", "sh")):
        target = parse_python_arguments(command[1:]).target
        return target[-1] if target and target[0] != "-c" else None
    return command[0] if command else None
