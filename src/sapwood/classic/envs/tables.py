"""A labelled table as a bandit: an episode shows one row, and pays 1 for the arm of its label."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from sapwood.classic.envs.spaces import Array
from sapwood.contracts.errors import InputError, suggest
from sapwood.data.table_layout import column_name
from sapwood.data.tasks import read_tasks
from sapwood.manifest.classic import Data

MOST_CATEGORIES = 1000
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"[-+]?[0-9]+,[0-9]+"), re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Columns:
    """How a row becomes an observation, and an arm a label."""

    features: dict[str, list[str] | int]
    """Each column's categories, or how many numbers it holds."""
    labels: list[Any]

    def encode(self, row: Mapping[str, Any]) -> Array:
        """Raises ValueError. A category that the table did not have is none of its categories."""
        row, found = {column_name(str(key)): it for key, it in row.items()}, []
        for name, kind in self.features.items():
            if name not in row:
                raise ValueError(f'there is no "{name}"')
            if isinstance(kind, list):
                found += [float(_text(row[name]) == it) for it in kind]
            elif len(numbers := _numbers(row[name]) or ()) == kind:
                found += numbers
            else:
                wanted = "a number" if kind == 1 else f"{kind} numbers"
                raise ValueError(f'"{name}" is {row[name]!r:.40}, where other rows have {wanted}')
        return np.array(found, np.float32)


class Table:
    def __init__(self, data: Data) -> None:
        label, tasks = column_name(data.label), read_tasks(data.sources[0], "data", columns=[data.label])
        rows = [{column_name(str(key)): it for key, it in row.items()} for row in tasks]
        names = list(dict.fromkeys(name for row in rows for name in row))
        for key, name in [("label", label), *(("ignore", column_name(it)) for it in data.ignore)]:
            if name not in names:
                raise InputError(f'the table has no column "{name}". {suggest(name, names)}', f"data.{key}")
        left_out, answers = {label, *map(column_name, data.ignore)}, [_text(row.get(label)) for row in rows]
        if "" in answers:
            raise InputError(f'{tasks.where(answers.index(""))}: "{label}" is empty.', "data")
        kinds = {it: _kind(it, [row.get(it) for row in rows]) for it in sorted({*names} - left_out)}
        labels = dict(sorted(zip(answers, (row[label] for row in rows), strict=True), key=lambda it: it[0]))
        if not (kinds and 2 <= len(labels) <= MOST_CATEGORIES):
            needed = f"a column of features and from 2 to {MOST_CATEGORIES} labels"
            raise InputError(f"it needs {needed}, and has {len(kinds)} and {len(labels)}.", "data")
        self.columns = Columns(
            kinds, [it if type(it) in (int, bool) else text for text, it in labels.items()]
        )
        self._features = np.stack([self._encoded(row, partial(tasks.where, n)) for n, row in enumerate(rows)])
        self._arms = np.searchsorted(list(labels), answers)
        # No run's seed has a say in it, so that an evaluation with another one still sees unseen rows.
        order = np.random.RandomState(0).permutation(len(rows))
        self.held_out = min(max(round(len(rows) * data.held_out), 1), len(rows) - 1)
        self._rows = {True: order[: self.held_out], False: order[self.held_out :]}

    def maker(self, held_out: bool) -> Callable[[], "Rows"]:
        rows = self._rows[held_out]
        return partial(Rows, self._features[rows], self._arms[rows], len(self.columns.labels))

    def _encoded(self, row: Mapping[str, Any], where: Callable[[], str]) -> Array:
        try:
            return self.columns.encode(row)
        except ValueError as error:
            raise InputError(f"{where()}: {error}. Correct it, or put it in data.ignore.", "data") from None


class Rows(gymnasium.Env[Array, Any]):
    """A seed is the number of a row, so that an evaluation's consecutive seeds show each row once."""

    def __init__(self, features: Array, arms: Array, count: int) -> None:
        self._features, self._arms, self._row = features, arms, 0
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, features.shape[1:], np.float32)
        self.action_space = gymnasium.spaces.Discrete(count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = int(self.np_random.integers(len(self._arms))) if seed is None else seed % len(self._arms)
        return self._features[self._row], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        return self._features[self._row], float(action == self._arms[self._row]), True, False, {}


def _kind(name: str, cells: Sequence[Any]) -> list[str] | int:
    """A column that is mostly numbers is one of numbers, so that a stray cell is an error and no category."""
    counts = [len(numbers) for numbers in map(_numbers, cells) if numbers]
    if len(counts) * 2 <= sum(map(bool, texts := [*map(_text, cells)])):
        if len(categories := sorted(set(texts))) > MOST_CATEGORIES or len(cells) == len(categories) > 20:
            problem = f'"{name}" has {len(categories):,} different texts, too many to learn from.'
            raise InputError(f"{problem} Put it in data.ignore.", "data")
        return categories
    commas = [it for it in texts if _DECIMAL_COMMA.fullmatch(it)]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f'"{commas[0]}" in "{name}" has thousands or decimals. Write it without a comma.', "data"
        )
    return counts[0]


def _numbers(cell: Any) -> list[float] | None:
    if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell.strip()):
        cell = cell.replace(",", ".")
    try:
        numbers = [float(it) for it in (cell if isinstance(cell, list | tuple | np.ndarray) else [cell])]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if all(math.fabs(it) <= _LARGEST for it in numbers) else None


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()
