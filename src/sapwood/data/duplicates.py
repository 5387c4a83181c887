"""What makes two rows the same task, so that a held-out share never splits duplicates.

A row is judged alone, and never beside the others, so that the verdict holds as its file grows. Taking
different tasks for one only makes the share less even, while taking one task for two would leak it.
Stored runs hold out by these keys, so a change here would move tasks that they trained on into their share.
"""

import datetime
import decimal
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from sapwood.core.episodes import Task
from sapwood.core.errors import InvalidRequestError
from sapwood.data.formats.field_paths import MissingFieldError, value_at
from sapwood.data.formats.rows import parse_task_request
from sapwood.data.formats.values import RowFormatError, is_present, parse_if_encoded
from sapwood.data.readers.csv_files import column_name

_TEXT_FIELDS = (
    *("prompt", "question", "problem", "query", "text", "body", "message", "content"),
    *("ticket", "request", "input", "description"),
)
_TEXT_SUFFIXES = frozenset({*_TEXT_FIELDS, "narrative", "complaint"})
"""An export's own names, such as `ticket_description`, end in these."""
_TARGET = re.compile(
    r"(^|_)(answer|label|target|solution|completion|output|response|reply|expected|gold|truth|reference"
    r"|reward|score|categor(y|ie)|class|queue|resolution|rationale|explanation|note)s?($|_)"
)
_BOOKKEEPING = re.compile(
    r"(^|_)(id|idx|index|uid|uuid|split|date|time|datetime|timestamp|at)$|^(created|updated|unnamed)"
)
_IDENTIFIER = re.compile(r"(?=.*[0-9])[!-~]+")
_WORDS = re.compile(r"[^\W\d_]{2}\W{0,3}\s+\S|[^\W\x00-\u024f]{2}")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")


class TaskKey(NamedTuple):
    """The text that all duplicates of a task share, and where in the row it was found."""

    text: str
    origin: str
    """In words that follow "the same", such as "first user message"."""
    wording: str
    """The text as it was written, or nothing if the task is more than one text."""


def task_key(task: Task, group_by: Sequence[str] = ()) -> TaskKey:
    """Return what a task has in common with its duplicates, whatever their ids, labels and replies are.

    That is its `group_by` fields, or else its first user message, or else the field that holds its text.
    The same text gives the same key in any of those places, in any case and with any whitespace.
    """
    if group_by:
        return _key([_group_value(task, path) for path in group_by], _quoted(group_by))
    if opening := _opening(task):
        return _key(opening, "first user message")
    row = {column_name(str(name)): parse_if_encoded(task[name]) for name in task if is_present(task[name])}
    texts = {name: value for name, value in row.items() if isinstance(value, str)}
    known = [
        name for name in _TEXT_FIELDS if name in texts and not _IDENTIFIER.fullmatch(texts[name].strip())
    ]
    if known:
        # One word may be a label.
        name = next((name for name in known if _WORDS.search(texts[name])), known[0])
        return _key([texts[name]], _quoted([name]))
    inputs = sorted(name for name in row if not _TARGET.search(name))
    names = [name for name in inputs if not _BOOKKEEPING.search(name)] or inputs or sorted(row)
    if prose := [name for name in names if name in texts and _WORDS.search(texts[name])]:
        prose = [name for name in prose if name.rpartition("_")[2] in _TEXT_SUFFIXES] or prose
        names = [max(prose, key=lambda name: len(_normalize(texts[name])))]
    return _key([row[name] for name in names], _quoted(names))


def _opening(task: Task) -> list[Any]:
    """Return the user's text before the first reply, then its images, or nothing if there is no prompt."""
    try:
        messages = parse_task_request(task)["messages"]
    except (RowFormatError, InvalidRequestError):
        return []
    from_user = dropwhile(lambda message: message["role"] != "user", messages)
    texts, images = [], []
    for message in takewhile(lambda message: message["role"] == "user", from_user):
        content = message.get("content") or ""
        for part in content if isinstance(content, list) else [{"text": content}]:
            if isinstance(part, Mapping) and "text" in part:
                texts.append(str(part["text"]))
            else:
                images.append(part)
    return ["".join(texts), *images] if texts or images else []


def _group_value(task: Task, path: str) -> Any:
    try:
        return value_at(task, path)
    except MissingFieldError as found:
        raise RowFormatError(f'tasks.group_by names "{path}", which the row lacks ({found}).') from None


def _key(values: Sequence[Any], origin: str) -> TaskKey:
    wording = values[0] if len(values) == 1 and isinstance(values[0], str) else ""
    return TaskKey(json.dumps([*map(_normalize, values)], sort_keys=True, ensure_ascii=True), origin, wording)


def _normalize(value: Any) -> Any:
    """Drop what saving a value in another format would change: in a CSV file, 3.0 and true are text."""
    value = parse_if_encoded(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(value, Mapping):
        return {str(name): _normalize(item) for name, item in value.items() if is_present(item)}
    if isinstance(value, list | tuple):
        return [*map(_normalize, value)]
    if not is_present(value):
        return ""
    if not isinstance(value, str | int | float | bytes | datetime.date | datetime.time | decimal.Decimal):
        return type(value).__name__  # its repr may differ between processes
    text = "".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _quoted(names: Sequence[str]) -> str:
    return " and ".join(f'"{name}"' for name in names) or "content"
