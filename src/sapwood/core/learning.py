"""The `Learner` protocol and its records: token trees go in, gradients and new weights come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sapwood.core.episodes import Trace

if TYPE_CHECKING:
    from torch import Tensor

GroupAdvantages = Sequence[float | Sequence[float]]
"""For each episode of a group, one advantage, or one for each turn. One without a call has one turn."""
Columns = Mapping[str, float | Sequence[float]]
"""Extra inputs of a loss for one example, by name: one value, or one for each token."""


class Scorer(Protocol):
    """A forward pass without gradients. To "score" tokens is to compute their log-probs."""

    async def __call__(self, traces: Sequence[Trace]) -> list[list[float]]:
        """Return, for each of `traces`, the log-prob of each of its sampled tokens."""


@dataclass(frozen=True)
class EncodedRow:
    """A dataset's row as tokens. Its trained tokens are the trace's `sampled` ones.

    Attributes:
        trace: The row's tokens. A preference pair is one tree, so that its prompt is computed once.
        replies: The trained nodes of the row's reply, or those of the chosen and of the rejected one.
        reward: A scored row's reward, or an unpaired preference's label: 1 if desirable, and 0 if not.
        context: The model's maximum sequence length.
    """

    trace: Trace
    replies: Sequence[Set[int]]
    reward: float
    context: int

    def with_reply_of(self, other: EncodedRow) -> Trace:
        """Join this row's prompt to another row's reply, which is cut where the context ends.

        Args:
            other: The row whose reply is taken.
        """
        prompt = path_to(self.trace, self.trace.parents[self.trace.sampled[0]])
        path = path_to(other.trace, max(other.replies[0]))
        start = next(position for position, node in enumerate(path) if node in other.replies[0])
        reply = path[start : start + self.context - len(prompt)]
        tokens = (
            *(self.trace.tokens[node] for node in prompt),
            *(other.trace.tokens[node] for node in reply),
        )
        sampled = tuple(len(prompt) + offset for offset, node in enumerate(reply) if node in other.replies[0])
        present = set(tokens)
        images = dict.fromkeys(
            image for image in (*self.trace.images, *other.trace.images) if present.intersection(image.ids)
        )
        parents = tuple(range(-1, len(tokens) - 1))
        return Trace(tokens, parents, sampled, (0.0,) * len(sampled), images=tuple(images))


def path_to(trace: Trace, node: int) -> list[int]:
    """List a token tree's nodes from the root down to `node`."""
    path = []
    while node >= 0:
        path.append(node)
        node = trace.parents[node]
    return path[::-1]


@dataclass(frozen=True)
class Example:
    """An episode to train on. Each of its sampled tokens' losses is multiplied by `weight`."""

    trace: Trace
    """The episode's token tree: its prompt and response tokens, with shared prefixes stored once."""
    advantage: float | Sequence[float] = 1.0
    """One advantage for the episode, or one for each sampled token."""
    weight: float | Sequence[float] = 1.0
    """The loss weight, usually 1 / the loss's denominator: one for the episode, or one for each token."""
    columns: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Extra per-token inputs of the loss, such as reference log-probs. A call's examples share their keys."""

    def with_columns(self, **columns: Sequence[float]) -> Example:
        """Return a copy that has these columns too.

        Args:
            **columns: Values by name, with one for each sampled token.
        """
        return replace(self, columns={**self.columns, **columns})


@dataclass(frozen=True)
class ValueHeadOutputs:
    """The outputs of ILQL's value heads at each sampled token."""

    v: Tensor
    """[tokens]: the value of the state before it."""
    target_q: Tensor
    """[tokens]: the minimum of its two target Qs."""
    q: Tensor
    """[tokens, 2]: its twin Qs."""
    q_logprobs: Tensor
    """[tokens, 2]: their log-softmax over the vocabulary."""


