"""Running statistics that standardise observations and scale rewards. They are saved with the policy."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sapwood.classic.envs.observations import Observations
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Move

_BOUND, _EPSILON = 10.0, 1e-8


class Moments(nn.Module):
    """Rows that were added count only from the next `commit`, so that a rollout has one scale throughout."""

    stats: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("stats", torch.from_numpy(np.array([[0.0], [0.0], [1.0]]).repeat(size, 1)))
        self._added: list[Array] = []

    def add(self, rows: Array) -> None:
        if len(rows):
            self._added.append(rows)

    def commit(self) -> None:
        if self._added:
            rows = np.concatenate(self._added, dtype=np.float64)
            self._added.clear()
            count, mean, variance = self.stats.numpy()
            count += len(rows)
            share, shift = len(rows) / count, rows.mean(0) - mean
            variance += share * (rows.var(0) - variance + (1 - share) * shift**2)
            mean += share * shift


class ObservationScale(Moments):
    def __init__(self, observations: Observations) -> None:
        super().__init__(observations.size)
        self._is_box = np.zeros(observations.size, bool)
        for part in observations.parts:
            self._is_box[part.columns] = isinstance(part.space, spaces.Box)

    def forward(self, vectors: Array) -> Array:
        _, mean, variance = self.stats.numpy()
        scaled = ((vectors - mean) / np.sqrt(variance + _EPSILON)).astype(np.float32)
        return np.where(self._is_box, np.minimum(np.maximum(scaled, -_BOUND), _BOUND), vectors)


class RewardScale(Moments):
    def __init__(self, gamma: float) -> None:
        super().__init__(1)
        self._gamma = gamma
        self.returns: Array | float = 0.0

    def watch(self, move: Move) -> None:
        returns = self.returns * np.where(move.before.acting, self._gamma, 1) + move.after.reward
        ended = move.after.ended
        self.add(returns[move.after.acting | ended, None])
        self.returns = np.where(ended, 0, returns)

    def forward(self, rewards: Array) -> Array:
        # Returns that hardly vary would otherwise all be scaled past the bound, and so be made alike.
        _, mean, variance = self.stats[:, 0].tolist()
        scaled: Array = rewards / max((variance + _EPSILON) ** 0.5, abs(mean) / 5)
        return scaled.clip(-_BOUND, _BOUND)
