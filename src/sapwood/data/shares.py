"""Holding out a share of a source's rows, by a hash of each task's content."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.core.episodes import Task
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.seeds import derive_seed
from sapwood.data.bad_rows import UnreadableRow
from sapwood.data.duplicates import TaskKey, task_key
from sapwood.data.formats.values import RowFormatError
from sapwood.data.readers.sources import RowSource

_FEW_TASKS = 1000
"""Distinct tasks are counted up to here, to explain a side that is empty or a share that is far off."""
_COARSE_TASKS = 30
GROUP_BY_HINT = "If other fields tell the tasks apart, name them in tasks.group_by."


def position_of(key: TaskKey) -> float:
    """Return a task's place from 0 to 1. A share holds out the lowest, so a larger one keeps a smaller's."""
    return (derive_seed("held out", key.text) >> 10) / 2**53


@dataclass
class Share:
    """One side of a split: the rows whose position is at least `start` and below `end`."""

    start: float
    end: float
    group_by: Sequence[str]
    key: str
    """The manifest key that asked for the split."""
    takes_bad_rows: bool
    """Whether the rows that cannot be placed come here, so that one side reports them."""
    summary: str = ""
    """Once the rows are read, how many of them this side has and what counted as a duplicate."""
    is_coarse: bool = False
    """Whether the rows make so few distinct tasks that their differences were probably missed."""
    _positions: "array[int]" = field(default_factory=lambda: array("Q"))

    def select(self, opened: RowSource, as_task: Callable[[Task], Task]) -> RowSource:
        """Return this side of a source. `as_task` applies `tasks.fields` to a row, and loads its images."""
        identities = None if opened.identities is None else _Subset(opened.identities, self._positions)
        return replace(
            opened,
            rows=_Subset(opened.rows, self._positions),
            first_pass=self._first_pass(opened, as_task),
            where=lambda index: opened.where(self._positions[index]),
            identities=identities,
        )

    def _first_pass(self, opened: RowSource, as_task: Callable[[Task], Task]) -> Iterator[Any]:
        origins, distinct, taken = Counter[str](), set[float](), 0
        for index, row in enumerate(opened.first_pass):
            is_here = self.takes_bad_rows
            if isinstance(row, dict):
                try:
                    identity = None if opened.identities is None else as_task(opened.identities[index])
                    key = self._key_of(as_task(row), identity)
                except (RowFormatError, InvalidRequestError) as error:
                    row = UnreadableRow(str(error))
                except (ValueError, OSError, RecursionError) as error:
                    row = UnreadableRow(f"{error}.")
                else:
                    is_here = self.start <= (position := position_of(key)) < self.end
                    origins[key.origin] += 1
                    taken += is_here
                    if len(distinct) < _FEW_TASKS:
                        distinct.add(position)
            if is_here:
                self._positions.append(index)
                yield row
        if not origins:
            if opened.rows and not self._positions:
                raise InputError(f"no row of {opened.name} can be held out.", self.key)
            return
        rows, origin = origins.total(), origins.most_common(1)[0][0]
        rule = f"Rows with the same {origin} stay together"
        if len(distinct) < min(rows, _FEW_TASKS):
            rule += f", which makes {len(distinct):,} distinct task{'s' * (len(distinct) > 1)}"
        self.is_coarse = len(distinct) < min(rows / 5, _COARSE_TASKS)
        if not taken:
            raise self._empty_error(
                f"none of the {rows:,} rows of {opened.name}", rule, len(distinct) < rows / 2
            )
        self.summary = f"{taken:,} of the {rows:,} rows of {opened.name}. {rule}."

    def _key_of(self, task: Task, identity: Task | None) -> TaskKey:
        """Return a row's key. One that was made from an episode goes by the task that the episode was on."""
        if identity is None:
            return task_key(task, self.group_by)
        return task_key({**task, **identity} if self.group_by else identity, self.group_by)

    def _empty_error(self, rows: str, rule: str, are_alike: bool) -> InputError:
        outcome, change = ("is left to train on", "less") if self.end == 1 else ("is held out", "more")
        fix = f"Add rows, hold out {change}, or name a file of held-out tasks."
        if are_alike:
            fix = GROUP_BY_HINT
        return InputError(f"{rows} {outcome}. {rule}. {fix}", self.key)


@dataclass(frozen=True)
class _Subset(Sequence[Any]):
    """The items of a sequence at some positions."""

    items: Sequence[Any]
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        return self.items[self.positions[index]]
