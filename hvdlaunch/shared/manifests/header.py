"""Judge whether a table's first row is a header, by how each of its cells fits the column below.

A cell that lacks what all of its column has speaks for a header. One that has it speaks for data.
"""

import re
import unicodedata
from typing import Callable, List, NamedTuple, Optional, Sequence

SIZE_NAMES = (
    "wav_filesize duration duration_ms duration_s n_frames num_frames frames num_samples "
    "n_samples filesize file_size num_tokens length size"
).split()
MISSING = frozenset(["", "-", "?", "na", "n/a", "nan", "none", "null"])
_USUAL_NAMES = frozenset(
    "id path file filename file_name wav_filename audio image text sentence transcript label class "
    "source target src tgt speaker name input output question answer".split()
    + SIZE_NAMES
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_FILE_NAME = re.compile(r".*[^.\s]\.(?=\d?[A-Za-z])[A-Za-z0-9]{1,9}(:\d+)*|\S*/\S+/\S+")
_SURE = 3
_MANY_ROWS = 20


class Evidence(NamedTuple):
    header: int = 0
    data: int = 0
    names_a_file: bool = False


def number(cell: object) -> Optional[float]:
    text = str(cell).strip().strip('"')
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def is_file_name(cell: str) -> bool:
    return bool(_FILE_NAME.fullmatch(cell[-300:]))


def has_usual_name(row: Sequence[str]) -> bool:
    return any(cell.strip().lower() in _USUAL_NAMES for cell in row)


def is_header(row: Sequence[str], below: Sequence[Sequence[str]]) -> Optional[bool]:
    """Return None if the columns do not tell."""
    found = weigh(row, below)
    if any(each.names_a_file for each in found):
        return False
    header, data = sum(each.header for each in found), sum(each.data for each in found)
    if header >= _SURE and header > 2 * data:
        return True
    is_contradicted = any(each.header >= _SURE for each in found) or 2 * header > data
    return None if is_contradicted or not data else False


def weigh(row: Sequence[str], below: Sequence[Sequence[str]]) -> List[Evidence]:
    below = [other for other in below if other != row]  # Files that were joined repeat a header.
    cells = [cell.strip() for cell in row]
    counted = _counting(cells) if 2 * sum(any(_counting(o)) for o in below) <= len(below) else []
    found = []
    for index, cell in enumerate(cells):
        column = [other[index].strip() for other in below if index < len(other)]
        column = [each for each in column if each.lower() not in MISSING]
        is_whole = any(each.isdigit() for each in column)
        if not (cell or index):  # pandas leaves the column of its row numbers without a name.
            found.append(Evidence(header=2 * is_whole))
        elif cell.lower() in MISSING:
            found.append(Evidence(data=_SURE * bool(column or not below)))
        elif counted and counted[index] and (sum(counted) > 2 or cell not in column):
            found.append(Evidence(header=0 if is_whole else 2))  # Classes and years count up.
        else:
            is_twice = cells.count(cell) > 1
            found.append(_weigh_cell(cell, column, is_twice) if column else _weigh_alone(cell))
    return found


def _counting(row: Sequence[str]) -> List[bool]:
    """Tell for each cell whether it is one of the whole numbers that count up to the row's end."""
    numbers = [int(cell) if re.fullmatch(r"[0-9]{1,9}", cell) else None for cell in row]
    run = [each for each in numbers if each is not None]
    is_run = len(run) > 1 and numbers[-len(run) :] == list(range(run[0], run[0] + len(run)))
    return [is_run and each is not None for each in numbers]


def _weigh_cell(cell: str, column: Sequence[str], is_twice: bool) -> Evidence:
    def share(has: Callable[[str], object]) -> float:
        return sum(bool(has(each)) for each in column) / len(column)

    header = 2 * (cell.lower() in _USUAL_NAMES)
    data = 2 * (is_twice or cell in column)
    is_long = len(column) >= _MANY_ROWS
    value, numbers = number(cell), share(_NUMBER.fullmatch)
    if value is None and numbers > 0.5:
        return Evidence(header + (_SURE if numbers >= 0.9 else 1), data)
    if value is not None and numbers:
        return Evidence(0, _SURE if _is_within(value, column) or not cell.isdigit() else 1)
    if is_file_name(cell) and share(is_file_name) >= 0.5:
        return Evidence(data=_SURE, names_a_file=True)
    if share(is_file_name) >= 0.9:
        return Evidence(header + _SURE, data)
    if _is_sentence(cell) and share(_is_sentence):
        return Evidence(0, data + _SURE)
    if share(_has_digit) == 1 and share(_is_sentence) < 1:  # as identifiers and dates have
        if not _has_digit(cell):
            return Evidence(header + 2 + is_long, data)
        return Evidence(0, data + 2 * bool(share(lambda each: _shape(each) == _shape(cell))))
    is_a_new_class = not data and len(set(column)) * 2 <= len(column)
    if share(_is_sentence) >= 0.98 or is_a_new_class:
        header += 1 + is_long
    return Evidence(header, data)


def _weigh_alone(cell: str) -> Evidence:
    is_value = number(cell) is not None or is_file_name(cell) or _is_sentence(cell)
    return Evidence(2 * (cell.lower() in _USUAL_NAMES), _SURE * is_value)


def _is_within(value: float, column: Sequence[str]) -> bool:
    values = [each for each in map(number, column) if each is not None]
    spread = max(values) - min(values)
    return min(values) - spread - 1 <= value <= max(values) + spread + 1


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def _shape(cell: str) -> str:
    return re.sub(r"[^\W_]+", "a", cell)


def _is_sentence(cell: str) -> bool:
    """Scripts that are written without spaces have wide letters."""
    end = cell.rstrip("\"'\u201d\u00bb\u300d ")[-1:]
    is_ended = bool(end) and unicodedata.category(end) == "Po" and end not in "%#*:/"
    wide = sum(unicodedata.east_asian_width(letter) == "W" for letter in cell[:20])
    return is_ended or len(cell.split()) >= 4 or wide >= 8
