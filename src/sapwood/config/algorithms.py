"""What a language-model algorithm is: its settings, what it needs, and the methods that the loops call.

Each algorithm is one file in `sapwood.training.algorithms`, listed in `LLM_ALGORITHMS`. The rest of Sapwood
asks an algorithm what it needs, and never which one it is.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from sapwood.config.algorithm_registry import AlgorithmRegistry, AlgorithmSettings
from sapwood.config.population import Range
from sapwood.config.section import FunctionRef
from sapwood.config.teacher import TeacherEndpointSettings
from sapwood.core.episodes import Trajectory
from sapwood.core.learning import Columns, EncodedRow, Example, GroupAdvantages, LossInput, LossOutput, Scorer

if TYPE_CHECKING:
    from torch import Tensor

Beta = Annotated[float, Field(ge=0, lt=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
RowFormat = Literal["demonstration", "preference", "unpaired_preference", "scored"]


@dataclass(frozen=True)
class ValueHeadSettings:
    """What the engine needs to know of the V and Q heads that an algorithm trains beside the policy."""

    beta: float
    """Sampling shifts the logits by this times Q - V."""
    polyak: float
    lr: float


@dataclass(frozen=True)
class ExternalRecipe:
    """An algorithm in the terms of verl and slime, which have their own implementation of it."""

    advantage_estimator: str
    scale_by_std: bool
    clip_low: float
    clip_high: float


class LLMAlgorithm(AlgorithmSettings):
    """The base class of language-model algorithms: the optimizer's settings, and what an algorithm needs."""

    needs_reward: ClassVar[bool] = False
    """Whether it learns from the rewards of rollouts."""
    needs_critic: ClassVar[bool] = False
    compares_groups: ClassVar[bool] = False
    """Whether an episode's baseline is its group, so that a zero-variance group gives no gradient."""

    lr: float | None = Field(default=None, ge=0)
    """The peak learning rate; null is 1e-4 for LoRA and 1e-5 for full fine-tuning."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls toward zero after the warm-up."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to its peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(default=0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm; null does not clip."""

    @property
    def needs_reference(self) -> bool:
        """Whether it needs a reference model, which has the weights that training began with."""
        return False

    @property
    def teacher_name(self) -> str | None:
        """The model to load whose log-probs are distilled, as the setting `teacher` names it."""
        return None if self.teacher_endpoint else dict(self).get("teacher")

    @property
    def teacher_endpoint(self) -> TeacherEndpointSettings | None:
        """The setting `teacher`, if that is a model behind an endpoint."""
        teacher = dict(self).get("teacher")
        return teacher if isinstance(teacher, TeacherEndpointSettings) else None

    @property
    def value_heads(self) -> ValueHeadSettings | None:
        """The settings of the value heads, if it trains any."""
        return None

    @property
    def external_recipe(self) -> ExternalRecipe | None:
        """How verl and slime are to run it, if they can."""
        return None

    @property
    @abstractmethod
    def sequences_per_task(self) -> int:
        """How many sequences one task adds to a batch."""

    def search_ranges(self) -> dict[str, Range]:
        """Return the range that population-based training searches by default, for each hyperparameter."""
        return {"lr": (1e-5, 1e-3)}


