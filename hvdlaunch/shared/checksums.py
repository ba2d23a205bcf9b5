"""How the launcher and the hosts tell whether two files are the same."""

import os
import sys
from typing import Optional


def checksum(path: str, size: int = sys.maxsize) -> Optional[str]:
    """Return the checksum of the file's first `size` bytes, or None if it cannot be read."""
    import hashlib

    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(min(1 << 20, size - file.tell())), b""):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()


def stamp(status: os.stat_result) -> str:
    """Return what changes when a file is written again, for files that are too large to read."""
    return f"{status.st_size}-{status.st_mtime_ns}"
