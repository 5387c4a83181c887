"""A dataset of tasks: validated once, read on demand, and sampled in a reproducible shuffled order."""

import copy
import datetime
import decimal
import hashlib
import json
import logging
import random
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from sapwood.core.episodes import Task
from sapwood.core.errors import InputError, InvalidRequestError, Problem
from sapwood.core.seeds import derive_seed
from sapwood.data.bad_rows import BadRows, UnreadableRow
from sapwood.data.formats.field_paths import Fields, MissingFieldError, has_path, value_at
from sapwood.data.formats.values import RowFormatError
from sapwood.data.images.rows import load_row_images
from sapwood.data.readers.sources import RowSource
from sapwood.data.recorded.selection import RowUse, open_rows
from sapwood.data.shares import Share

_SHUFFLE_ROUNDS = 48
log = logging.getLogger(__name__)


@dataclass
class TaskSet:
    """A dataset of tasks that are read on demand.

    Rows that a `collect_bad_rows` block skips are gone from it afterwards.
    """

    key: str
    """The manifest key that named these tasks."""
    location_of: Callable[[int], str]
    """Names a task's location in its source, for error messages."""
    _rows: Sequence[Task]
    _fields: Fields
    _folders: Sequence[Path]
    share: Share | None = None
    """The part of their source that these tasks are, if they are not all of it."""
    _digest: str = ""
    _kept: Sequence[int] | None = None
    """The positions in `_rows` of the tasks, once any row has been skipped."""
    _bad: BadRows | None = None
    """The rows that the open `collect_bad_rows` block has rejected."""
    _identities: Sequence[Task] | None = None
    _left_out: int = 0

    def __len__(self) -> int:
        return len(self._rows if self._kept is None else self._kept)

    def __getitem__(self, index: int) -> Task:
        return self._as_task(self._rows[self._position(index)])

    def __iter__(self) -> Iterator[Task]:
        return map(self.__getitem__, range(len(self)))

    @property
    def skipped(self) -> int:
        """The number of the source's rows that were skipped as bad."""
        return len(self._rows) - len(self) - self._left_out

    def identity(self, index: int) -> Task:
        """Return what tells a task from others: the row itself, or the task that its episode was on."""
        rows = self._rows if self._identities is None else self._identities
        return self._as_task(rows[self._position(index)])

    @contextmanager
    def collect_bad_rows(self, skip_bad_rows: bool = False) -> Iterator[None]:
        """Collect the rows rejected inside the block, and on exit report them all in one error, or skip them.

        Indices stay valid until the block ends. A nested block is part of the outer one.
        """
        if self._bad is not None:
            yield
            return
        self._bad = bad = BadRows()
        try:
            yield
        except InputError as error:
            raise InputError.of([*self._problems(bad), *error.problems]) from None
        finally:
            self._bad = None
        if len(bad) == len(self) > 0 or (bad and not skip_bad_rows):
            raise InputError.of([*self._problems(bad), *self._advice(len(bad))])
        if bad:
            causes = "\n".join(bad.describe(self.location_of))
            log.warning("%s: skipping %d bad of %d rows.\n%s", self.key, len(bad), len(self), causes)
            self._keep(array("Q", (index for index in range(len(self)) if index not in bad)))

    def valid_tasks(self, indices: Iterable[int] | None = None) -> Iterator[tuple[int, Task]]:
        """Yield (index, task) for all tasks, or for `indices`, except those rejected in the open block."""
        for index in range(len(self)) if indices is None else indices:
            if self._bad is None or index not in self._bad:
                yield index, self[index]

    def check(self, check_task: Callable[[Task], object], indices: Iterable[int] | None = None) -> None:
        """Reject each task, of all or of `indices`, for which `check_task` raises a row or request error."""
        with self.collect_bad_rows():
            for index, task in self.valid_tasks(indices):
                try:
                    check_task(task)
                except (RowFormatError, InvalidRequestError) as error:
                    self.reject(index, _explain_row_error(error))

    def reject(self, index: int, problem: str) -> None:
        """Mark a row as bad. Outside a `collect_bad_rows` block, raise InputError at once."""
        if self._bad is None:
            raise InputError(f"{self.location_of(index)}: {problem}", self.key) from None
        self._bad.add(index, problem)

    @contextmanager
    def rejecting_on_error(self, index: int) -> Iterator[None]:
        """Reject the row at `index` if the block raises a row or request error, which is then suppressed."""
        try:
            yield
        except (RowFormatError, InvalidRequestError) as error:
            self.reject(index, _explain_row_error(error))

    def leave_out(self, indices: Collection[int]) -> None:
        """Remove some tasks, without counting them as bad."""
        self._keep(array("Q", (index for index in range(len(self)) if index not in indices)))
        self._left_out += len(indices)

    def fingerprint(self) -> str:
        """Return a hash that changes with the tasks and with which are skipped, but not with their format."""
        if self._kept is None:
            return self._digest
        return hashlib.sha256(f"{self._digest} {list(self._kept)}".encode()).hexdigest()

    def sample_indices(self, seed: int, start: int, count: int) -> list[int]:
        """Return `count` task indices from position `start` of an endless stream, reshuffled every epoch."""
        return [shuffled_index(position, len(self), seed) for position in range(start, start + count)]

    def _as_task(self, row: Task) -> Task:
        return _as_task(self._fields, self._folders, row)

    def _keep(self, indices: Sequence[int]) -> None:
        location_of = self.location_of
        self._kept = array("Q", map(self._position, indices))
        self.location_of = lambda index: location_of(indices[index])

    def _position(self, index: int) -> int:
        return index if self._kept is None else self._kept[index]

    def _problems(self, bad: BadRows) -> list[Problem]:
        return [Problem(self.key, line) for line in bad.describe(self.location_of)]

    def _advice(self, count: int) -> list[Problem]:
        if count == len(self) or not self.key.startswith("tasks."):
            return []
        fix = "Mend them, or set tasks.skip_bad_rows: true to go on with the rest."
        return [Problem(self.key, f"{count:,} of {len(self):,} rows cannot be used. {fix}")]

    def _read(self, opened: RowSource, use: RowUse) -> None:
        """Make the first pass over the rows: compute their digest, and reject the unreadable ones."""
        missing = {name: source_name for name, source_name in self._fields.items() if source_name}
        self._identities = opened.identities
        if opened.identities is not None and use.as_demonstrations:
            missing = {}  # the names are those of the other split's tasks
        digest, encode = hashlib.sha256(), json.JSONEncoder(skipkeys=True, default=stable_repr).encode
        first: Task | None = None
        for index, row in enumerate(opened.first_pass):
            if isinstance(row, UnreadableRow):
                self.reject(index, row.problem)
                continue
            if not isinstance(row, dict):
                self.reject(index, f'a task is an object like {{"prompt": "..."}}, not {row!r:.60}.')
                continue
            first = row if first is None else first
            if missing:
                missing = {name: column for name, column in missing.items() if not has_path(row, column)}
            try:
                digest.update(encode(self._as_task(row)).encode())
            except InvalidRequestError as refusal:
                self.reject(index, str(refusal))
            except (ValueError, OSError, RecursionError) as error:
                self.reject(index, f"{error}.")
        if not opened.rows:
            raise InputError(f"{opened.name} holds no tasks.", self.key)
        if first is not None:
            _report_missing_fields(missing, first, opened.name)
        self._digest = digest.hexdigest()


