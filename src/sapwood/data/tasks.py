"""A set of tasks: checked once, and then read one at a time."""

import copy
import datetime
import decimal
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError, Refused
from sapwood.data.image_rows import with_images_read
from sapwood.data.order import task_at
from sapwood.data.sources import open_source
from sapwood.data.turns import ShapeError

log = logging.getLogger(__name__)
Fields = Mapping[str, str | None]


@dataclass(frozen=True)
class TaskSet:
    key: str
    """The manifest key that named these tasks."""
    where: Callable[[int], str]
    """A task's place, for a message."""
    _rows: Sequence[Task]
    _fields: Fields
    _fingerprint: str
    _folders: Sequence[Path]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Task:
        return with_images_read(_renamed(self._rows[index], self._fields), self._folders)

    def __iter__(self) -> Iterator[Task]:
        return map(self.__getitem__, range(len(self)))

    @contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """What is found wrong with a task within becomes an InputError that gives its place."""
        try:
            yield
        except (ShapeError, Refused) as error:
            is_blind = getattr(error, "code", None) == "images_not_supported"
            hint = " To leave a column out, set it to null in tasks.fields." * is_blind
            raise InputError(f"{self.where(index)}: {error}{hint}", self.key) from None

    def fingerprint(self) -> str:
        """Changes when the tasks do, and not when they are only saved in another way."""
        return self._fingerprint

    def draw(self, seed: int, start: int, count: int) -> list[int]:
        """A stretch of the endless stream of task indices, which is shuffled anew for each epoch."""
        return [task_at(position, len(self), seed) for position in range(start, start + count)]


def read_tasks(source: Any, key: str, fields: Fields | None = None, columns: Sequence[str] = ()) -> TaskSet:
    """`source` is as `tasks.train`, and `fields` as `tasks.fields`. `columns` help to find a header."""
    fields = fields or {}
    unseen = {name: theirs for name, theirs in fields.items() if theirs}
    opened, digest = open_source(source, key, [*unseen.values(), *columns]), hashlib.sha256()
    encode = json.JSONEncoder(skipkeys=True, default=_stand_in).encode
    folders = (*opened.folders, Path.cwd())
    for index, row in enumerate(opened.first_pass):
        if not isinstance(row, dict):
            problem = f'a task is an object like {{"prompt": "..."}}, not {row!r:.60}.'
            raise InputError(f"{opened.where(index)}: {problem}", key)
        if unseen:
            unseen = {name: theirs for name, theirs in unseen.items() if theirs not in row}
        try:
            digest.update(encode(with_images_read(_renamed(row, fields), folders)).encode())
        except Refused as refusal:
            raise InputError(f"{opened.where(index)}: {refusal}", key) from None
        except (ValueError, OSError, RecursionError) as error:
            raise InputError(f"{opened.where(index)}: {error}.", key) from None
    if not opened.rows:
        raise InputError(f"{opened.name} holds no tasks.", key)
    for name, theirs in unseen.items():
        first = opened.rows[0]
        problem = f'no row of {opened.name} has "{theirs}" (found: {", ".join(map(str, first)):.300}).'
        if name not in first:
            raise InputError(problem, f"tasks.fields.{name}")
        log.warning('tasks.fields.%s: %s Its own "%s" is used.', name, problem, name)
    return TaskSet(key, opened.where, opened.rows, fields, digest.hexdigest(), folders)


def _renamed(row: Task, fields: Fields) -> Task:
    """A field keeps its old name too, which an agent or a reward may use."""
    if not fields:
        return row
    task = copy.copy(row)
    for name, theirs in fields.items():
        if theirs is None:
            task.pop(name, None)
        elif theirs in row:
            task[name] = row[theirs]
    return task


def _stand_in(value: object) -> str:
    """Of an object that may print differently in another process, only the type counts."""
    is_plain = isinstance(value, bytes | datetime.date | datetime.time | decimal.Decimal)
    return repr(value) if is_plain else type(value).__name__
