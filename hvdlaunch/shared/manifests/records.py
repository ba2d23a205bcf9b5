"""Find the TFRecord files of a folder or a pattern, and count their records."""

import glob
import os
import struct
import zlib
from typing import IO, List, NamedTuple, Optional, Sequence

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.manifests.encoding import open_unpacked
from hvdlaunch.shared.native import from_native

_HEAD = struct.Struct("<QI")  # a record's length, and the checksum of that length
_TAIL_BYTES = 4  # the checksum of its content
_THREADS = 8
_REWRITE = "write or copy it again, or move it away"


class RecordFile(NamedTuple):
    path: str
    records: int
    summary: int
    """A checksum of the records' own checksums."""


class RecordSet(NamedTuple):
    files: Sequence[RecordFile]
    left_out: Sequence[str]


def is_pattern(path: str) -> bool:
    return glob.has_magic(path) and not os.path.exists(path)


def find(path: str) -> Optional[RecordSet]:
    """Return None if the path is one file of another kind."""
    if not (os.path.isdir(path) or is_pattern(path)):
        return RecordSet([_count(path)], []) if _is_tfrecord(path) else None
    pattern = path if is_pattern(path) else os.path.join(glob.escape(path), "*")
    paths = sorted(filter(os.path.isfile, glob.glob(pattern)))
    kinds = {each: _is_tfrecord(each) for each in paths}
    for each in paths:
        if not kinds[each] and each.endswith((".tfrecord", ".tfrecords", ".tfrec")):
            raise UsageError(f"{each} is damaged, or compressed otherwise than with gzip", _REWRITE)
    if not any(kinds.values()):
        raise UsageError(
            f"{path} has no TFRecord file" + f" among its {len(paths):,}" * bool(paths),
            "give a manifest that lists the examples, one on each line; join several into one",
        )
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS) as pool:  # On a network disk, most of the time is waiting.
        files = list(pool.map(_count, filter(kinds.get, paths)))
    return RecordSet(files, [from_native(os.path.basename(p)) for p in paths if not kinds[p]])


def _masked_crc32c(content: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _is_tfrecord(path: str) -> bool:
    try:
        with open_unpacked(path) as file:
            head = file.read(_HEAD.size)
    except (OSError, EOFError, zlib.error):
        return False
    if not head:
        return ".tfrec" in os.path.basename(path)
    return len(head) == _HEAD.size and _HEAD.unpack(head)[1] == _masked_crc32c(head[:8])


def _count(path: str) -> RecordFile:
    try:
        with open_unpacked(path) as file:
            tails = _tails(file)
    except (OSError, EOFError, OverflowError, ValueError, zlib.error, struct.error):
        raise UsageError(f"{path} is cut short or damaged", _REWRITE) from None
    return RecordFile(path, len(tails), zlib.crc32(b"".join(tails)))


def _tails(file: IO[bytes]) -> List[bytes]:
    tails = []
    for head in iter(lambda: file.read(_HEAD.size), b""):
        file.seek(_HEAD.unpack(head)[0], os.SEEK_CUR)
        tails.append(file.read(_TAIL_BYTES))
        if len(tails[-1]) < _TAIL_BYTES:
            raise EOFError
    return tails
