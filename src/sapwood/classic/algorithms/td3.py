"""DDPG (Lillicrap et al. 2016), and with twin critics and a slow actor, TD3 (Fujimoto et al. 2018)."""

import torch
from torch import Tensor

from sapwood.classic.agent import Agent, Spec
from sapwood.classic.experience import Batch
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
        self.actor_optimizer = Adam(self.actor, self.members)
        self.optimizer = Adam(self.critics, self.members)
        self.actor_target = Target(self.actor, self.actor_optimizer)
        self.target = Target(self.critics, self.optimizer)

    def decide(self, seen: Inputs, memory: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        actions = self.actor(seen).tanh()
        if not deterministic:
            actions = jittered(actions, self.tuned.exploration_noise)
        return actions, memory

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        actions = self.actor_target.network(batch.ahead).tanh()
        if self._is_td3:
            actions = jittered(actions, self.tuned.target_noise, self.tuned.target_noise_clip)
        return torch.addcmul(batch.reward, batch.discount, self.target.network(batch.ahead, actions).amin(1))

    def learn(self, batch: Batch) -> None:
        targets = self.targets(batch)
        errors = self.critics(batch.seen, batch.actions) - targets[:, None]
        self.descend(self.optimizer, batch.mean(errors.square().mean(1), errors[:, 0]))
        if int(self.optimizer.steps) % self._delay == 0:
            values = self.critics(batch.seen, self.actor(batch.seen).tanh())[:, 0]
            self.descend(self.actor_optimizer, -values.mean(1), name="actor")
            self.actor_target.follow(self.tuned.tau)
            self.target.follow(self.tuned.tau)
            self.note(value=targets.mean(1))


def jittered(actions: Tensor, spread: Tensor, bound: Tensor | None = None) -> Tensor:
    """actions: [members, batch, numbers]. spread, bound: [members, 1], of Gaussian noise."""
    noise = torch.randn_like(actions) * spread[..., None]
    if bound is not None:
        noise = noise.clamp(-bound[..., None], bound[..., None])
    return (actions + noise).clamp(-1, 1)
