"""Discrete actions as one list of all their combinations, which is what a Q network values."""

import itertools
import math

import numpy as np
from torch import Tensor

from sapwood.classic.envs.actions import Actions
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, has_false
from sapwood.classic.networks.distributions import Numbers


class Choices:
    def __init__(self, actions: Actions) -> None:
        sizes = actions.sizes
        self.count, self._is_single = math.prod(sizes), len(sizes) == 1
        table = np.array(list(itertools.product(*map(range, sizes))))
        self._table, self._columns = table.astype(np.float32), table + np.cumsum([0, *sizes[:-1]])
        self._strides = [math.prod(sizes[number + 1 :]) for number in range(len(sizes))]
        self._numbers = np.arange(self.count)[:, None]

    def allowed(self, mask: Numbers) -> Numbers:
        """From [..., options] to [..., count]."""
        return mask if self._is_single else mask[..., self._columns].all(-1)  # type: ignore[return-value]

    def best(self, scores: Array, seen: Seen) -> Array:
        """From [lanes, count] to the legal actions with the highest, [lanes, width]."""
        if has_false(seen["mask"]):
            scores = np.where(self.allowed(seen["mask"]), scores, -np.inf)
        actions: Array = self._table.take(scores.argmax(1), 0)
        return actions

    def index(self, actions: Tensor) -> Tensor:
        """From [..., width] to [..., 1]."""
        index = actions.long()
        return index if self._is_single else (index * index.new_tensor(self._strides)).sum(-1, keepdim=True)

    def marked(self, actions: Array) -> Array:
        """From [members, batch, width] to [members, batch, count], which is true for each one's choice."""
        index = actions if self._is_single else actions.astype(np.int64) @ np.array(self._strides)[:, None]
        marks: Array = (index.mT == self._numbers).mT  # laid out as a plain network's outputs are
        return marks
