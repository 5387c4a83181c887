"""Discrete actions as one list of all their combinations, which is what a Q network values."""

import itertools
import math

import torch
from torch import Tensor

from sapwood.classic.envs.actions import Actions


class Choices:
    def __init__(self, actions: Actions) -> None:
        sizes = actions.sizes
        self.count, self._is_single = math.prod(sizes), len(sizes) == 1
        table = torch.tensor(list(itertools.product(*map(range, sizes))))
        self._table, self._columns = (
            table.float(),
            table + torch.tensor([0, *itertools.accumulate(sizes[:-1])]),
        )
        self._strides = torch.tensor([math.prod(sizes[number + 1 :]) for number in range(len(sizes))])

    def allowed(self, mask: Tensor) -> Tensor:
        """From [..., options] to [..., count]."""
        return mask if self._is_single else mask[..., self._columns].all(-1)

    def actions(self, index: Tensor) -> Tensor:
        """From [...] to [..., width]."""
        return self._table[index]

    def index(self, actions: Tensor) -> Tensor:
        """From [..., width] to [..., 1]."""
        return actions.long() if self._is_single else (actions.long() * self._strides).sum(-1, keepdim=True)
