"""Rows of JSON: one list, or values one after another, however they are laid out on lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sapwood.data.text_rows import MAX_ROW, TOO_LONG, Found, LineError, line_ends, size_of

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files joined end to end have byte-order marks inside
_WRAPPERS = ("data", "rows", "tasks", "examples", "items", "records", "train")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name, kept in zip(names, [*row, None], strict=False) if name != kept)
        raise ValueError(f'the field "{repeated}" is given twice')
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


class JsonRows:
    def scan(self, text: TextIO) -> Iterator[Found]:
        cursor, count = _Cursor(text), 0
        in_list = cursor.take("[")
        while cursor.peek() not in ("", "]" if in_list else ""):
            yield (last := cursor.value())
            count += 1
            cursor.take(",")
        if in_list and (not cursor.take("]") or cursor.peek()):
            raise LineError(cursor.line, "the list of tasks should be the whole file, and end with ].")
        if count == 1 and not in_list and (name := _wrapped_list(last.row)):
            fix = "Save that list alone; or, if the object is the one task, put it in [ ]."
            raise LineError(last.line, f'the file is one object, with a list of objects in "{name}". {fix}')

    def parse(self, text: str) -> Any:
        return json.loads(text)


def _wrapped_list(row: Any) -> str | None:
    lists = (name for name in _WRAPPERS if isinstance(row, dict) and isinstance(row.get(name), list))
    return next((name for name in lists if any(isinstance(it, dict) for it in row[name])), None)


class _Cursor:
    """A place in the file, with only as much text after it as the next value needs."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line, self._offset = 1, 0

    def peek(self) -> str:
        """The next character that is not a space; none at the end."""
        while (end := _SPACE.match(self._text, self._at).end()) == len(self._text):  # type: ignore[union-attr]
            if not self._read_more():
                return ""
        if end > self._at:
            self._advance(end)
        return self._text[end]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self._at + 1)
        return found

    def value(self) -> Found:
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_go_on and self._read_more()):
                    raise self._explain(error) from None
            except (ValueError, RecursionError) as error:
                raise LineError(self.line, f"{error}.") from None
        line, start = self.line, self._offset
        self._advance(end)
        return Found(row, line, start, self._offset)

    def _advance(self, end: int) -> None:
        passed, self._at = self._text[self._at : end], end
        self._offset += size_of(passed, self.line)
        self.line += line_ends(passed)

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW:
            raise LineError(self.line, f"{TOO_LONG}.")
        if more := self._file.read(min(max(_CHUNK, held), MAX_ROW + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> LineError:
        read = self._text[self._at : error.pos + 1]
        size_of(read, self.line)
        # A row that was cut short is noticed only on the next line, so name where it began.
        later = line_ends(read[:-1])
        place = f"noticed on line {self.line + later}" if later else f"character {len(read)} of the row"
        start = self._text[self._at : self._at + 40].splitlines()[0].encode(errors="replace").decode()
        may_be_table = self.line == 1 and start.lstrip('"')[:1].isalpha()
        hint = " (A table's file name has to end in .csv or .tsv.)" if may_be_table else ""
        return LineError(self.line, f"not valid JSON: {error.msg} ({place}). It begins: {start}{hint}")