class RLAlgorithm(LLMAlgorithm):
    """The base class of the algorithms that learn from the model's own rollouts.

    A subclass defines `compute_advantages` and `policy_loss`, and its fields are its settings in the
    manifest. Sapwood adds the off-policy correction, the KL penalty and the entropy bonus.
    """

    needs_reward = True

    group_size: int = Field(default=8, ge=1, le=4096)
    """Episodes rolled out on each task."""
    normalize: Literal["tokens", "episodes", "constant"] = "tokens"
    """Loss aggregation: a mean over tokens, over episodes' means, or over episodes times `max_tokens`."""
    epochs: int = Field(default=1, ge=1, le=100)
    """Passes over each step's episodes."""
    minibatches: int = Field(default=1, ge=1, le=4096)
    """Updates in each pass, each on a share of the episodes."""
    mask_cut_off: bool = False
    """Mask truncated completions: leave out an episode in which a reply reached its token limit."""
    kl: float = Field(default=0, ge=0)
    """The coefficient of the KL penalty to the reference model, which has the initial weights."""
    entropy_bonus: float = Field(default=0, ge=0)
    """The coefficient of a bonus for the entropy of each sampled token's distribution."""
    correction: Literal["auto", "none", "truncate", "mask"] = "auto"
    """Importance sampling (IS) from sampler to learner; auto truncates if asynchronous or score centering."""
    truncate_at: float = Field(default=2.0, ge=1)
    """The cap on the importance weights under `correction: truncate` (truncated IS)."""
    mask_outside: tuple[UnitInterval, Annotated[float, Field(ge=1)]] = (0.5, 5.0)
    """The bounds on the importance weights outside which `correction: mask` drops a token (masked IS)."""
    score_centering: bool = False
    """In place of clipping, subtract from the score function (grad log p) its mean under the sampler."""
    top_logprobs: int = Field(default=8, ge=1, le=64)
    """How many of the sampler's likeliest tokens score centering takes that expectation over."""
    loss: FunctionRef | None = None
    """`file.py:name` of a function (LossInput) -> a loss for each token, in place of the algorithm's."""
    gamma: UnitInterval = 1.0
    """The discount of a reward for each turn that it lies ahead, or each token if GAE is over tokens."""

    def compute_advantages(self, groups: Sequence[Sequence[Trajectory]]) -> Sequence[GroupAdvantages]:
        """Compute the advantages of one role's episodes in a step.

        Args:
            groups: For each task, the episodes that were scored. A group may be empty.

        Returns:
            For each group and each of its episodes, one number, or a list with one for each turn.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_advantages.")

    @abstractmethod
    def policy_loss(self, batch: LossInput) -> LossOutput:
        """Compute a loss for each sampled token.

        Args:
            batch: The sampled tokens of some whole episodes.

        Returns:
            The losses, and any metrics, as tensors of shape [tokens].
        """

    def token_advantages(self, batch: LossInput) -> "Tensor":
        """Return the advantages [tokens] that the loss uses. Override it if they come from log-probs.

        Args:
            batch: The sampled tokens of some whole episodes.
        """
        return batch.advantages

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def sequences_per_task(self) -> int:
        return self.group_size

    @property
    def needs_flat_groups(self) -> bool:
        """Whether a term of the loss learns from flat (zero-variance) groups, whose advantages are 0."""
        has_other_signal = self.needs_critic or not self.needs_reward
        return bool(has_other_signal or self.kl or self.entropy_bonus or self.loss)

    @property
    def keeps_flat_groups(self) -> bool:
        """Whether such a group goes through the forward and backward pass."""
        return self.needs_flat_groups

    @property
    def resample_rounds(self) -> int:
        """Dynamic sampling: how many times in a step such groups may be replaced by groups on other tasks."""
        return 0

    @property
    def sampler_top_logprobs(self) -> int:
        """How many of its likeliest tokens the sampler must report for each one that it samples."""
        return self.top_logprobs if self.score_centering else 0

    def search_ranges(self) -> dict[str, Range]:
        ranges = super().search_ranges()
        if not self.teacher_endpoint:
            ranges["temperature"] = (0.7, 1.3)
        if self.kl:
            ranges["kl"] = (self.kl / 10, self.kl * 10)
        clip = getattr(self, "clip_high", 0)
        if clip and self.epochs * self.minibatches > 1:  # no clip acts in a step's first update
            ranges["clip_high"] = (clip / 2, clip * 2)
        return ranges

    @field_validator("loss", "estimator", check_fields=False)
    @classmethod
    def _check_function(cls, value: Any) -> Any:
        if not (isinstance(value, str | None) or callable(value)):
            raise ValueError(f'expected "file.py:name" or a function, got {value!r:.60}')
        return value

    @model_validator(mode="after")
    def _check_one_loss(self) -> Self:
        if self.loss and self.score_centering:
            raise ValueError("loss and score_centering both replace the algorithm's loss. Keep one.")
        return self


class ActorCriticAlgorithm(RLAlgorithm):
    """The base class of the algorithms whose advantages come from a critic that is trained alongside."""

    needs_critic = True

    critic_lr: float | None = Field(default=None, ge=0)
    """The critic's peak learning rate; null is `lr`."""

    @abstractmethod
    def add_advantages(self, examples: Sequence[Example], values: Sequence[Sequence[float]]) -> list[Example]:
        """Give a step's examples their advantages, and the columns that `value_loss` reads.

        Each has the column `rewards`. `values` has the critic's value before each sampled token.
        """

    @abstractmethod
    def value_loss(self, batch: LossInput) -> LossOutput:
        """Compute the critic's loss for each token. Its values are in `batch.logprobs`."""


