"""Reading tasks, and the order in which training takes them."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError
from sapwood.contracts.text_files import read_text
from sapwood.data.order import task_at

MAX_MEGABYTES = 1024
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined end to end have byte-order marks inside


@dataclass(frozen=True)
class TaskSet:
    key: str
    """The manifest key that named these tasks."""
    _rows: Sequence[Task]
    file: str | None = None
    lines: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Task:
        return self._rows[index]

    def __iter__(self) -> Iterator[Task]:
        return iter(self._rows)

    def where(self, index: int) -> str:
        return f"{self.file} line {self.lines[index]}" if self.file else f"{self.key}[{index}]"

    def fingerprint(self) -> str:
        """Changes when the tasks do. Of a value that is not JSON, only its type counts."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(json.dumps(row, skipkeys=True, default=lambda it: type(it).__name__).encode())
        return digest.hexdigest()

    def draw(self, seed: int, start: int, count: int) -> list[int]:
        """A stretch of the endless stream of task indices, which is shuffled anew for each epoch."""
        return [task_at(position, len(self), seed) for position in range(start, start + count)]


def read_tasks(source: str | Sequence[Task], key: str) -> TaskSet:
    if isinstance(source, str):
        path = Path(source)
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
            raise InputError(f"{path}: {path.suffix} files cannot be read. Save the tasks as JSONL.", key)
        numbered = list(_parse(read_text(path, MAX_MEGABYTES, key), path, key))
        tasks = TaskSet(key, [row for _, row in numbered], str(path), [line for line, _ in numbered])
    else:
        tasks = TaskSet(key, source)
    if not tasks:
        raise InputError(f"{tasks.file or 'the list'} holds no tasks.", key)
    for index, row in enumerate(tasks):
        if not isinstance(row, dict):
            example = '{"prompt": "..."}'
            raise InputError(
                f"{tasks.where(index)}: a task is an object like {example}, not {row!r:.60}.", key
            )
    return tasks


def _parse(text: str, path: Path, key: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line, from one JSON list or from values in a row, however they are laid out."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted = 1, 0

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    at = skip(0)
    in_list = text.startswith("[", at)
    at = skip(at + in_list)
    try:
        while at < len(text) and not (in_list and text[at] == "]"):
            line, counted = line + text.count("\n", counted, at), at
            value, end = decoder.raw_decode(text, at)
            yield line, value
            at = skip(end)
            at = skip(at + text.startswith(",", at))
        if in_list and text[at:].rstrip() != "]":
            raise ValueError("the list of tasks should be the whole file, and end with ]")
    except json.JSONDecodeError as error:
        # A row that was cut short is noticed only on the next line, so name where it began.
        place = f"column {error.colno}" if error.lineno == line else f"noticed on line {error.lineno}"
        start = text[at : at + 40].partition("\n")[0]
        problem = f"not valid JSON: {error.msg} ({place}). It begins: {start}"
        raise InputError(f"{path} line {line}: {problem}", key) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} line {line}: {error}.", key) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name, kept in zip(names, [*row, None], strict=False) if name != kept)
        raise ValueError(f'the field "{repeated}" is given twice')
    return row
