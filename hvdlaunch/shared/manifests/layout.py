"""Work out from a sample of a manifest's lines how it is laid out."""

import collections
import csv
import json
import os
import re
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple, Union

from hvdlaunch.shared.manifests import header as headers
from hvdlaunch.shared.native import to_native

Column = Union[int, str]
"""An index in a table, or a key in JSON Lines."""

_DELIMITERS = ",\t;|"
_MOST_TITLES = 6


class Layout(NamedTuple):
    kind: str
    """table, json or lines."""
    skipped_lines: int = 0
    """Titles, the header or a root line: everything above the first row."""
    header: Tuple[str, ...] = ()
    delimiter: str = ","
    columns: int = 1
    size: Optional[Column] = None
    paths: Tuple[Column, ...] = ()
    """Columns whose values are files, named relative to the manifest."""
    notes: Tuple[str, ...] = ()
    root: Optional[str] = None
    """A first line that names the folder of the files below it, as fairseq has. It may be empty."""
    doubtful_line: Optional[int] = None
    """This line, counted from 1, is taken as a row, but may as well be a header."""

    def name_of(self, column: Column) -> str:
        if isinstance(column, str):
            return column
        return (self.header[column].strip() if self.header[column:] else "") or str(column + 1)


class _Row(NamedTuple):
    first_line: int
    end_line: int
    cells: List[str]


def detect(
    path: str, lines: Sequence[str], later: Sequence[str] = (), header: Optional[bool] = None
) -> Layout:
    """`lines` are the file's first, and `later` are spread over the rest."""
    extension = os.path.splitext(re.sub(r"\.gz$", "", path.lower()))[1]
    folder = os.path.dirname(os.path.abspath(path))
    filled = [line for line in lines if line.strip()]
    if not filled:
        return Layout("lines")
    records = [record for record in map(_json_object, filled) if record is not None]
    if extension in (".json", ".jsonl", ".ndjson") or len(records) == len(filled):
        first = records[0] if records else {}
        size = _size_column({key: key for key in first}, first)
        return Layout("json", size=size, paths=_path_columns(first, records, folder))
    table = _table(lines, later, "\t" if extension == ".tsv" else ",", folder, header)
    if extension in (".csv", ".tsv") or (table.header and table.columns > 1 and not table.notes):
        return table
    if "wav_filename" in map(str.strip, table.header):
        return table
    paths = _path_columns([0], [{0: line.rstrip("\r\n")} for line in filled], folder)
    if header:
        top = lines.index(filled[0])
        return Layout("lines", top + 1, (filled[0].rstrip("\r\n"),), paths=paths)
    return Layout("lines", paths=paths)


