"""Conservative Q-learning (Kumar et al. 2020): DQN or SAC, and a penalty on actions that the data lacks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood.classic.agent import Agent, Spec
from sapwood.classic.algorithms.dqn import Dqn
from sapwood.classic.algorithms.sac import Sac
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, Chance
from sapwood.classic.experience import Batch
from sapwood.classic.networks.distributions import legal, squashed
from sapwood.classic.vitals import largest


def cql(spec: Spec[Any]) -> Agent[Any]:
    return ContinuousCql(spec) if spec.teams[spec.name].actions.continuous else DiscreteCql(spec)


class DiscreteCql(Dqn):
    def decide(self, seen: Seen, chance: Chance | None, unexplored: float = 0.0) -> Array:
        return super().decide(seen, None)

    def learn(self, batch: Batch) -> None:
        targets, values = self.targets(batch), self.values(self.network, batch.seen)
        taken = values.gather(-1, self.choices.index(batch.actions))[..., 0]
        excess = legal(values, self.choices.allowed(batch.seen["mask"])).logsumexp(-1) - taken
        losses = functional.huber_loss(taken, targets, reduction="none") + self.tuned.penalty * excess
        self.descend(self.optimizer, losses.mean(1))
        self.target.follow(self.tuned.tau)
        self.note(value=targets.mean(1), penalty=excess.mean(1), largest_reward=largest(batch.reward))


class ContinuousCql(Sac):
    def learn(self, batch: Batch) -> None:
        targets = self.targets(batch, temperature=0.0)
        others, log_densities = self._proposals(batch)
        actions = torch.cat([batch.actions, others], 1)
        times = actions.shape[1] // targets.shape[1]
        seen = {key: torch.cat([it] * times, 1) for key, it in batch.seen.items()}
        values = self.critics(seen, actions).unflatten(-1, (times, -1))  # [members, critics, times, batch]
        taken, weighted = values[:, :, 0], values[:, :, 1:] - log_densities.view_as(values[:, :1, 1:])
        excess = (weighted.logsumexp(2) - math.log(times - 1) - taken).mean(1)
        losses = (taken - targets[:, None]).square().mean(1) + self.tuned.penalty * excess
        self.descend(self.optimizer, losses.mean(1))
        self.note(value=targets.mean(1), penalty=excess.mean(1), largest_reward=largest(batch.reward))
        self.improve(batch.seen)

    @torch.no_grad()
    def _proposals(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Actions to estimate the integral of exp Q by: the policy's here and ahead, and uniform ones."""
        samples = self.spec.members[0].penalty_samples  # type: ignore[attr-defined]
        outputs = torch.cat([self.actor(batch.seen), self.actor(batch.ahead)], 1)
        drawn, log_densities = squashed(outputs.repeat(1, samples, 1))
        uniform = torch.rand_like(batch.actions.repeat(1, samples, 1)) * 2 - 1
        flat = torch.full_like(uniform[..., 0], -uniform.shape[-1] * math.log(2))
        return torch.cat([drawn, uniform], 1), torch.cat([log_densities, flat], 1)
