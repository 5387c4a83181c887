"""Telling from a table's first lines what separates its cells, and which line is its header."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sapwood.data.text_rows import LineError

_DELIMITERS = ",;\t|"
_UNDIVIDED = "\0"  # which no text holds: a table of one column has a cell a line
_MAX_TITLE_ROWS = 10
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
USUAL_NAMES = frozenset(
    {"prompt", "completion", "chosen", "rejected", "messages", "conversations", "system", "tools"}
    | {"question", "answer", "instruction", "input", "output", "query", "problem", "response", "text", "id"}
)


def column_name(cell: str) -> str:
    return "_".join(cell.replace("\ufeff", "").strip().strip('"').split()).lower()


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int
    spaced: bool = False
    """A space follows every delimiter, and is no part of the cell."""


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    line: int
    after_blank: bool
    known: int
    """How many cells are names that a column is expected to have."""

    @property
    def width(self) -> int:
        """Spreadsheets pad a title with empty cells, which do not count."""
        return max(at for at, cell in enumerate(self.cells, 1) if cell.strip())


def find_layout(lines: Sequence[str], known: frozenset[str]) -> Layout:
    """`lines` are the file's first, and not all blank."""
    if lines[0].startswith("```"):
        raise LineError(1, "the table is inside a Markdown code fence. Remove the lines with ```.")
    declared = _DECLARED.fullmatch(lines[0].strip("\r\n "))
    lines = ["\n", *lines[1:]] if declared else lines
    readings = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        records = _records(lines, delimiter, known)
        if records and len((header := records[at := _header_at(records)]).cells) > 1:
            score = (header.known, _fit(records, at), -header.line, header.width)
            readings.append((score, delimiter, records, at))
    if not readings:
        records = _records(lines, _UNDIVIDED, known)
        return Layout(_UNDIVIDED, records[_header_at(records)].line if records else 1)
    readings.sort(key=lambda reading: reading[0], reverse=True)
    (score, delimiter, records, at), *others = readings
    header, first = records[at], records[0]
    if others and others[0][0] == score:
        problem = f"cells may be separated by {delimiter!r} or by {others[0][1]!r}."
        raise LineError(header.line, f"{problem} Say which in a first line: sep= and then that character.")
    is_set_apart = header.known or header.after_blank or len(first.cells) > 1
    reads_as_prose = any(cell.startswith(" ") or len(cell.split()) > 3 for cell in header.cells)
    if at and not is_set_apart and (reads_as_prose or len(first.cells[0].split()) == 1):
        problem = f"{first.cells[0]!r:.60} may be a title, or the name of the only column."
        raise LineError(
            first.line, f"{problem} Remove it, or put quotes around the cells that hold {delimiter!r}."
        )
    later_cells = [cell for record in records[at:] for cell in record.cells[1:] if cell]
    return Layout(delimiter, header.line, all(cell.startswith(" ") for cell in later_cells))


def _records(lines: Sequence[str], delimiter: str, known: frozenset[str]) -> list[_Record]:
    records, reader, line, blank = [], csv.reader(lines, delimiter=delimiter), 1, False
    with suppress(csv.Error):  # reading the rows will meet it again, and name the line
        for cells in reader:
            if filled := any(cell.strip() for cell in cells):
                records.append(_Record(cells, line, blank, len(known & set(map(column_name, cells)))))
            line, blank = reader.line_num + 1, not filled
    if all(record.after_blank for record in records[2:]) and len(records) > 2:  # which sets nothing apart
        return [replace(record, after_blank=False) for record in records]
    return records


def _fit(records: Sequence[_Record], at: int) -> float:
    """The share of the later records that have this one's columns."""
    header, later = records[at], records[at + 1 :]
    fitting = sum(len(it.cells) >= header.width and it.width <= len(header.cells) for it in later)
    return fitting / max(len(later), 1)


def _header_at(records: Sequence[_Record]) -> int:
    """The first record, unless a later one is clearly the header and all above it are titles."""
    best = 0
    for at in range(1, min(len(records), _MAX_TITLE_ROWS + 1)):
        if _fit(records, at) > 0.5 and _is_header(records[at], records[:at], records[best]):
            best = at
    return best


def _is_header(record: _Record, above: Sequence[_Record], rival: _Record) -> bool:
    is_wider = all(it.width < record.width for it in above)
    if record.known <= rival.known:
        under_titles = record.after_blank or all(it.width == 1 for it in above)
        return all(it.known <= record.known for it in above) and is_wider and under_titles
    if is_wider or rival.known:
        return is_wider
    # Rows can hold such words too, so it takes more than one of them to overrule a header of the same width.
    if record.width == 1:
        return record.after_blank or all(" " in it.cells[0].strip() for it in above)
    return record.after_blank and record.known > 1
