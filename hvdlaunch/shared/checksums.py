"""The checksum by which the launcher and the hosts compare files."""

from typing import Optional


def checksum(path: str) -> Optional[str]:
    import hashlib

    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(1 << 20), b""):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()
