"""Actions of any space as one row of floats: an index for each choice, then the continuous numbers."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from sapwood.classic.envs.observations import Misfit, Seen
from sapwood.classic.envs.spaces import Array, Chance, Place, Space, choices, has_false, leaves
from sapwood.contracts.errors import InputError

MOST_OPTIONS = 1_000_000
_TOLERATED = 1.001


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
        self._start = int(self._starts[0]) if self.sizes else 0
        self._firsts = np.cumsum([0, *self.sizes])[:-1]
        self._low = np.array([it for box in boxes for it in box.low.ravel()], np.float64)
        self._high = np.array([it for box in boxes for it in box.high.ravel()], np.float64)
        self.continuous = len(self._low)
        self.width = len(self.sizes) + self.continuous
        self.spread_width = self.options + self.continuous
        bounded = np.isfinite(self._low) & np.isfinite(self._high)
        self.is_bounded = bool(bounded.all())
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._middle, self._reach = (high + low) / 2, (high - low) / 2

    def decode(self, rows: Array) -> list[Any]:
        """rows: [n, width]. Each as the environment takes it."""
        if isinstance(self.space, spaces.Discrete):
            return [int(it) + self._start for [it] in rows.tolist()]
        if isinstance(self.space, spaces.Box) and self.space.dtype.kind == "f":
            return [*self._scaled(rows).astype(self.space.dtype).reshape(-1, *self.space.shape)]
        parts = (
            it.tolist() if it.ndim == 1 and it.dtype.kind == "i" else list(it) for _, it in self.columns(rows)
        )
        return _assembled(self.space, parts)

    def columns(self, rows: Array) -> Iterator[tuple[Place, Array]]:
        """An array for each part of the space."""
        count = len(self.sizes)
        picked, numbers = rows[:, :count].astype(np.int64) + self._starts, rows[:, count:]
        numbers = self._scaled(numbers)
        for place, leaf in self._leaves:
            size = math.prod(shape := leaf.shape or ())
            if isinstance(leaf, spaces.Box):
                own, numbers = numbers[:, :size], numbers[:, size:]
                own = own if leaf.dtype.kind == "f" else own.round()
            else:
                own, picked = picked[:, :size], picked[:, size:]
            yield place, own.astype(leaf.dtype).reshape(-1, *shape)

    def _scaled(self, numbers: Array) -> Array:
        scaled: Array = np.minimum(np.maximum(numbers * self._reach + self._middle, self._low), self._high)
        return scaled

    def encode(self, columns: Any, count: int) -> Array:
        """The rows that decode to so many actions, which are given as an array for each part of the space."""
        picked, numbers = [np.zeros((count, 0))], [np.zeros((count, 0))]
        for place, leaf in self._leaves:
            try:
                value = np.asarray(reduce(getitem, place, columns), float)
                flat = value.reshape(count, math.prod(leaf.shape or ()))
            except (LookupError, TypeError, ValueError):
                raise Misfit(f"the actions are not {count} of the space {self.space}") from None
            (numbers if isinstance(leaf, spaces.Box) else picked).append(flat)
        index, given = np.concatenate(picked, 1) - self._starts, np.concatenate(numbers, 1)
        scaled = (given - self._middle) / np.where(self._reach, self._reach, 1)
        fits = ((index >= 0) & (index < self.sizes) & (index % 1 == 0)).all(1)
        if not (fits := fits & (np.abs(scaled) <= _TOLERATED).all(1)).all():
            raise Misfit(f"the action in row {np.flatnonzero(~fits)[0]} is outside the space {self.space}")
        rows: Array = np.concatenate([index, scaled.clip(-1, 1)], 1, dtype=np.float32)
        return rows

    def spread(self, rows: Array) -> Array:
        """From [n, width] to [n, spread_width], where each choice is one-hot."""
        found, count = np.zeros((len(rows), self.spread_width), np.float32), len(self.sizes)
        np.put_along_axis(found, rows[:, :count].astype(int) + self._firsts, 1, 1)
        found[:, self.options :] = rows[:, count:]
        return found

    def best(self, scores: Array, seen: Seen) -> Array:
        """From scores of [n, options] to the legal options with the highest, as [n, choices]."""
        if not self.sizes:
            return scores
        if has_false(seen["mask"]):
            scores = np.where(seen["mask"], scores, -np.inf)
        if len(self.sizes) == 1:
            return np.asarray(scores.argmax(1, keepdims=True), np.float32)
        return np.stack([it.argmax(1) for it in np.split(scores, self._firsts[1:], 1)], 1, dtype=np.float32)

    def at_random(self, seen: Seen, chance: Chance) -> Array:
        """Legal actions, all equally likely. A number without bounds lies between -1 and 1."""
        draws = chance.random((len(seen["vector"]), self.spread_width), np.float32)
        return np.concatenate(
            [self.best(draws[:, : self.options], seen), draws[:, self.options :] * 2 - 1], 1
        )

    def strayed(self, rows: Array, seen: Seen, share: Array | float, chance: Chance) -> Array:
        """By that share, which may be [n, 1], each action gives way to a random one."""
        stays = chance.random((len(rows), 1)) >= share
        return np.where(stays, rows, self.at_random(seen, chance)) if has_false(stays) else rows

    def read_mask(self, mask: Any) -> Array:
        """From one array, or one for each choice."""
        is_nested = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
        row: Array = np.concatenate([np.ravel(it) for it in mask]) if is_nested else np.ravel(mask)
        if len(row) != self.options:
            raise Misfit(f"an action mask has {len(row)} entries, but {self.space} needs {self.options}")
        return row.astype(bool)

    def allows_any(self, row: Array) -> bool:
        if len(self.sizes) == 1:
            return bool(row.any())
        return all(part.any() for part in np.split(row, np.cumsum(self.sizes)[:-1]))


def _assembled(space: Space, parts: Iterator[list[Any]]) -> list[Any]:
    if isinstance(space, spaces.Dict):
        inner = [_assembled(it, parts) for it in space.values()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*inner, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*(_assembled(it, parts) for it in space), strict=True))
    return next(parts)