@dataclass(frozen=True)
class LossInput:
    """What a loss function reads about the sampled tokens of some whole episodes. Tensors are [tokens]."""

    logprobs: Tensor
    """The log-probs under the current weights, which carry the gradient."""
    sampler_logprobs: Tensor
    """The log-probs that the sampler reported when it generated the tokens."""
    advantages: Tensor
    """Each token's advantage."""
    episodes: Tensor
    """Sequence ids: which of these episodes a token belongs to, counting from 0."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """Extra per-token inputs, such as `reference_logprobs`, from the examples' `columns`."""
    entropy: Tensor | None = None
    """The entropy of the distribution that each token was drawn from, if it was asked for."""
    top_logprobs: Tensor | None = None
    """[tokens, k]: the current log-probs of the sampler's top-k tokens, if the traces recorded those."""
    sampler_top_logprobs: Tensor | None = None
    """[tokens, k]: the sampler's log-probs of the same tokens, padded with -inf."""
    values: ValueHeadOutputs | None = None
    """Set only by a learner with value heads."""

    @property
    def old_logprobs(self) -> Tensor:
        """The log-probs under the old policy, which has the weights that the step began with.

        Only a step's later updates need them as a column.
        """
        return self.columns.get("old_logprobs", self.logprobs.detach())

    @property
    def ratio(self) -> Tensor:
        """The importance ratio to the old policy, which has the weights that the step began with.

        In a step's first update it is 1, with the gradient of the log-prob.
        """
        return (self.logprobs - self.old_logprobs).exp()

    def episode_sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over each episode or row, and give each token its own episode's sum.

        Args:
            values: One value for each token, [tokens].

        Returns:
            The sums, [tokens].
        """
        return values.new_zeros(len(values)).index_add(0, self.episodes, values)[self.episodes]


@dataclass(frozen=True)
class LossOutput:
    """A loss for each token, and metrics to average over the step's tokens. All are [tokens]."""

    losses: Tensor
    """Each token's loss. The learner multiplies it by the token's weight, and sums."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """Values to log, by name."""


LossFunction = Callable[[LossInput], LossOutput]


@dataclass(frozen=True)
class Accumulated:
    """The output of a forward-backward pass: the weighted loss, the metrics' means, and the work done."""

    loss: float
    metrics: Mapping[str, float]
    tokens_computed: int


@dataclass(frozen=True)
class AdamStep:
    """The hyperparameters of one AdamW optimizer step."""

    lr: float
    """The learning rate."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay rates of the first and second moments."""
    eps: float = 1e-8
    """The term that is added to the denominator for numerical stability."""
    weight_decay: float = 0.0
    """The decoupled weight decay."""
    max_grad_norm: float | None = None
    """The norm that the gradient is clipped to. None does not clip."""
    head_lr: float = 0.0
    """The learning rate of a learner's value heads."""


class Learner(Protocol):
    """Weights that can be trained: the forward and backward pass, the optimizer step and the weight sync."""

    async def score(self, traces: Sequence[Trace], temperature: float = 1.0) -> list[list[float]]:
        """Run a forward pass without gradients, and return the log-probs of each trace's sampled tokens."""

    async def accumulate(
        self,
        examples: Sequence[Example],
        loss: LossFunction,
        temperature: float = 1.0,
        *,
        entropy: bool = False,
    ) -> Accumulated:
        """Run forward and backward, and accumulate the gradient of the weighted sum of token losses.

        Other libraries call this `forward_backward`.
        """

    async def measure(self, examples: Sequence[Example], loss: LossFunction) -> Accumulated:
        """Compute the evaluation loss: what `accumulate` would report, without gradients."""

    async def step(self, adam: AdamStep) -> float:
        """Take an optimizer step, clear the gradient and return its norm.

        A gradient that is not finite is not applied.
        """

    async def publish(self, version: int) -> None:
        """Snapshot the present weights under this version number, for a sampler that shares the model."""

    async def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state."""

    async def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""


class LearnerGroup(Protocol):
    """A run's models: a learner for each trained adapter, and any references, critics and teacher."""

    @property
    def learners(self) -> Mapping[str, Learner]:
        """The learner of each adapter that is trained, by the name that it is published under."""

    def learner_for_role(self, role: str) -> str | None:
        """Return the name of the role's learner, or None if the role is frozen."""

    def reference(self, name: str) -> Learner:
        """Return the reference model: the weights that a learner began with.

        It exists if the algorithm needs it.
        """

    def critic(self, name: str) -> Learner:
        """Return a learner's critic, whose `score` gives state values in place of log-probs."""

    def teacher(self) -> Learner:
        """Return the teacher of a distillation."""

    async def free_kv_cache(self) -> None:
        """Free the memory that sampling holds, unless a request is running."""

    async def save(self, folder: Path) -> None:
        """Write all that a run needs to resume."""

    async def load(self, folder: Path) -> None:
        """Restore the trained weights and the optimizers that a group like this one has saved."""

    @property
    def adapter_name_map(self) -> Mapping[str | None, str]:
        """A map from adapter names to those that the sampler knows a population member's adapters by."""

    async def sibling(self, number: int, checkpoint: Path | None) -> LearnerGroup:
        """Create another group on the same base model and sampler, from a checkpoint if one is given."""
