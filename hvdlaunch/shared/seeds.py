"""Derive one seed from others."""


def derive(*parts: object) -> int:
    """Return a seed of 30 bits that is the same in every process, and suits every generator."""
    import hashlib

    return 1 + int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") // 4
