"""Actions of any space as one row of floats: an index for each choice, then the continuous numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sapwood.classic.envs.observations import Misfit
from sapwood.classic.envs.spaces import Array, Leaf, Space, choices, leaves
from sapwood.contracts.errors import InputError

MOST_OPTIONS = 1_000_000


class Actions:
    """A number that has both bounds is scaled to lie between -1 and 1."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._leaves = list(leaves(space))
        boxes = [leaf for _, leaf in self._leaves if isinstance(leaf, spaces.Box)]
        discrete = [choices(leaf) for _, leaf in self._leaves if not isinstance(leaf, spaces.Box)]
        self.sizes: list[int] = [size for _, sizes in discrete for size in sizes.tolist()]
        """How many options each choice has. A mask has a column for each option of each."""
        self.options = sum(self.sizes)
        if self.options > MOST_OPTIONS:
            raise InputError(f"an action has {self.options:,} options, over {MOST_OPTIONS:,}.", "env")
        self._starts = np.array([start for starts, _ in discrete for start in starts], np.int64)
        self._low = np.array([it for box in boxes for it in box.low.ravel()], np.float64)
        self._high = np.array([it for box in boxes for it in box.high.ravel()], np.float64)
        self.continuous = len(self._low)
        self.width = len(self.sizes) + self.continuous
        bounded = np.isfinite(self._low) & np.isfinite(self._high)
        self.is_bounded = bool(bounded.all())
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._middle, self._reach = (high + low) / 2, (high - low) / 2

    def decode(self, rows: Array) -> list[Any]:
        """rows: [n, width]. Each as the environment takes it."""
        count = len(self.sizes)
        picked = rows[:, :count].astype(np.int64) + self._starts
        numbers = rows[:, count:]
        if self.continuous:
            numbers = np.minimum(np.maximum(numbers * self._reach + self._middle, self._low), self._high)
        return _assembled(self.space, self._cut(picked, numbers))

    def encode(self, action: Any) -> Array:
        """The row that decodes to this action."""
        picked: list[int] = []
        numbers: list[float] = []
        for place, leaf in self._leaves:
            value = action
            for key in place:
                value = value[key]
            (numbers if isinstance(leaf, spaces.Box) else picked).extend(np.ravel(value).tolist())
        scaled = (np.array(numbers) - self._middle) / np.where(self._reach, self._reach, 1)
        return np.concatenate([np.array(picked) - self._starts, scaled]).astype(np.float32)

    def read_mask(self, mask: Any) -> Array:
        """From one array, or one for each choice."""
        is_nested = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
        row: Array = np.concatenate([np.ravel(it) for it in mask]) if is_nested else np.ravel(mask)
        if len(row) != self.options:
            raise Misfit(f"an action mask has {len(row)} entries, but {self.space} needs {self.options}")
        return row != 0

    def allows_any(self, row: Array) -> bool:
        if len(self.sizes) == 1:
            return bool(row.any())
        return all(part.any() for part in np.split(row, np.cumsum(self.sizes)[:-1]))

    def _cut(self, picked: Array, numbers: Array) -> Iterator[list[Any]]:
        for _, leaf in self._leaves:
            size = math.prod(leaf.shape or ())
            if isinstance(leaf, spaces.Box):
                own, numbers = numbers[:, :size], numbers[:, size:]
            else:
                own, picked = picked[:, :size], picked[:, size:]
            yield _typed(own, leaf)


def _typed(rows: Array, leaf: Leaf) -> list[Any]:
    if isinstance(leaf, spaces.Discrete):
        return list(rows[:, 0].tolist())
    if rows.dtype.kind == "f" and np.dtype(leaf.dtype).kind != "f":
        rows = rows.round()
    return list(rows.astype(leaf.dtype).reshape(-1, *leaf.shape))


def _assembled(space: Space, parts: Iterator[list[Any]]) -> list[Any]:
    if isinstance(space, spaces.Dict):
        inner = [_assembled(it, parts) for it in space.values()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*inner, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*(_assembled(it, parts) for it in space), strict=True))
    return next(parts)
