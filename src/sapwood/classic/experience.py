"""The off-policy loop: keep each step, and hand out batches as they fall due. Members share it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Move
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.replay import Priorities, Replay
from sapwood.contracts.errors import InputError

if TYPE_CHECKING:
    from sapwood.classic.agent import Agent

_ROWS_A_LANE = 4
_LEAST_ERROR = 1e-6


@dataclass(slots=True)
class Ranking:
    """Where a batch's rows were drawn by priority."""

    priorities: Priorities
    rows: Array
    alpha: float
    weights: Tensor


@dataclass(slots=True)
class Batch:
    """Tensors of [members, batch, ...]. A target is `reward + discount * value(ahead)`."""

    seen: Inputs
    actions: Tensor
    reward: Tensor
    discount: Tensor
    ahead: Inputs
    ranking: Ranking | None = None

    def mean(self, losses: Tensor, errors: Tensor) -> Tensor:
        """Of losses [members, batch], corrected for their priorities. The errors become the new ones."""
        if not (ranking := self.ranking):
            return losses.mean(1)
        sizes = errors.detach().abs().flatten().nan_to_num().cpu().numpy().astype(np.float64)
        ranking.priorities.set(ranking.rows, (sizes + _LEAST_ERROR) ** ranking.alpha)
        return (losses * ranking.weights).mean(1) / ranking.weights.amax(1)

    def regression(self, values: Tensor, targets: Tensor) -> Tensor:
        """The mean squared error of critics' values, [members, critics, batch]."""
        squares = functional.mse_loss(values, targets[:, None].expand_as(values), reduction="none")
        return self.mean(squares.mean(1), values[:, 0] - targets) if self.ranking else squares.mean((1, 2))


class Batches:
    def __init__(self, agent: "Agent[Any]", replay: Replay) -> None:
        self._agent, self.replay = agent, replay

    def draw(self) -> Batch:
        agent, settings, replay = self._agent, self._agent.settings, self.replay
        members, size = agent.spec.members, max(it.batch_size for it in agent.spec.members)
        gamma = np.array([it.gamma for it in members], np.float32).repeat(size)
        rows = replay.draw(len(gamma), agent.chance)
        for own, it in zip(rows.reshape(-1, size), members, strict=True):
            if it.batch_size < size:  # repeated, its rows weigh as in a batch of their own
                own[:] = np.resize(own[: it.batch_size], size)
        reward, discount, ahead = replay.returns(
            rows, np.array([it.n_step for it in members]).repeat(size), gamma
        )
        for scale in filter(None, (agent.scale, agent.reward_scale)):
            scale.commit()
        reward = agent.reward_scale(reward) if agent.reward_scale else reward
        actions, reward_, discount_ = map(agent.tensor, (replay.actions.take(rows, 0), reward, discount))
        seen, then = agent.inputs(replay.seen_at(rows)), agent.inputs(replay.seen_at(ahead))
        batch = Batch(seen, actions, reward_, discount_, then)
        if priorities := replay.priorities:
            beta = settings.priority_beta + (1 - settings.priority_beta) * agent.progress
            weights = agent.tensor(priorities.values[rows].astype(np.float32)) ** -beta
            batch.ranking = Ranking(priorities, rows, settings.priority_alpha, weights)
        return batch


class Experience:
    def __init__(self, agent: "Agent[Any]", blank: Seen, width: int) -> None:
        """`blank` and `width` are the shapes of a row's observation and action."""
        self._agent, self._settings = agent, agent.settings
        try:
            prioritized = getattr(self._settings, "prioritized", False)
            self.replay = Replay(self._settings.buffer_size, blank, width, prioritized)
        except MemoryError as error:
            problem = f"there is not enough memory for it. {error}."
            raise InputError(problem, "algorithm.buffer_size") from None
        self.batches = Batches(agent, self.replay)
        self._owed = 0.0

    @property
    def is_warm(self) -> bool:
        return bool(self.replay.transitions >= max(self._settings.learning_starts, 1))

    def after(self, move: Move) -> Iterator[Batch]:
        replay, before = self.replay, self.replay.transitions
        if replay.capacity < (least := _ROWS_A_LANE * len(move.actions)):
            raise InputError(f"so many environments need at least {least}.", "algorithm.buffer_size")
        replay.add(move)
        self._agent.watch(move)
        if self.is_warm:
            rates = [it.updates_per_step for it in self._agent.spec.members]
            self._owed += (replay.transitions - before) * (most := max(rates))
            due, self._owed = divmod(self._owed, self._agent.members)
            for _ in range(int(due)):
                if min(rates) < most:
                    self._agent.wake(self._agent.chance.random(len(rates)) * most < rates)
                yield self.batches.draw()
