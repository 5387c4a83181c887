"""DDPG (Lillicrap et al. 2016), and with twin critics and a slow actor, TD3 (Fujimoto et al. 2018)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sapwood.classic.agent import Agent, Spec, as_rows
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Move, Tick
from sapwood.classic.experience import Batch, Experience
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.networks.network import Critics, Network
from sapwood.classic.networks.weights import Adam, Target
from sapwood.manifest import classic_algorithms as settings


class Td3(Agent[settings.Ddpg]):
    def __init__(self, spec: Spec[settings.Ddpg]) -> None:
        super().__init__(spec)
        self._is_td3 = isinstance(self.settings, settings.Td3)
        self._delay = self.settings.policy_delay if isinstance(self.settings, settings.Td3) else 1
        shape = (self.members, self.team.observations, spec.network, self.team.actions.width)
        self.actor, self.critics = Network(*shape), Critics(*shape, copies=1 + self._is_td3)
        self.actor_optimizer, self.optimizer = (
            Adam(self.actor, self.members),
            Adam(self.critics, self.members),
        )
        self.actor_target = Target(self.actor, self.actor_optimizer)
        self.target = Target(self.critics, self.optimizer)
        self.experience = Experience(self)

    def decide(self, seen: Inputs, memory: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        actions = self.actor(seen).tanh()
        return actions if deterministic else self._noisy(actions), memory

    def explore(self, tick: Tick) -> Array:
        seen = self.inputs(tick.seen)
        return as_rows(
            self._noisy(self.actor(seen).tanh()) if self.experience.is_warm else self.at_random(seen)
        )

    def observe(self, moves: Mapping[str, Move]) -> None:
        for batch in self.experience.after(moves[self.spec.name]):
            self.learn(batch)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        actions = self.actor_target.network(batch.ahead).tanh()
        if self._is_td3:
            spread, bound = self.tuned.target_noise[..., None], self.tuned.target_noise_clip[..., None]
            actions = (actions + (torch.randn_like(actions) * spread).clamp(-bound, bound)).clamp(-1, 1)
        return torch.addcmul(batch.reward, batch.discount, self.target.network(batch.ahead, actions).amin(1))

    def learn(self, batch: Batch) -> None:
        targets = self.targets(batch)
        errors = self.critics(batch.seen, batch.actions) - targets[:, None]
        self.descend(self.optimizer, self.experience.mean(batch, errors.square().mean(1), errors[:, 0]))
        if int(self.optimizer.steps) % self._delay == 0:
            values = self.critics(batch.seen, self.actor(batch.seen).tanh())[:, 0]
            self.descend(self.actor_optimizer, -values.mean(1), name="actor")
            self.actor_target.follow(self.tuned.tau)
            self.target.follow(self.tuned.tau)
            self.note(value=targets.mean(1))

    def _noisy(self, actions: Tensor) -> Tensor:
        return actions.addcmul(torch.randn_like(actions), self.tuned.exploration_noise[..., None]).clamp(
            -1, 1
        )