class SupervisedAlgorithm(LLMAlgorithm):
    """The base class of the algorithms that learn from a dataset's rows, without rollouts.

    A subclass defines `compute_loss`, and `compute_columns` if the loss reads more than log-probs. Its fields
    are its settings in the manifest.
    """

    row_format: ClassVar[RowFormat] = "demonstration"
    """What a row of the dataset holds."""
    mean_over: ClassVar[Literal["tokens", "rows"]] = "tokens"
    """Whether the loss and the metrics are a mean over all tokens, or over the rows' own means."""

    skip_long_rows: bool = False
    """Leave out and count rows that are longer than the context, which are otherwise an error."""

    async def compute_columns(
        self, rows: Sequence[EncodedRow], policy: Scorer, reference: Scorer
    ) -> Sequence[Columns]:
        """Compute what the loss needs besides log-probs, with the whole batch in view and no gradient.

        Args:
            rows: The batch's rows, of which there is at least one.
            policy: Computes log-probs under the weights that are being trained.
            reference: Computes log-probs under the reference model, if `needs_reference` is true.

        Returns:
            For each row, its `LossInput.columns`: one number, or one for each trained token.
        """
        return [{} for _ in rows]

    @abstractmethod
    def compute_loss(self, batch: LossInput) -> LossOutput:
        """Compute a loss for each trained token.

        Args:
            batch: The trained tokens of some whole rows.

        Returns:
            The losses, and any metrics, as tensors of shape [tokens].
        """

    def for_evaluation(self) -> Self:
        """Return the algorithm whose loss is measured on held-out rows, which may leave a term out."""
        return self

    def loss_settings(self) -> dict[str, Any]:
        """Return the settings on which the held-out loss depends: by default, all that the subclass adds."""
        settings = dict(self.for_evaluation())
        return {key: value for key, value in settings.items() if key not in SupervisedAlgorithm.model_fields}

    @property
    def sequences_per_task(self) -> int:
        return 2 if self.row_format == "preference" else 1


LLM_ALGORITHMS = AlgorithmRegistry(
    LLMAlgorithm,
    {
        "grpo": "sapwood.training.algorithms.grpo:GRPO",
        "cispo": "sapwood.training.algorithms.cispo:CISPO",
        "gspo": "sapwood.training.algorithms.gspo:GSPO",
        "rloo": "sapwood.training.algorithms.rloo:RLOO",
        "gigpo": "sapwood.training.algorithms.gigpo:GiGPO",
        "llm_reinforce": "sapwood.training.algorithms.reinforce:LLMReinforce",
        "llm_ppo": "sapwood.training.algorithms.ppo:LLMPPO",
        "distill": "sapwood.training.algorithms.distill:Distillation",
        "sft": "sapwood.training.algorithms.sft:SFT",
        "dpo": "sapwood.training.algorithms.dpo:DPO",
        "kto": "sapwood.training.algorithms.kto:KTO",
        "ilql": "sapwood.training.algorithms.ilql:ILQL",
    },
)
AnyAlgorithm = Annotated[SerializeAsAny[LLMAlgorithm], LLM_ALGORITHMS.validator()]
