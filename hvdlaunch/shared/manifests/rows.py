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
from typing import Any, Iterable, Iterator, Optional, Sequence

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.manifests import layout
from hvdlaunch.shared.manifests.encoding import open_utf8
from hvdlaunch.shared.native import from_native

_TOTAL = re.compile(rb'"?(grand )?(total|sum):?"?[,;\t]', re.IGNORECASE)
_SAMPLE_LINES = 200
_IN_MEMORY_BYTES = 256 << 20


class Manifest:
    def __init__(self, path: str) -> None:
        self.path = path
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
            self._index()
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

    def keep_lines(self, lines: Sequence[int]) -> None:
        """Make these lines the rows, blank or not, to stay in step with a parallel file."""
        self.first_lines, self.end_lines = lines, array("I", (line + 1 for line in lines))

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

    def _index(self) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))
        lengths = itertools.chain([self._origin], map(len, self._lines()))
        self._offsets = array("Q", itertools.accumulate(lengths))
        sample = [
            line.decode().replace("\0", "")
            for line in itertools.islice(self._lines(), _SAMPLE_LINES)
        ]
        self.layout = layout.detect(self.path, sample)
        if self.layout.kind == "table":
            self._index_table()
            return
        lines = enumerate(
            map(bytes.decode, self._lines(self.layout.skipped_lines)), self.layout.skipped_lines
        )
        self.keep_lines(array("I", (number for number, line in lines if not line.isspace())))
        if self.layout.kind == "json":
            self._index_json()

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
                if not (row and row[0].strip()) and not "".join(row).strip():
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
        marks = self.layout.columns - 1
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
        size = layout.number(cell)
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
        number = next(n for n, line in lines if line.decode("utf-8", "ignore").encode() != line)
        return UsageError(
            f"{self.path}:{number}: this line is not UTF-8",
            "save the file as UTF-8, for instance with `iconv -f windows-1252 -t utf-8`",
        )
