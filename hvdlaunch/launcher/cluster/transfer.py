"""Move files to and from hosts over the agents' pipes, in pieces that leave room for heartbeats."""

from __future__ import annotations

import base64
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.shared.protocol.questions import FilePiece, ReadFile, WriteFiles

_PIECE_BYTES = 1 << 20
_FILES_AT_ONCE = 500


class Upload(NamedTuple):
    path: str
    mode: int
    read: Callable[[], bytes]


def upload(cluster: Cluster, folders: Mapping[str, str], files: Iterable[Upload]) -> None:
    """Write the files under each host's folder. Each appears whole or not at all."""
    pieces: list[FilePiece] = []
    blob = bytearray()

    def flush() -> None:
        content = bytes(blob)
        cluster.ask(
            {name: WriteFiles(folder, tuple(pieces), content) for name, folder in folders.items()}
        )
        pieces.clear()
        blob.clear()

    for file in files:
        content = file.read()
        for start in range(0, len(content) or 1, _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            last = start + _PIECE_BYTES >= len(content)
            pieces.append(FilePiece(file.path, file.mode, len(piece), first=not start, last=last))
            blob += piece
            if len(blob) >= _PIECE_BYTES or len(pieces) >= _FILES_AT_ONCE:
                flush()
    if pieces:
        flush()


def download(
    cluster: Cluster, host: str, path: str, start: int = 0, size: int = sys.maxsize
) -> Iterator[bytes]:
    """Yield the file from `start` on, up to `size` if it has grown beyond that."""
    while True:
        question = ReadFile(path, start, min(_PIECE_BYTES, size - start))
        piece = base64.b64decode(cluster.ask({host: question})[host])
        yield piece
        start += len(piece)
        if len(piece) < _PIECE_BYTES:
            return
