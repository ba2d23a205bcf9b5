"""Tell whether a launcher is there, by the locks that it holds for as long as it lives."""

import contextlib
import fcntl
from typing import Optional, Sequence

ALIVE, SUSPENDED, GONE, UNKNOWN = "alive", "suspended", "gone", "unknown"


def presence(locks: Sequence[str], pid: Optional[int], is_here: bool) -> str:
    """A free lock proves nothing on another machine, since not every network disk shares locks."""
    found = UNKNOWN
    for path in locks:
        with contextlib.suppress(OSError), open(path, "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return SUSPENDED if is_here and _is_suspended(pid) else ALIVE
            found = GONE if is_here else UNKNOWN
    return found


def _is_suspended(pid: Optional[int]) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"T")
    return False