def _json_object(line: str) -> Optional[Dict[str, Any]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _parse(lines: Sequence[str], delimiter: str) -> List[_Row]:
    """Return the rows that are not blank. Tabs and bars may come with bare quotation marks."""

    def rows(quoting: Any) -> List[_Row]:
        stripped = (line.replace("\r", "") for line in lines)
        reader = csv.reader(stripped, delimiter=delimiter, quoting=quoting)
        found, above = [], 0
        for row in reader:
            if not is_blank(row):
                cells = [cell.strip('"') for cell in row] if quoting == csv.QUOTE_NONE else row
                found.append(_Row(above, reader.line_num, cells))
            above = reader.line_num
        return found

    quoted = rows(csv.QUOTE_MINIMAL)
    joins_rows = any("\n" in cell and delimiter in cell for row in quoted for cell in row.cells)
    return rows(csv.QUOTE_NONE) if joins_rows and delimiter in "\t|" else quoted


def is_blank(row: Sequence[str]) -> bool:
    """A table of one column writes its empty cell as "", which is a row."""
    return list(row) != [""] and not "".join(row).strip()


def _width(rows: Sequence[_Row]) -> Tuple[int, int]:
    """Return the usual number of cells, if above one, and how many rows have it."""
    widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _split(lines: Sequence[str], usual: str) -> Tuple[str, int, List[_Row]]:
    """Return the delimiter, the number of columns and the rows."""
    parsed = {mark: _parse(lines, mark) for mark in usual + _DELIMITERS}

    def fit(mark: str) -> float:
        """Return the share of rows that agree, where one near the top is among them."""
        width, agreeing = _width(parsed[mark])
        top = parsed[mark][: 1 if mark == "|" else _MOST_TITLES]
        heads = any(len(row.cells) == width for row in top)
        return agreeing / len(parsed[mark]) if heads and agreeing else 0.0

    delimiter = max(usual + _DELIMITERS, key=fit)
    delimiter = delimiter if fit(delimiter) > 0.5 else usual
    rows = parsed[delimiter]
    return delimiter, _width(rows)[0] if fit(delimiter) >= 0.5 else 1, rows


def _table(
    lines: Sequence[str], later: Sequence[str], usual: str, folder: str, stated: Optional[bool]
) -> Layout:
    delimiter, width, rows = _split(lines, usual)
    skipped = 0
    if rows and lines[0].strip().lower() == "sep=" + delimiter.strip():  # Excel's
        rows, skipped = rows[1:], 1
    if not rows:
        return Layout("lines", skipped_lines=len(lines))
    table = [row.cells for row in rows]
    spread = (row.cells for line in later for row in _parse([line], delimiter))
    table += [cells for cells in spread if len(cells) == width]
    titles = 0 if stated is False else _count_titles(table, width)
    notes = tuple(f"line {row.first_line + 1} is a title, and is left out" for row in rows[:titles])
    top, below = rows[titles], table[titles + 1 :]
    layout = Layout("table", skipped, (), delimiter, width, notes=notes)
    if not titles and (stated is not False or top.first_line):
        root = _root(lines[0].rstrip("\r\n"), table, layout)
        if root is not None:
            return layout._replace(skipped_lines=1, root=root)
    has_header = stated
    if stated is None:
        has_header = headers.is_header(top.cells, below)
        if has_header and len(top.cells) == 1 < width:
            has_header = None  # It names no columns, so it may be a title.
    cells = [dict(enumerate(row)) for row in (below if has_header else table)]
    layout = layout._replace(paths=_path_columns(range(width), cells, folder))
    if not has_header:
        return layout._replace(doubtful_line=top.first_line + 1 if has_header is None else None)
    names = {name: index for index, name in enumerate(top.cells)}
    size = _size_column(names, cells[0]) if cells else None
    return layout._replace(skipped_lines=top.end_line, header=tuple(top.cells), size=size)


def _count_titles(table: Sequence[List[str]], width: int) -> int:
    """Count the rows above the header. With no sure header below it, no row is a title."""

    def filled(row: Sequence[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    def is_title(row: List[str], names: List[str], below: Sequence[List[str]]) -> bool:
        fits = (each.data and cell.strip() for each, cell in zip(headers.weigh(row, below), row))
        if len(row) >= width and any(fits):
            return False
        is_sparse = filled(row) < filled(names) and (filled(row) == 1 or bool(row[0].strip()))
        names_a_size = any(cell.strip().lower() in headers.SIZE_NAMES for cell in names)
        return (is_sparse or names_a_size) and (len(row) == 1 or not headers.has_usual_name(row))

    for place in range(1, min(_MOST_TITLES + 1, len(table)) if width > 1 else 0):
        names, below = table[place], table[place + 1 :]
        if (
            len(names) == width
            and all(is_title(row, names, below) for row in table[:place])
            and headers.is_header(names, below)
        ):
            return place
    return 0


def _root(line: str, table: Sequence[List[str]], layout: Layout) -> Optional[str]:
    """Return the first line, if it is a folder above rows that each begin with a file."""
    below = table[1:] if line.strip() else table
    if layout.columns < 2 or layout.delimiter in line or not below:
        return None
    if not all(headers.is_file_name(row[0]) for row in below):
        return None
    has_counts = layout.delimiter == "\t" and all(row[-1].isdigit() for row in below)
    is_a_row = os.path.splitext(line)[1] == os.path.splitext(below[0][0])[1]
    if not line.strip():
        return "" if has_counts else None
    is_folder = "/" in line or os.path.isdir(to_native(line)) or (has_counts and " " not in line)
    return line if is_folder and not is_a_row else None


def _size_column(names: Dict[str, Any], first: Dict[Any, Any]) -> Optional[Column]:
    columns: Dict[str, Column] = {name.strip().lower(): column for name, column in names.items()}
    for name in headers.SIZE_NAMES:
        # `size` and `length` may as well hold S, M and L.
        if name in columns and (
            name not in ("size", "length") or headers.number(first.get(columns[name])) is not None
        ):
            return columns[name]
    return None


def _path_columns(
    columns: Iterable[Column], rows: Sequence[Dict[Any, Any]], folder: str
) -> Tuple[Column, ...]:
    def is_beside(cell: str) -> bool:
        """Not if the same name leads to another file from the working directory."""
        if re.search("[\0\ud800-\udfff]", cell):
            return False
        name, path = to_native(cell), os.path.join(folder, to_native(cell))
        return os.path.isfile(path) and (not os.path.exists(name) or os.path.samefile(name, path))

    def holds_paths(column: Column) -> bool:
        cells = [row.get(column) for row in rows[:50]]
        relative = [cell for cell in cells if isinstance(cell, str) and is_relative(cell)]
        return sum(map(is_beside, relative)) * 2 > len(relative)

    return tuple(filter(holds_paths, columns))


def is_relative(path: str) -> bool:
    return path.lower() not in headers.MISSING and not path.startswith("/") and "://" not in path
