"""Deep Q-learning (Mnih et al. 2015), double and dueling."""

import torch
from torch import Tensor
from torch.nn import functional

from sapwood.classic.agent import Agent, Spec
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, Chance
from sapwood.classic.experience import Batch
from sapwood.classic.networks.choices import Choices
from sapwood.classic.networks.distributions import legal
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.networks.network import Network
from sapwood.classic.networks.weights import Adam, Target
from sapwood.classic.vitals import largest
from sapwood.manifest import classic_algorithms as settings


class Dqn(Agent[settings.Dqn]):
    def __init__(self, spec: Spec[settings.Dqn]) -> None:
        super().__init__(spec)
        self.choices = Choices(self.team.actions)
        outputs = self.choices.count + self.settings.dueling
        self.network = Network(self.members, self.team.observations, spec.network, outputs)
        self.optimizer = Adam(self.network, self.members)
        self.target = Target(self.network, self.optimizer)

    def values(self, network: Network, seen: Inputs) -> Tensor:
        """[members, batch, choices]."""
        outputs: Tensor = network(seen)
        if not self.settings.dueling:
            return outputs
        value, gains = outputs.tensor_split([1], -1)
        return gains + (value - gains.mean(-1, keepdim=True))

    def best(self, seen: Inputs) -> Tensor:
        """[members, batch, 1]. A state's own value is the same for every action, and can be left out."""
        gains = self.network(seen)[..., -self.choices.count :]
        return legal(gains, self.choices.allowed(seen["mask"])).argmax(-1, keepdim=True)

    def decide(self, seen: Seen, chance: Chance | None, unexplored: float = 0.0) -> Array:
        actions = self.choices.best(self.outputs(self.network, seen)[:, -self.choices.count :], seen)
        if not chance:
            return actions
        epsilon = self.each_lanes("epsilon_end", len(actions)) * (1 - unexplored) + unexplored
        return self.team.actions.strayed(actions, seen, epsilon, chance)

    def venture(self, seen: Seen) -> Array:
        share = self.settings.exploration_share
        return self.decide(seen, self.chance, max(1 - self.progress / share, 0) if share else 0)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        values = self.values(self.target.network, batch.ahead)
        if self.settings.double:
            ahead = values.gather(-1, self.best(batch.ahead))[..., 0]
        else:
            ahead = legal(values, self.choices.allowed(batch.ahead["mask"])).amax(-1)
        return torch.addcmul(batch.reward, batch.discount, ahead)

    def learn(self, batch: Batch) -> None:
        targets = self.targets(batch)
        taken = self.values(self.network, batch.seen).gather(-1, self.choices.index(batch.actions))[..., 0]
        losses = functional.huber_loss(taken, targets, reduction="none")
        self.descend(self.optimizer, batch.mean(losses, taken.detach() - targets))
        self.target.follow(self.tuned.tau)
        self.note(value=targets.mean(1), largest_reward=largest(batch.reward))
