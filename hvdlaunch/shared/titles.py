"""Change what `ps` shows of this process."""

import contextlib
import os
from typing import Sequence


def set_title(argv: Sequence[str]) -> None:
    """Set the title on Linux, cut to the length of the process's original command line."""
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/stat", "rb") as file:
            start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        line = b"\0".join(map(os.fsencode, argv))[: end - start - 1].ljust(end - start, b"\0")
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), line, start)
