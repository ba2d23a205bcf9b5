"""A manifest's rows: indexed in one pass, then read in any order.

Only positions and sizes are kept, in arrays, so ten million rows need a few hundred megabytes.
"""

import csv
import itertools
import json
import math
import os
import re
from array import array
from typing import Any, Iterable, Iterator, List, Optional, Sequence, Tuple

from hvdlaunch.errors import UsageError
from hvdlaunch.shared import owned
from hvdlaunch.shared.manifests import layout
from hvdlaunch.shared.manifests.encoding import open_utf8
from hvdlaunch.shared.manifests.header import number
from hvdlaunch.shared.native import from_native

_TOTAL = re.compile(rb'"?(grand )?(total|sum):?"?[,;\t]', re.IGNORECASE)
_FIRST_LINES, _LATER_LINES = 200, 1000
_SAMPLED_ROWS = 100
_IN_MEMORY_BYTES = 256 << 20


class Manifest:
    def __init__(
        self, path: str, header: Optional[bool] = None, rewrite_paths: bool = True
    ) -> None:
        """`header` says whether it has one, where the user has stated that."""
        self.path = path
        self.blank_rows = 0
        """How many lines between its rows are left out."""
        self.folder = from_native(os.path.dirname(os.path.abspath(path)))
        self.quoting = True
        self.sizes: Optional[Sequence[float]] = None
        # Row n runs from line first_lines[n] up to line end_lines[n], counted from 0.
        self.first_lines: Sequence[int] = ()
        self.end_lines: Sequence[int] = ()
        self._file = open_utf8(path)
        self._origin = self._file.tell()
        self._content: Optional[bytes] = None
        try:
            self._index(_noted_header(path) if header is None else header)
            if not rewrite_paths:
                self.layout: layout.Layout = self.layout._replace(paths=())
        except UnicodeDecodeError:
            error = self._not_utf8()
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.first_lines)

    def close(self) -> None:
        self._file.close()

    @property
    def line_count(self) -> int:
        return len(self._offsets) - 1

    @property
    def top_line(self) -> bytes:
        return self._read(0, 1).rstrip(b"\r\n")

    def sample(self) -> List[bytes]:
        return list(self.raw(range(0, len(self), 1 + len(self) // _SAMPLED_ROWS)))

    def refuse_doubt(self, fix: str) -> None:
        line = self.layout.doubtful_line
        if line:
            text = self._read(line - 1, line).decode().strip()[:80]
            raise UsageError(
                f"{self.path}:{line}: it is unclear whether {text!r} is a header or a row",
                fix + ("; if it is a title, remove it" * (self.layout.delimiter not in text)),
            )

    @property
    def places_with_blanks(self) -> Tuple[int, int]:
        """Count the rows and blank lines up to the last row, and up to the end of the file."""
        least = len(self) + self.blank_rows
        return least, least + self.line_count - (self.end_lines[-1] if len(self) else 0)

    def places(self) -> Iterator[int]:
        """Return each row's place, if blank lines count too."""
        place, above = -1, self.layout.skipped_lines
        for first, end in zip(self.first_lines, self.end_lines):
            place, above = place + 1 + first - above, end
            yield place

    def keep_places(self, kept: Sequence[int]) -> None:
        """Make the blank lines at these places rows too, to stay in step with a parallel file."""
        first, end, sizes = array("I"), array("I"), array("d")
        own, row, last, line = self.places(), 0, -1, self.layout.skipped_lines
        own_place = next(own, None)
        for place in kept:
            start = line + place - last - 1
            is_row = place == own_place
            last, line = place, self.end_lines[row] if is_row else start + 1
            first.append(start)
            end.append(line)
            sizes.append(self.sizes[row] if is_row and self.sizes else 0.0)
            if is_row:
                row, own_place = row + 1, next(own, None)
        self.blank_rows = kept[-1] + 1 - len(kept)
        self.first_lines, self.end_lines, self.sizes = first, end, self.sizes and sizes

    def raw(self, rows: Iterable[int]) -> Iterator[bytes]:
        """Return these rows as they stand in the file, without their line ends."""
        offsets, first, end = self._offsets, self.first_lines, self.end_lines
        if offsets[-1] > _IN_MEMORY_BYTES:
            return (self._read(first[row], end[row]).rstrip(b"\r\n") for row in rows)
        if self._content is None:
            self._file.seek(0)
            self._content = self._file.read()
        content = self._content
        return (content[offsets[first[row]] : offsets[end[row]]].rstrip(b"\r\n") for row in rows)

    def _read(self, first_line: int, end_line: int) -> bytes:
        start = self._offsets[first_line]
        return os.pread(self._file.fileno(), self._offsets[end_line] - start, start)

    def cells(self, lines: Iterable[str]) -> Any:
        """Return a csv reader in this table's dialect."""
        if self.quoting:
            return csv.reader(lines, delimiter=self.layout.delimiter, strict=True)
        return csv.reader(lines, delimiter=self.layout.delimiter, quoting=csv.QUOTE_NONE)

    def _lines(self, skip: int = 0) -> Iterator[bytes]:
        self._file.seek(self._origin)
        return itertools.islice(self._file, skip, None)

    def _index(self, header: Optional[bool]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))
        lengths = itertools.chain([self._origin], map(len, self._lines()))
        self._offsets = array("Q", itertools.accumulate(lengths))
        first = range(min(_FIRST_LINES, self.line_count))
        later = range(len(first), self.line_count, 1 + self.line_count // _LATER_LINES)
        top, rest = (
            [self._read(line, line + 1).decode().replace("\0", "") for line in lines]
            for lines in (first, later)
        )
        self.layout = layout.detect(self.path, top, rest, header)
        skipped = self.layout.skipped_lines
        if self.layout.kind == "table":
            self._index_table()
        else:
            lines = enumerate(map(bytes.decode, self._lines(skipped)), skipped)
            self.first_lines = array("I", (line for line, text in lines if not text.isspace()))
            self.end_lines = array("I", (line + 1 for line in self.first_lines))
        if self.layout.kind == "json":
            self._index_json()
        if len(self):
            self.blank_rows = sum(self.first_lines) - sum(self.end_lines)
            self.blank_rows += self.end_lines[-1] - skipped

    def _index_table(self) -> None:
        """Index a table.

        Tab- and bar-separated files, like Common Voice's, often hold bare quotes.
        """
        if self.layout.delimiter not in "\t|":
            self._scan()
            return
        try:
            self._scan(doubt_quotes=True)
        except UsageError:
            self.quoting = False
            self._scan()

    def _scan(self, doubt_quotes: bool = False) -> None:
        skipped, column = self.layout.skipped_lines, self.layout.size
        first, end, sizes = array("I"), array("I"), array("d")
        reader = self.cells(map(bytes.decode, self._lines(skipped)))
        line = skipped
        try:
            for row in reader:
                above, line = line, skipped + reader.line_num
                if not (row and row[0].strip()) and layout.is_blank(row):
                    continue
                first.append(above)
                end.append(line)
                if column is not None:
                    try:
                        size = float(row[column])
                    except (ValueError, IndexError):
                        size = -1.0
                    if not 0 <= size < math.inf:
                        size = self._size(dict(enumerate(row)).get(column, ""), above)  # type: ignore[arg-type]
                    sizes.append(size)
                if doubt_quotes and line - above > 1 and self._swallowed_rows(row):
                    raise csv.Error("a quotation mark is not closed")
        except csv.Error as error:
            raise UsageError(
                f"{self.path}:{line + 1}: the row that starts here cannot be read: {error}",
                'close its quotation mark; inside a quoted cell, write "" for one',
            ) from None
        self.first_lines, self.end_lines = first, end
        if first and column is not None and _TOTAL.match(self._read(first[-1], end[-1])):
            raise UsageError(
                f"{self.path}:{first[-1] + 1}: this row is a total, not data", "remove it"
            )
        self.sizes = None if column is None else sizes

    def _swallowed_rows(self, row: Sequence[str]) -> bool:
        marks = max(1, self.layout.columns - 1)
        return any("\n" in cell and cell.count(self.layout.delimiter) >= marks for cell in row)

    def _index_json(self) -> None:
        sizes = array("d")
        for line, raw in zip(self.first_lines, self.raw(range(len(self)))):
            try:
                record = json.loads(raw.decode())
            except (ValueError, RecursionError):
                raise UsageError(
                    f"{self.path}:{line + 1}: this line is not valid JSON",
                    "write one JSON object on each line, with no enclosing list and no commas",
                ) from None
            if isinstance(record, list) and len(self) == 1:
                raise UsageError(
                    f"{self.path} is one JSON list, not JSON Lines", "write one object on each line"
                )
            if self.layout.size is not None:
                cell = record.get(self.layout.size, "") if isinstance(record, dict) else ""
                sizes.append(self._size(cell, line))
        self.sizes = None if self.layout.size is None else sizes

    def _size(self, cell: Any, line: int) -> float:
        size = number(cell)
        if size is None or not 0 <= size < math.inf:
            column = self.layout.size
            name = self.layout.header[column] if isinstance(column, int) else column
            raise UsageError(
                f"{self.path}:{line + 1}: `{name}` is {str(cell)[:60]!r}, which is not a size",
                "correct or remove that row",
            )
        return size

    def _not_utf8(self) -> UsageError:
        lines = enumerate(self._lines(), 1)
        bad = next(n for n, line in lines if line.decode("utf-8", "ignore").encode() != line)
        return UsageError(
            f"{self.path}:{bad}: this line is not UTF-8",
            "save the file as UTF-8, for instance with `iconv -f windows-1252 -t utf-8`",
        )


def shard_note(manifest: Manifest) -> str:
    """Return the note for a shard's folder. Its few rows may not tell what the whole file did."""
    has_header = bool(manifest.layout.header) or manifest.layout.root is not None
    return json.dumps({os.path.basename(manifest.path): has_header})


def _noted_header(path: str) -> Optional[bool]:
    folder, name = os.path.split(os.path.realpath(path))
    noted: Optional[bool] = json.loads(owned.note_in(folder) or "{}").get(name)
    return noted
