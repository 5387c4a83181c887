"""The off-policy loop: keep each step, and hand out batches as they fall due. Members share it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood.classic.agent import Agent
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Move
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.replay import Replay
from sapwood.contracts.errors import InputError
from sapwood.manifest.classic_algorithms import Replayed

_ROWS_A_LANE = 4
_LEAST_ERROR = 1e-6


@dataclass(slots=True)
class Batch:
    """Tensors of [members, batch, ...]. A target is `reward + discount * value(ahead)`."""

    seen: Inputs
    actions: Tensor
    reward: Tensor
    discount: Tensor
    ahead: Inputs
    rows: Array


class Experience:
    def __init__(self, agent: Agent[Replayed], blank: Seen | None = None, width: int | None = None) -> None:
        """`blank` and `width` are the shapes of a row's observation and action, if not the team's."""
        self._agent, self._settings = agent, agent.settings
        blank, width = blank or agent.team.blank(0), width or agent.team.actions.width
        try:
            self.replay = Replay(self._settings.buffer_size, blank, width, self._settings.prioritized)
        except MemoryError as error:
            raise InputError(
                f"there is not enough memory for it. {error}.", "algorithm.buffer_size"
            ) from None
        agent.replay = self.replay
        self._gamma = np.float32([it.gamma for it in agent.spec.members]).repeat(self._settings.batch_size)
        self._chance = np.random.default_rng(int(torch.randint(2**62, ())))
        self._owed = 0.0

    @property
    def is_warm(self) -> bool:
        return self.replay.transitions >= max(self._settings.learning_starts, 1)

    def after(self, move: Move) -> Iterator[Batch]:
        replay, before = self.replay, self.replay.transitions
        if replay.capacity < (least := _ROWS_A_LANE * len(move.actions)):
            raise InputError(f"so many environments need at least {least}.", "algorithm.buffer_size")
        replay.add(move)
        self._agent.watch(move)
        if self.is_warm:
            self._owed += (replay.transitions - before) * self._settings.updates_per_step
            due, self._owed = divmod(self._owed, self._agent.members)
            for _ in range(int(due)):
                yield self.sample()

    def sample(self) -> Batch:
        agent, replay = self._agent, self.replay
        rows = replay.draw(len(self._gamma), self._chance)
        reward, discount, ahead = replay.returns(rows, self._settings.n_step, self._gamma)
        for scale in filter(None, (agent.scale, agent.reward_scale)):
            scale.commit()
        reward = agent.reward_scale(reward) if agent.reward_scale else reward
        actions, reward_, discount_ = map(agent.tensor, (replay.actions.take(rows, 0), reward, discount))
        seen, then = agent.inputs(replay.seen_at(rows)), agent.inputs(replay.seen_at(ahead))
        return Batch(seen, actions, reward_, discount_, then, rows)

    def mean(self, batch: Batch, losses: Tensor, errors: Tensor) -> Tensor:
        """Of losses [members, batch], corrected for their priorities. The errors become the new ones."""
        if not (priorities := self.replay.priorities):
            return losses.mean(1)
        beta = self._settings.priority_beta + (1 - self._settings.priority_beta) * self._agent.progress
        weights = self._agent.tensor(priorities.values[batch.rows].astype(np.float32)) ** -beta
        sizes = errors.detach().abs().flatten().nan_to_num().cpu().numpy().astype(np.float64)
        priorities.set(batch.rows, (sizes + _LEAST_ERROR) ** self._settings.priority_alpha)
        return (losses * weights).mean(1) / weights.amax(1)
