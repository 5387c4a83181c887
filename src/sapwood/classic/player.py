"""Playing an agent's policy on some lanes, whose memory is kept from tick to tick."""

from typing import Any

import torch
from torch import Tensor

from sapwood.classic.agent import Agent, new_chance
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Tick


class Player:
    def __init__(self, agent: Agent[Any], deterministic: bool, random_share: float = 0.0) -> None:
        self._agent, self.deterministic, self._random_share = agent, deterministic, random_share
        self._chance = new_chance()
        self.memory = torch.zeros(agent.members, 1, agent.memory_size, device=agent.spec.device)

    def recall(self, tick: Tick) -> Tensor:
        """The memory that the lanes have at a tick."""
        if not self._agent.memory_size:
            return self.memory
        return self.memory * ~self._agent.tensor(tick.ended)[..., None]

    def act(self, tick: Tick) -> Array:
        agent, chance = self._agent, None if self.deterministic else self._chance
        if agent.memory_size:
            actions, after = agent.remember(tick.seen, before := self.recall(tick), chance)
            # A diverged member's memory must not spoil the copy that takes its place.
            self.memory = torch.where(agent.tensor(tick.acting)[..., None], after.nan_to_num(), before)
        else:
            actions = agent.decide(tick.seen, chance)
        if self._random_share:
            actions = agent.team.actions.strayed(actions, tick.seen, self._random_share, self._chance)
        return agent.playable(actions)
