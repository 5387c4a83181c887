"""Neural contextual bandits.

NeuralUCB: Zhou et al. 2020, https://arxiv.org/abs/1911.04462.
Neural Thompson sampling: Zhang et al. 2021, https://arxiv.org/abs/2010.00827.

Uncertainty comes from the gradient of the last layer alone. That is the layer's input, in the weights of the
arm that was pulled, so each arm has a small covariance matrix of its own, which is kept in full.
"""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from sapwood.classic.algorithms.base import AlgorithmSpec, as_rows
from sapwood.classic.algorithms.off_policy import OffPolicyAlgorithm
from sapwood.classic.buffers.sampling import ReplayBatch
from sapwood.classic.envs.observations import Obs
from sapwood.classic.envs.spaces import Array, Rng
from sapwood.classic.envs.vec_env import Transition
from sapwood.classic.networks.flat_actions import FlatDiscreteActions
from sapwood.config.classic_algorithms import ReplayBufferSettings
from sapwood.config.population import Range


class NeuralUCBSettings(ReplayBufferSettings):
    """The hyperparameters of NeuralUCB."""

    action_spaces = "discrete"
    max_flat_actions = 4096
    default_hidden = (64,)
    accepts_table = True
    untunable_settings = (*ReplayBufferSettings.untunable_settings, "ridge")
    fixed_on_resume = (*ReplayBufferSettings.fixed_on_resume, "ridge")
    gamma: ClassVar[float] = 0.0
    n_step: ClassVar[int] = 1

    name: str = "neural_ucb"
    lr: float = Field(default=3e-3, ge=0)
    schedule: Literal["constant", "linear"] = "linear"
    batch_size: int = Field(default=64, ge=1, le=1_000_000)
    normalize_observations: bool = True
    learning_starts: int = Field(default=32, ge=0)
    exploration: float = Field(default=0.5, ge=0)
    """The scale of an arm's exploration bonus, in units of reward."""
    ridge: float = Field(default=1.0, gt=0)
    """The prior precision of the last layer's weights, lambda. More makes untried arms less uncertain."""

    def search_ranges(self) -> dict[str, Range]:
        return super().search_ranges() | {"exploration": (0.05, 2.0)}


class NeuralUCB(OffPolicyAlgorithm[NeuralUCBSettings]):
    """A regression of each arm's reward, which pulls the arm with the highest upper confidence bound."""

    Settings = NeuralUCBSettings
    covariance: Tensor
    """[members, arms, features, features]. In float64, since it is only ever subtracted from.

    It stays on the CPU: MPS has no float64, and its updates are too small for any GPU.
    """

    def __init__(self, spec: AlgorithmSpec[NeuralUCBSettings]) -> None:
        super().__init__(spec)
        self.flat_actions = FlatDiscreteActions(self.team.action_codec)
        self.network = self.make_network(self.flat_actions.count)
        self.network.has_fixed_width = True  # that of the covariance
        self.optimizer = self.make_optimizer(self.network)
        prior = (
            torch.eye(self.network.trunk.width + 1, dtype=torch.float64, device="cpu") / self.settings.ridge
        )
        self.register_buffer("covariance", prior.repeat(self.num_members, self.flat_actions.count, 1, 1))

    @torch.no_grad()
    def act(self, obs: Obs, rng: Rng | None) -> Array:
        features = self.network.features(self.obs_to_tensors(obs))
        scores = self.network.head(features)
        if rng:
            scores += self.exploration_bonus(features)
        return self.flat_actions.greedy(as_rows(scores), obs)

    def exploration_bonus(self, features: Tensor) -> Tensor:
        """Compute what is added to each arm's predicted reward, [members, slots, arms]."""
        return self.hyperparameters.exploration[..., None] * self.uncertainty(features)

    def uncertainty(self, features: Tensor) -> Tensor:
        """Compute each arm's standard deviation, [members, slots, arms], from the last layer's inputs."""
        rows = _with_bias(features)[:, None]
        variance = ((rows @ self.covariance) * rows).sum(-1)
        return variance.clamp(min=0).sqrt().transpose(1, 2).float().to(features.device)

    def store_and_train(self, transitions: Mapping[str, Transition]) -> None:
        self._update_covariance(transitions[self.spec.name])
        super().store_and_train(transitions)

    def update(self, batch: ReplayBatch) -> None:
        predicted = self.network(batch.obs).gather(-1, self.flat_actions.index(batch.actions)).squeeze(-1)
        loss = batch.mean((predicted - batch.rewards).square())

        self.optimizer.zero_grad()
        loss.sum().backward()
        self.metrics.add(loss=loss, grad_norm=self.optimizer_step(self.optimizer))

    @torch.no_grad()
    def _update_covariance(self, transition: Transition) -> None:
        """Apply the Sherman-Morrison formula to the covariance of each slot's arm, one slot at a time."""
        rows = _with_bias(self.network.features(self.obs_to_tensors(transition.before.obs)))
        rows *= self.to_tensor(transition.before.acting)[..., None].cpu()
        arms = self.flat_actions.index(self.to_tensor(transition.actions)).squeeze(-1).cpu()
        members = range(self.num_members)
        for row, arm in zip(rows[..., None].unbind(1), arms.unbind(1), strict=True):
            shift = self.covariance[members, arm] @ row
            self.covariance[members, arm] -= shift @ shift.mT / (1 + row.mT @ shift)


class NeuralTSSettings(NeuralUCBSettings):
    """The hyperparameters of neural Thompson sampling."""

    name: str = "neural_ts"
    exploration: float = Field(default=0.25, ge=0)


class NeuralTS(NeuralUCB):
    """Neural Thompson sampling, which samples each arm's reward from a Gaussian around its prediction."""

    Settings = NeuralTSSettings

    def exploration_bonus(self, features: Tensor) -> Tensor:
        std = super().exploration_bonus(features)
        return std * torch.randn_like(std)


def _with_bias(features: Tensor) -> Tensor:
    return functional.pad(features, (0, 1), value=1).cpu().double()
