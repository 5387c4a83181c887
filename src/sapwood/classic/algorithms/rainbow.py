"""Rainbow: Hessel et al. 2018, https://arxiv.org/abs/1710.02298."""

from functools import partial
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from sapwood.classic.algorithms.base import AlgorithmSpec, as_rows
from sapwood.classic.algorithms.off_policy import OffPolicyAlgorithm
from sapwood.classic.buffers.sampling import ReplayBatch
from sapwood.classic.envs.observations import Obs
from sapwood.classic.envs.spaces import Array, Rng
from sapwood.classic.networks.encoders import TensorObs
from sapwood.classic.networks.flat_actions import FlatDiscreteActions
from sapwood.classic.networks.layers import NoisyLinear
from sapwood.classic.networks.network import Network
from sapwood.classic.networks.optimizer import TargetNetwork
from sapwood.config.classic_algorithms import OffPolicySettings

_HEAD_WIDTH = 128
_SUPPORT_SETTINGS = ("atoms", "lowest_value", "highest_value")


class RainbowSettings(OffPolicySettings):
    """The hyperparameters of Rainbow."""

    action_spaces = "discrete"
    default_hidden = (128,)
    untunable_settings = (*OffPolicySettings.untunable_settings, *_SUPPORT_SETTINGS, "noise")
    fixed_on_resume = (*OffPolicySettings.fixed_on_resume, *_SUPPORT_SETTINGS)

    name: str = "rainbow"
    schedule: Literal["constant", "linear"] = "linear"
    normalize_rewards: bool = True
    updates_per_step: float = Field(default=0.25, gt=0, le=1000)
    n_step: int = Field(default=3, ge=1, le=100)
    tau: float = Field(default=0.02, gt=0, le=1)
    prioritized: bool = True
    atoms: int = Field(default=51, ge=2, le=1001)
    """The number of atoms: evenly spaced returns that a value is a distribution over."""
    lowest_value: float = -10.0
    """The first atom, V_min. The default suits normalised rewards."""
    highest_value: float = 10.0
    """The last atom, V_max."""
    noise: float = Field(default=0.5, ge=0)
    """The noisy layers' initial standard deviation, times the square root of their inputs: sigma_0."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.lowest_value >= self.highest_value:
            raise ValueError("lowest_value must be below highest_value.")
        return self


class NoisyHead(nn.Module):
    """Two noisy layers, whose noise takes the place of epsilon-greedy exploration."""

    def __init__(self, members: int, inputs: int, outputs: int, noise: float) -> None:
        super().__init__()
        self.first = NoisyLinear(members, inputs, _HEAD_WIDTH, noise)
        self.last = NoisyLinear(members, _HEAD_WIDTH, outputs, noise)

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        outputs: Tensor = self.last(self.first(x, noisy).relu(), noisy)
        return outputs


class Rainbow(OffPolicyAlgorithm[RainbowSettings]):
    """Double, dueling, distributional (C51) and noisy DQN, on prioritized n-step replay."""

    Settings = RainbowSettings
    shared_state_keys = ("atoms",)
    atoms: Tensor

    def __init__(self, spec: AlgorithmSpec[RainbowSettings]) -> None:
        super().__init__(spec)
        settings = self.settings
        self.flat_actions = FlatDiscreteActions(self.team.action_codec)
        atoms = torch.linspace(settings.lowest_value, settings.highest_value, settings.atoms)
        # Once transformers has loaded a model in this process, linspace may ignore the default device.
        self.register_buffer("atoms", atoms.to(spec.device))
        outputs = (1 + self.flat_actions.count) * settings.atoms
        self.q_network = self.make_network(outputs, head=partial(NoisyHead, noise=settings.noise))
        self.optimizer = self.make_optimizer(self.q_network)
        self.target = TargetNetwork(self.q_network, self.optimizer)

    @torch.no_grad()
    def act(self, obs: Obs, rng: Rng | None) -> Array:
        q_values = self.q_values(self.obs_to_tensors(obs), noisy=rng is not None)
        return self.flat_actions.greedy(as_rows(q_values), obs)

    def logits(self, network: Network, obs: TensorObs, noisy: bool, actions: Tensor | None = None) -> Tensor:
        """Compute the logits of the return distributions, [members, batch, actions, atoms].

        Given the indices of `actions`, [members, batch, 1], compute only theirs: [members, batch, atoms].
        """
        outputs: Tensor = network.head(network.features(obs), noisy).unflatten(-1, (-1, len(self.atoms)))
        value, advantages = outputs.tensor_split([1], -2)
        baseline = value - advantages.mean(-2, keepdim=True)
        if actions is None:
            return advantages + baseline
        return (advantages.gather(-2, actions[..., None].expand_as(baseline)) + baseline).squeeze(-2)

    def q_values(self, obs: TensorObs, noisy: bool) -> Tensor:
        """Compute the means of the return distributions, [members, batch, actions]."""
        return self.logits(self.q_network, obs, noisy).softmax(-1) @ self.atoms

    @torch.no_grad()
    def td_targets(self, batch: ReplayBatch) -> Tensor:
        """Compute the target distributions, [members, batch, atoms]."""
        scores = self.flat_actions.mask_illegal(self.q_values(batch.next_obs, noisy=True), batch.next_obs)
        next_actions = scores.argmax(-1, keepdim=True)
        next_logits = self.logits(self.target.network, batch.next_obs, noisy=True, actions=next_actions)
        returns = batch.rewards[..., None] + batch.discounts[..., None] * self.atoms
        return project_distribution(next_logits.softmax(-1), returns, self.atoms)

    def update(self, batch: ReplayBatch) -> None:
        targets = self.td_targets(batch)
        actions = self.flat_actions.index(batch.actions)
        log_probs = self.logits(self.q_network, batch.obs, noisy=True, actions=actions).log_softmax(-1)
        kl = (torch.xlogy(targets, targets) - targets * log_probs).sum(-1)
        batch.update_priorities(kl)
        loss = batch.mean(kl)

        self.optimizer.zero_grad()
        loss.sum().backward()
        grad_norm = self.optimizer_step(self.optimizer)
        self.target.polyak_update(self.hyperparameters.tau)

        self.metrics.add(loss=loss, grad_norm=grad_norm, value=(targets @ self.atoms).mean(1))


def project_distribution(probs: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Split each return's probability between the two atoms around it. probs, returns: [..., atoms]."""
    last = len(atoms) - 1
    position = ((returns - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    lower = position.long().clamp(max=last - 1)
    to_upper = probs * (position - lower)
    projected = torch.zeros_like(probs).scatter_add_(-1, lower, probs - to_upper)
    return projected.scatter_add_(-1, lower + 1, to_upper)