def read_tasks(
    source: Any,
    key: str,
    fields: Fields | None = None,
    columns: Sequence[str] = (),
    *,
    check: Callable[[TaskSet], None] | None = None,
    skip_bad_rows: bool = False,
    where: Callable[[int], str] | None = None,
    use: RowUse | None = None,
    share: Share | None = None,
) -> TaskSet:
    """Read and validate the tasks of `source`, a value of `tasks.train`. `fields` is `tasks.fields`.

    `columns` help to find a CSV header. The rows that `check` rejects are reported, or skipped, together with
    the unreadable ones. `where` overrides how a row's location is named. By default, episodes give tasks.
    """
    fields, use = fields or {}, use or RowUse()
    paths = [*filter(None, fields.values())]
    opened = open_rows(
        source, key, [*paths, *(path.partition(".")[0] for path in paths), *columns], fields, use
    )
    folders = (*opened.folders, Path.cwd())
    if share:
        opened = share.select(opened, partial(_as_task, fields, folders))
    tasks = TaskSet(key, where or opened.where, opened.rows, fields, folders, share)
    with tasks.collect_bad_rows(skip_bad_rows):
        tasks._read(opened, use)
        if check:
            check(tasks)
    return tasks


def shuffled_index(position: int, size: int, seed: int) -> int:
    """Return the task index at a position of an endless stream that is reshuffled every epoch.

    This is a swap-or-not shuffle, which needs no stored permutation: each round pairs the indices up and
    swaps half of the pairs.
    """
    epoch, index = divmod(position, size)
    for pivot, factor, shift in _shuffle_keys(seed, epoch):
        partner = (pivot - index) % size
        if (max(index, partner) * factor + shift) >> 63 & 1:
            index = partner
    return index


@lru_cache(maxsize=4)
def _shuffle_keys(seed: int, epoch: int) -> list[tuple[int, int, int]]:
    bits = random.Random(derive_seed(seed, "tasks", epoch)).getrandbits
    return [(bits(64), bits(64), bits(64)) for _ in range(_SHUFFLE_ROUNDS)]


def _report_missing_fields(missing: Mapping[str, str], first: Task, source: str) -> None:
    for name, source_name in missing.items():
        try:
            value_at(first, source_name)
        except MissingFieldError as found:
            problem = f'no row of {source} has "{source_name}" ({found}).'
            if name not in first:
                raise InputError(problem, f"tasks.fields.{name}") from None
            log.warning('tasks.fields.%s: %s Its own "%s" is used.', name, problem, name)


def _explain_row_error(error: RowFormatError | InvalidRequestError) -> str:
    if getattr(error, "code", None) == "images_not_supported":
        return f"{error} To leave a column out, set it to null in tasks.fields."
    return str(error)


def _as_task(fields: Fields, folders: Sequence[Path], row: Task) -> Task:
    return load_row_images(_apply_field_names(row, fields), folders)


def _apply_field_names(row: Task, fields: Fields) -> Task:
    """Apply `tasks.fields` to a row. A field keeps its old name too, which an agent or a reward may use."""
    if not fields:
        return row
    task = copy.copy(row)
    for name, source_name in fields.items():
        if source_name is None:
            task.pop(name, None)
        else:
            with suppress(MissingFieldError):
                task[name] = value_at(row, source_name)
    return task


def stable_repr(value: object) -> str:
    """Represent a non-JSON value for hashing: by its type alone, if its repr may differ between processes."""
    is_plain = isinstance(value, bytes | datetime.date | datetime.time | decimal.Decimal)
    return repr(value) if is_plain else type(value).__name__
