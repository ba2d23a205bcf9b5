"""Work out from a manifest's first lines how it is laid out."""

import collections
import csv
import json
import os
import re
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple, Union

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.native import to_native

Column = Union[int, str]
"""An index in a table, or a key in JSON Lines."""

_DELIMITERS = ",\t;|"
_SIZE_NAMES = (
    "wav_filesize duration duration_ms duration_s n_frames num_frames frames num_samples "
    "n_samples filesize file_size num_tokens length size"
).split()
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_FILE_NAME = re.compile(
    r".+\.(wav|flac|mp3|ogg|opus|sph|m4a|npy|npz|pt|png|jpe?g|txt|tfrecords?)", re.I
)


class Layout(NamedTuple):
    kind: str
    """table, json or lines."""
    skipped_lines: int = 0
    """Titles and the header: everything above the first row."""
    header: Tuple[str, ...] = ()
    delimiter: str = ","
    columns: int = 1
    size: Optional[Column] = None
    paths: Tuple[Column, ...] = ()
    """Columns whose values are files, named relative to the manifest."""
    notes: Tuple[str, ...] = ()


def number(cell: Any) -> Optional[float]:
    text = str(cell).strip().strip('"')
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def detect(path: str, lines: Sequence[str]) -> Layout:
    extension = os.path.splitext(path)[1].lower()
    folder = os.path.dirname(os.path.abspath(path))
    filled = [line for line in lines if line.strip()]
    if not filled:
        return Layout("lines")
    records = [record for record in map(_json_object, filled) if record is not None]
    if extension in (".json", ".jsonl", ".ndjson") or len(records) == len(filled):
        first = records[0] if records else {}
        size = _size_column({key: key for key in first}, first)
        return Layout("json", size=size, paths=_path_columns(first, records, folder))
    if extension in (".csv", ".tsv") or any("wav_filename" in line for line in filled[:5]):
        return _table(path, lines, "\t" if extension == ".tsv" else ",", folder)
    rows = [{0: line.rstrip("\r\n")} for line in filled]
    return Layout("lines", paths=_path_columns([0], rows, folder))


def _json_object(line: str) -> Optional[Dict[str, Any]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _parse(lines: Sequence[str], delimiter: str) -> List[Tuple[int, int, List[str]]]:
    """Return the non-empty rows, each with its first line and the line after its last."""
    reader = csv.reader((line.replace("\r", "") for line in lines), delimiter=delimiter)
    rows, above = [], 0
    for row in reader:
        if "".join(row).strip():
            rows.append((above, reader.line_num, row))
        above = reader.line_num
    return rows


def _width(rows: Sequence[Tuple[int, int, List[str]]]) -> Tuple[int, int]:
    """Return the usual number of cells, if above one, and how many rows have it."""
    widths = collections.Counter(len(row) for _, _, row in rows if len(row) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _table(path: str, lines: Sequence[str], usual: str, folder: str) -> Layout:
    parsed = {mark: _parse(lines, mark) for mark in usual + _DELIMITERS}

    def fit(mark: str) -> float:
        """Return the share of rows that agree, where the header is one of them."""
        width, agreeing = _width(parsed[mark])
        heads = any(len(row) == width for _, _, row in parsed[mark][: 1 if mark == "|" else 6])
        return agreeing / len(parsed[mark]) if heads and agreeing else 0.0

    delimiter = max(usual + _DELIMITERS, key=fit)
    delimiter = delimiter if fit(delimiter) > 0.5 else usual
    rows = parsed[delimiter]
    if not rows:
        return Layout("lines", skipped_lines=len(lines))
    width = _width(rows)[0] if fit(delimiter) >= 0.5 else 1
    notes = []
    while width > 1 and len(rows) > 1 and _is_title(rows[0][2], rows[1:], width):
        above, _, title = rows.pop(0)
        if title[0].startswith("/"):
            raise UsageError(
                f"{path}:{above + 1}: this line is a root folder, not a row or a header",
                "join it to the paths below it, and remove it",
            )
        notes.append(f"line {above + 1} is a title, and is left out")
    above, through, first = rows[0]
    header: Tuple[str, ...] = ()
    if _is_header(first):
        header, above = tuple(first), through
        rows.pop(0)
    else:
        notes.append("its first row looks like data, so it has no header")
    cells = [dict(enumerate(row)) for _, _, row in rows]
    names = {name: index for index, name in enumerate(header)}
    size = _size_column(names, cells[0]) if cells else None
    paths = _path_columns(range(width), cells, folder)
    return Layout("table", above, header, delimiter, width, size, paths, tuple(notes))


def _is_title(row: List[str], below: Sequence[Tuple[int, int, List[str]]], width: int) -> bool:
    """Return whether the row is a title: it fills few cells, and a full header follows."""
    if (
        not _names_a_size(row)
        and _is_header(row)
        and any(_names_a_size(other) for _, _, other in below[:1])
    ):
        return True  # a row of headings over the real header
    filled = sum(bool(cell.strip()) for cell in row)
    if filled > 1 and len(row) >= width and filled >= width - 1:
        return False
    return len(row) == 1 or any(
        len(other) == width and _is_header(other) and sum(map(bool, other)) > filled
        for _, _, other in below[:5]
    )


def _names_a_size(row: List[str]) -> bool:
    return _is_header(row) and any(cell.strip().lower() in _SIZE_NAMES for cell in row)


def _is_header(row: List[str]) -> bool:
    if len(row) > 2 and row == [str(index) for index in range(len(row))]:
        return True  # as pandas names columns that have no names
    return not any(
        number(cell) is not None or _FILE_NAME.fullmatch(cell.strip()) or len(cell.split()) > 5
        for cell in row
    )


def _size_column(names: Dict[str, Any], first: Dict[Any, Any]) -> Optional[Column]:
    columns: Dict[str, Column] = {name.strip().lower(): column for name, column in names.items()}
    for name in _SIZE_NAMES:
        # `size` and `length` may as well hold S, M and L.
        if name in columns and (
            name not in ("size", "length") or number(first.get(columns[name])) is not None
        ):
            return columns[name]
    return None


def _path_columns(
    columns: Iterable[Column], rows: Sequence[Dict[Any, Any]], folder: str
) -> Tuple[Column, ...]:
    def holds_paths(column: Column) -> bool:
        cells = [row.get(column) for row in rows[:50]]
        relative = [cell for cell in cells if isinstance(cell, str) and is_relative(cell)]
        found = sum(
            os.path.isfile(os.path.join(folder, to_native(cell)))
            for cell in relative
            if not re.search("[\0\ud800-\udfff]", cell)
        )
        return found * 2 > len(relative)

    return tuple(filter(holds_paths, columns))


def is_relative(path: str) -> bool:
    return bool(path) and not path.startswith("/") and "://" not in path
