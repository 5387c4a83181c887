"""DDPG (Lillicrap et al. 2016), and with twin critics and a slow actor, TD3 (Fujimoto et al. 2018)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.classic.agent import Agent, Spec
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, Chance
from sapwood.classic.experience import Batch
from sapwood.classic.networks.network import Critics, Network
from sapwood.classic.networks.weights import Adam, Target
from sapwood.classic.vitals import largest
from sapwood.manifest import classic_algorithms as settings


class Td3(Agent[settings.Ddpg]):
    def __init__(self, spec: Spec[settings.Ddpg]) -> None:
        super().__init__(spec)
        self._is_td3 = isinstance(self.settings, settings.Td3)
        self._delay = self.settings.policy_delay if isinstance(self.settings, settings.Td3) else 1
        shape = (self.members, self.team.observations, spec.network, self.team.actions.width)
        self.actor, self.critics = Network(*shape), Critics(*shape, copies=1 + self._is_td3)
        self.actor_optimizer = Adam(self.actor, self.members)
        self.optimizer = Adam(self.critics, self.members)
        self.actor_target = Target(self.actor, self.actor_optimizer)
        self.target = Target(self.critics, self.optimizer)

    def decide(self, seen: Seen, chance: Chance | None) -> Array:
        return explored(self, np.tanh(self.outputs(self.actor, seen)), chance)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        actions = self.actor_target.network(batch.ahead).tanh_()
        if self._is_td3:
            actions = smoothed(self, actions)
        return torch.addcmul(batch.reward, batch.discount, self.target.network(batch.ahead, actions).amin(1))

    def learn(self, batch: Batch) -> None:
        targets = self.targets(batch)
        self.descend(self.optimizer, batch.regression(self.critics(batch.seen, batch.actions), targets))
        if int(self.optimizer.steps) % self._delay == 0:
            values = self.critics(batch.seen, self.actor(batch.seen).tanh())[:, 0]
            self.descend(self.actor_optimizer, -values.mean(1), name="actor")
            self.actor_target.follow(self.tuned.tau)
            self.target.follow(self.tuned.tau)
            self.note(value=targets.mean(1), largest_reward=largest(batch.reward))


def explored(agent: Agent[Any], numbers: Array, chance: Chance | None) -> Array:
    if not chance:
        return numbers
    noise = chance.standard_normal(numbers.shape) * agent.each_lanes("exploration_noise", len(numbers))
    noisy: Array = np.minimum(np.maximum(numbers + noise, -1), 1, dtype=np.float32)
    return noisy


def smoothed(agent: Agent[Any], numbers: Tensor) -> Tensor:
    """A target's next action, with TD3's noise."""
    spread, bound = agent.tuned.target_noise[..., None], agent.tuned.target_noise_clip[..., None]
    return (numbers + (torch.randn_like(numbers) * spread).clamp_(-bound, bound)).clamp_(-1, 1)
