"""Write rows so that they mean the same in a shard as they did in the manifest."""

import csv
import io
import json
import os
import re
from typing import Any, Callable, List, Optional, Sequence

from hvdlaunch.shared.manifests.layout import is_relative
from hvdlaunch.shared.manifests.rows import Manifest

_QUOTE, _COLON, _SLASH = b'":/'  # Looking for a number in bytes is much quicker than for bytes.


def shard_delimiter(manifest: Manifest) -> str:
    """The script reads shards as it would read the manifest, so the delimiter stays.

    DeepSpeech's layout is the exception: it is defined with commas, and a spreadsheet changed it.
    """
    names = [name.strip().lower() for name in manifest.layout.header]
    spreadsheet = "wav_filename" in names and not manifest.path.lower().endswith(".tsv")
    return "," if spreadsheet else manifest.layout.delimiter


def header(manifest: Manifest) -> bytes:
    """Return what every shard begins with."""
    layout = manifest.layout
    if layout.root is not None:
        return manifest.top_line + b"\n"
    if layout.kind == "lines":
        return "".join(line + "\n" for line in layout.header).encode()
    return _joined(manifest, layout.header) + b"\n" if layout.header else b""


def resolved(manifest: Manifest, raw: bytes) -> Any:
    """Return one row as a list of cells, a JSON value or a line, with its paths made absolute."""
    kind, text = manifest.layout.kind, raw.decode()
    row: Any = [text]
    if kind == "json":
        row = json.loads(text) if text.strip() else {}
    elif kind == "table":
        row = next(manifest.cells([text]))
    if manifest.layout.root:
        row[:1] = [os.path.join(manifest.layout.root, cell) for cell in row[:1]]
    for column in manifest.layout.paths:
        try:
            cell = row[column]
        except (LookupError, TypeError):
            continue
        if isinstance(cell, str) and is_relative(cell):
            row[column] = f"{manifest.folder}/{cell}"
    return row[0] if kind == "lines" else row


def lines(manifest: Manifest, rows: Sequence[int]) -> bytes:
    """Return these rows as a shard holds them."""
    raw, change = list(manifest.raw(rows)), _rewriter(manifest)
    if tuple(manifest.layout.paths) == (0,) and _needs_no_parsing(manifest):
        text = b"\n".join([b"", *raw])
        if _has_plain_paths_first(text, manifest.layout.delimiter):
            return text.replace(b"\n", b"\n" + _encoded(manifest.folder + "/"))[1:] + b"\n"
    return b"\n".join(map(change, raw) if change else raw) + b"\n"


def _has_plain_paths_first(text: bytes, delimiter: str) -> bool:
    """Tell whether a relative path follows every line break, and no cell is quoted."""
    mark = re.escape(delimiter).encode()
    other = re.search(b"\n(?![^/\n%b][^\n%b]{4})" % (mark, mark), text)
    return not (other or _QUOTE in text or b"://" in text)


def _needs_no_parsing(manifest: Manifest) -> bool:
    mark = manifest.layout.delimiter
    is_plain = manifest.layout.kind == "table" and shard_delimiter(manifest) == mark
    return is_plain and not set(manifest.folder) & set('"\r\n' + mark)


def _rewriter(manifest: Manifest) -> Optional[Callable[[bytes], bytes]]:
    """Return a function from a manifest's row to a shard's, or None if rows need no change."""
    layout = manifest.layout
    if shard_delimiter(manifest) == layout.delimiter and not layout.paths:
        return None
    if layout.kind == "json":
        # Half of a surrogate pair, as in a text that was cut short, stays an escape.
        return lambda raw: (
            raw.strip()
            and json.dumps(resolved(manifest, raw), ensure_ascii=False).encode(
                "utf-8", "backslashreplace"
            )
        )
    if layout.kind == "lines":
        return lambda raw: _encoded(resolved(manifest, raw))

    def general(raw: bytes) -> bytes:
        return _joined(manifest, resolved(manifest, raw))

    if not _needs_no_parsing(manifest):
        return general
    mark, prefix = layout.delimiter.encode(), _encoded(manifest.folder + "/")
    columns: List[int] = list(map(int, layout.paths))
    last = columns[-1]

    def quick(raw: bytes) -> bytes:
        """Parsing and writing every row with the csv module would take three times as long."""
        cells = raw.split(mark, last + 1)
        if len(cells) <= last or _QUOTE in raw or (_COLON in raw and b"://" in raw):
            return general(raw)
        for column in columns:
            cell = cells[column]
            if cell[0] != _SLASH if len(cell) > 4 else is_relative(cell.decode()):
                cells[column] = prefix + cell
        return mark.join(cells)

    return quick


def _joined(manifest: Manifest, cells: Sequence[str]) -> bytes:
    delimiter = shard_delimiter(manifest)
    if not manifest.quoting and delimiter == manifest.layout.delimiter:
        return _encoded(delimiter.join(cells))
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(cells)
    return _encoded(line.getvalue()[:-2])


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
