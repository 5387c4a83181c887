"""The learner seam: token trees in, gradients and new weights out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sapwood.contracts.episodes import Trace

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Example:
    """An episode to train on. Each of its sampled tokens' losses is multiplied by `weight`."""

    trace: Trace
    advantage: float | Sequence[float] = 1.0
    weight: float | Sequence[float] = 1.0
    """Both are one value, or one for each sampled token."""
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """More for the loss to read, with a value for each sampled token. Examples of one call have the same."""


@dataclass(frozen=True)
class Values:
    """What ILQL's heads make of each sampled token."""

    v: Tensor
    """[tokens]: the value of the state before it."""
    target_q: Tensor
    """[tokens]: the lesser of its two target Qs."""
    q: Tensor
    q_logprobs: Tensor
    """Both are [tokens, 2]: its twin Qs, and their log-softmax over the vocabulary."""


@dataclass(frozen=True)
class LossInput:
    """The sampled tokens of some whole episodes. Tensors are [tokens]."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    episodes: Tensor
    """Which of these episodes a token belongs to, counting from 0."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    entropy: Tensor | None = None
    """Of the distribution that each token was drawn from, if it was asked for."""
    top_logprobs: Tensor | None = None
    sampler_top_logprobs: Tensor | None = None
    """These two are [tokens, k], for the traces' `tops` if they have any. The sampler's fill up with -inf."""
    values: Values | None = None
    """From a learner with value heads."""

    @property
    def old_logprobs(self) -> Tensor:
        """Under the weights that the step began with. Only a later update needs them as a column."""
        return self.columns.get("old_logprobs", self.logprobs.detach())


@dataclass(frozen=True)
class LossOutput:
    """A loss for each token, and metrics to average over the step's tokens. All are [tokens]."""

    losses: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


Loss = Callable[[LossInput], LossOutput]


@dataclass(frozen=True)
class Accumulated:
    loss: float
    metrics: Mapping[str, float]
    tokens_computed: int


@dataclass(frozen=True)
class AdamStep:
    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    head_lr: float = 0.0
    """In place of `lr`, for a learner's value heads."""


class Learner(Protocol):
    async def score(self, traces: Sequence[Trace], temperature: float = 1.0) -> list[list[float]]:
        """The log-probs of each trace's sampled tokens, without gradients."""

    async def accumulate(
        self, examples: Sequence[Example], loss: Loss, temperature: float = 1.0, *, entropy: bool = False
    ) -> Accumulated:
        """Adds the gradient of the weighted sum of the token losses to what is there."""

    async def measure(self, examples: Sequence[Example], loss: Loss) -> Accumulated:
        """What `accumulate` would report, without gradients."""

    async def step(self, adam: AdamStep) -> float:
        """Applies and clears the gradient, and returns its norm. One that is not finite is not applied."""

    async def publish(self, version: int) -> None:
        """Gives the sampler the present weights."""

    async def save(self, folder: Path) -> None:
        """Writes the weights and the optimizer's state."""

    async def load(self, folder: Path) -> None:
        """Restores what `save` wrote."""


class Team(Protocol):
    """The weights that a run's roles play with."""

    @property
    def learners(self) -> Mapping[str, Learner]:
        """One for each adapter that is trained, by the name that it is published under."""

    def trained_as(self, role: str) -> str | None:
        """The name of the role's learner, or None if the role is frozen."""

    def reference(self, name: str) -> Learner:
        """Scores under the weights that a learner began with. Only if the algorithm `needs_reference`."""

    def critic(self, name: str) -> Learner:
        """For PPO. In place of a token's log-prob, it gives the value of the state before that token."""

    def teacher(self) -> Learner:
        """Scores under the model that is distilled."""

    async def rest(self) -> None:
        """Frees the memory that sampling holds, unless a request is running."""

    async def save(self, folder: Path) -> None:
        """Writes all that a run needs to go on."""

    async def load(self, folder: Path) -> None:
        """Takes the trained weights and the optimizers that a team like it has saved."""

    @property
    def aliases(self) -> Mapping[str | None, str]:
        """The names that the sampler knows its learners by, where those are others."""

    async def sibling(self, number: int, checkpoint: Path | None) -> Team:
        """Another on the same model and sampler: as this one began, or as a checkpoint has it."""
