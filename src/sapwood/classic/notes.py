"""The figures that updates leave behind for the metrics."""

from collections import Counter, defaultdict

import numpy as np
from torch import Tensor

from sapwood.classic.envs.spaces import Array, quietly


class Notes:
    def __init__(self) -> None:
        self._sums, self._counts = defaultdict[str, Array](lambda: np.zeros(1)), Counter[str]()

    @quietly
    def add(self, **figures: Tensor | Array) -> None:
        """Each is [members]."""
        for name, value in figures.items():
            own = value if isinstance(value, np.ndarray) else value.detach().cpu().numpy()
            self._sums[name] = self._sums[name] + own
            self._counts[name] += 1

    def take(self) -> dict[str, Array]:
        """The mean of each since they were last taken."""
        return {name: self._sums.pop(name) / self._counts.pop(name) for name in [*self._sums]}
