"""The `reward` section: the built-in reward functions, custom ones, and weighted sums of them."""

import re
from typing import Annotated, Any, Literal, Union

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, field_validator

from sapwood.config.registry import ExtensibleRegistry, NamedSection
from sapwood.config.sandbox import SandboxSettings
from sapwood.config.section import FunctionRef, Url
from sapwood.core.episodes import Split


class RewardTerm(NamedSection):
    """What rewards and environments share, since each is a term of an episode's reward."""

    name: Any
    split: Literal["train", "eval", "both"] | None = None
    """Count this reward only in training, or only on held-out tasks; null is both."""

    @property
    def splits(self) -> tuple[Split, ...]:
        """The splits in whose reward the term counts."""
        return ("train", "eval") if self.split is None or self.split == "both" else (self.split,)


class RewardSettings(RewardTerm):
    """The base class of reward settings: one term of a weighted sum."""

    name: Any
    """The reward function."""
    weight: float = 1.0
    """The reward's weight in the sum."""

    @property
    def needs_group(self) -> bool:
        """Whether the settings ask for a whole group's episodes at once."""
        return False

    @property
    def is_relative(self) -> bool:
        """Whether its values may only rank a group's episodes, so that their mean says nothing."""
        return self.needs_group and self.split != "both"


class CustomRewardSettings(RewardSettings):
    """Settings of a custom reward function."""

    name: FunctionRef = ""
    """`file.py:name` of a function."""
    group: bool = False
    """The function takes a whole group, as (task, results[, episodes]), and returns a reward for each."""

    @property
    def needs_group(self) -> bool:
        return self.group


class AnswerRewardSettings(RewardSettings):
    """Settings of a reward that first extracts an answer from the reply."""

    no_answer: float = 0.0
    """The reward if the reply holds no answer. A wrong answer gets 0, and a correct one 1."""


class GroundTruthRewardSettings(AnswerRewardSettings):
    """Settings of a reward that compares the extracted answer with the task's ground truth."""

    answer_field: str = Field(default="answer", min_length=1)
    """The task's field with the ground truth. Dots reach into objects, as in `reward_model.ground_truth`."""


class MathRewardSettings(GroundTruthRewardSettings):
    """Settings of the reward for a mathematically equivalent answer."""

    name: Literal["math"] = "math"


class ExactRewardSettings(GroundTruthRewardSettings):
    """Settings of the exact-match reward."""

    name: Literal["exact"] = "exact"
    normalize: bool = True
    """Ignore letter case, articles, and punctuation around words."""


class RegexRewardSettings(RewardSettings):
    """Settings of the reward for a reply that matches a regular expression."""

    name: Literal["regex"] = "regex"
    pattern: str
    """A Python regular expression. The reward is 1 if it is found in the reply or its reasoning."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this is no regular expression: {error}.") from None
        return pattern


class JsonSchemaRewardSettings(AnswerRewardSettings):
    """Settings of the reward for a reply that conforms to a JSON Schema."""

    name: Literal["json_schema"] = "json_schema"
    shape: dict[str, Any] | None = None
    """The JSON Schema that the reply must conform to; null takes each task's `schema` field."""


class CodeRewardSettings(AnswerRewardSettings):
    """Settings of the reward for code that passes the task's tests."""

    name: Literal["code"] = "code"
    timeout: float = Field(default=10, gt=0, le=3600)
    """Seconds for each set of a task's assertions, or each input. Waiting for a CPU does not count."""
    sandbox: SandboxSettings = SandboxSettings()
    """The sandbox in which the code runs."""


class SqlRewardSettings(GroundTruthRewardSettings):
    """Settings of the reward for a SQL query that returns the same result as the reference query."""

    name: Literal["sql"] = "sql"
    databases: str | None = None
    """A folder with each `db_id`'s database, like Spider's `database`; null uses the generated ones."""
    timeout: float = Field(default=5, gt=0, le=3600)
    """Seconds of CPU time for each query."""


class JudgeRewardSettings(RewardSettings):
    """Settings of the LLM-as-a-judge reward."""

    name: Literal["judge"] = "judge"
    rubric: str = Field(min_length=1)
    """The rubric by which the LLM judge scores a reply."""
    model: str = Field(min_length=1)
    """The judge model's name at its endpoint."""
    base_url: Url
    """An OpenAI-compatible endpoint with structured output, or for `pairwise` with log-probs."""
    api_key_env: str | None = None
    """The environment variable that holds the endpoint's key; null sends `OPENAI_API_KEY` to OpenAI alone."""
    method: Literal["pointwise", "listwise", "pairwise"] = "pointwise"
    """In training, show the judge each reply alone, a group's replies side by side, or pairs of them."""

    @property
    def needs_group(self) -> bool:
        return self.method != "pointwise"

    @property
    def is_relative(self) -> bool:
        return self.method == "pairwise"


REWARDS = ExtensibleRegistry(
    "reward",
    [
        MathRewardSettings,
        ExactRewardSettings,
        RegexRewardSettings,
        JsonSchemaRewardSettings,
        CodeRewardSettings,
        SqlRewardSettings,
        JudgeRewardSettings,
    ],
    CustomRewardSettings,
)


def validate_reward(value: Any) -> RewardSettings:
    """Validate one reward, given as a name, a function or a section."""
    term: RewardSettings = REWARDS.validate(value)
    return term


_SUM = TypeAdapter(list[Annotated[Any, BeforeValidator(validate_reward)]])


def _read_reward(value: Any) -> Any:
    """Validate the `reward` setting. A custom function with no other setting stays as it was given."""
    if value is None:
        return None
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("a sum needs at least one reward.")
        return _SUM.validate_python(value)
    term = validate_reward(value)
    return term.name if dict(term) == dict(CustomRewardSettings(name=term.name)) else term


def reward_terms(reward: Any, split: Split | None = None) -> list[RewardSettings]:
    """Return the terms of a validated `reward` setting: all, or those that count in a split."""
    terms = reward if isinstance(reward, list) else [] if reward is None else [validate_reward(reward)]
    return [term for term in terms if split is None or split in term.splits]


def held_out_reward(reward: Any) -> Any:
    """Return the `reward` setting that scores held-out tasks as this one does, and does no more."""
    terms = [
        term.model_copy(update={"split": None} | ({"method": "pointwise"} if term.name == "judge" else {}))
        for term in reward_terms(reward, "eval")
    ]
    return _read_reward(terms[0]) if len(terms) == 1 else terms or None


_ONE_TERM: Any = Union[*REWARDS.classes.values(), CustomRewardSettings, FunctionRef]
AnyReward = Annotated[
    RewardSettings | list[RewardSettings] | FunctionRef | None,
    PlainValidator(_read_reward, json_schema_input_type=_ONE_TERM | list[_ONE_TERM] | None),
]
