"""Discrete actions as one list of all their combinations, which is what a Q network values."""

import itertools
import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sapwood.classic.envs.actions import Actions
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array

Mask = TypeVar("Mask", Array, Tensor)


class Choices:
    def __init__(self, actions: Actions) -> None:
        sizes = actions.sizes
        self.count, self._is_single = math.prod(sizes), len(sizes) == 1
        table = np.array(list(itertools.product(*map(range, sizes))))
        self._table, self._columns = table.astype(np.float32), table + np.cumsum([0, *sizes[:-1]])
        self._strides = torch.tensor([math.prod(sizes[number + 1 :]) for number in range(len(sizes))])

    def allowed(self, mask: Mask) -> Mask:
        """From [..., options] to [..., count]."""
        return mask if self._is_single else mask[..., self._columns].all(-1)  # type: ignore[return-value]

    def best(self, scores: Array, seen: Seen) -> Array:
        """From [lanes, count] to the legal actions with the highest, [lanes, width]."""
        actions: Array = self._table[np.where(self.allowed(seen["mask"]), scores, -np.inf).argmax(1)]
        return actions

    def index(self, actions: Tensor) -> Tensor:
        """From [..., width] to [..., 1]."""
        return actions.long() if self._is_single else (actions.long() * self._strides).sum(-1, keepdim=True)
