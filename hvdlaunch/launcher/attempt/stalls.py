"""Read Horovod's reports of collectives that only some ranks have joined."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

_MARKER = b"One or more tensors were submitted"
_SECONDS = re.compile(rb"for more than (\d+) seconds")
_MISSING = re.compile(rb"(\d+)!?: \[(.*)\]")


class Stall(NamedTuple):
    time: float
    missing: dict[int, list[str]]
    """For each rank that others wait for, the first few collectives that it has not joined."""

    def joined_by(self, rank: int) -> list[str]:
        """Horovod sorts each list, and ends one that it has cut short with dots."""
        own = self.missing.get(rank, [])
        names = {name.removesuffix(" ...") for each in self.missing.values() for name in each}
        end = own[-1].removesuffix(" ...") if own and own[-1].endswith(" ...") else None
        return sorted(name for name in names.difference(own) if not end or name < end)


class StallReader:
    def __init__(self, seconds: int) -> None:
        """Reports after `seconds` are those that we asked for, and are not for the user to read."""
        self.latest = Stall(0.0, {})
        self._seconds = seconds
        self._reading: dict[int, tuple[Stall, bool]] = {}

    def read(self, rank: int, lines: bytes) -> bytes:
        """Return what is left to show of these lines of a rank's standard error."""
        if rank not in self._reading and _MARKER not in lines:
            return lines
        return b"".join(line for line in lines.splitlines(True) if not self._take(rank, line))

    def _take(self, rank: int, line: bytes) -> bool:
        if _MARKER in line and (seconds := _SECONDS.search(line)):
            self._reading[rank] = Stall(time.monotonic(), {}), int(seconds[1]) == self._seconds
        elif rank not in self._reading:
            return False
        elif row := _MISSING.match(line):
            stall, is_ours = self._reading[rank]
            names = row[2].decode("utf-8", "replace").split(", ")
            self.latest = Stall(stall.time, {**stall.missing, int(row[1]): names})
            self._reading[rank] = self.latest, is_ours
        elif not line.startswith(b"Missing ranks:"):
            del self._reading[rank]
            return False
        return self._reading[rank][1]
