"""The base class of the built-in rewards, and the functions that read a task's ground truth."""

import datetime
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Generic, TypeVar

from sapwood.config.rewards import AnswerRewardSettings, GroundTruthRewardSettings, RewardSettings
from sapwood.core.episodes import Episode, Reward, Task
from sapwood.core.errors import UnscoredError
from sapwood.data.formats.field_paths import MissingFieldError, value_at
from sapwood.data.formats.values import RowFormatError, parse_if_encoded
from sapwood.envs.rewards.extraction import reply_text

T = TypeVar("T", bound=RewardSettings, covariant=True)
VERL_ANSWER = "reward_model.ground_truth"
# Where an object keeps its right answers: in SQuAD, in Search-R1, in verl, and in TriviaQA.
_ANSWER_KEYS = ("text", "target", "ground_truth", "value", "aliases")
# What those keep beside them. With any other key, such as `unit` or `numbers`, the object means more.
_BESIDE_ANSWERS = re.compile(r"style|type|(?:\w+_)?(?:start|end|limit|normalized|matched)(?:_\w+)?")
_PRINTED_ARRAY = re.compile(r"""\[(?:'[^']*'|"[^"]*")(?:\s+(?:'[^']*'|"[^"]*"))+\]""")


class UngradableTaskError(RowFormatError, UnscoredError):
    """A faulty task that the checks before the run did not sample. The reply is not penalised for it."""


class Verifier(Generic[T]):
    """A built-in reward function. Any reply gets a score, and only a faulty task raises RowFormatError."""

    check_size = 2000
    """How many tasks of a set the sanity check samples when a run starts."""

    def __init__(self, settings: T) -> None:
        self.settings = settings

    @property
    def worst_score(self) -> float:
        """The score that helps the policy least, which is 1 for a penalty with a negative weight."""
        return 1.0 if self.settings.weight < 0 else 0.0

    def prepare(self) -> None:
        """Do any slow first-time work. Raises InputError if the reward cannot run here."""

    def expected(self, task: Task) -> Any:
        """Read what grading needs from a task. Raises RowFormatError if that is missing."""

    def references(self, task: Task) -> list[str]:
        """Return the replies that the task gives as correct, if any. They must score 1."""
        return []

    def null_replies(self, task: Task) -> list[str]:
        """Return replies that need no knowledge of the task. They must not score 1."""
        return ["", "There is nothing that I can say to this."]

    async def check_service(self) -> None:
        """Raise InputError if a service that grades for this reward rejects its settings."""

    async def grade(self, expected: Any, reply: str, episode: Episode | None) -> float | None:
        """Score a reply against the ground truth. None means that the reply has no answer."""
        raise NotImplementedError

    async def accepts(self, task: Task, reply: str) -> bool:
        """Return whether a reply is graded as correct."""
        return await self.grade(self.expected(task), reply_text(reply), None) == 1

    async def reward(self, task: Task, result: Any, episode: Episode | None = None) -> Reward:
        """Compute the reward for an agent's result, with an `answered` part where that applies."""
        try:
            grade = await self.grade(self.expected(task), reply_text(result), episode)
        except RowFormatError as error:
            raise UngradableTaskError(f"the task cannot be graded: {error}") from None
        if not isinstance(self.settings, AnswerRewardSettings):
            return Reward(grade)
        value = self.settings.no_answer if grade is None else float(grade)
        return Reward(value, {"answered": float(grade is not None)})


def read_field(task: Task, path: str, fix: str = "Set reward.answer_field.") -> Any:
    """Read a task's field by dotted path. If it is missing, the RowFormatError ends in `fix`."""
    try:
        value = value_at(task, path)
    except MissingFieldError as found:
        raise RowFormatError(f'no "{path}" field ({found}). {fix}') from None
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise RowFormatError(f'"{path}" is empty.')
    return value


def answer_path(task: Task, path: str, *fallbacks: str) -> str:
    """Return the path of the ground truth. `fallbacks` apply if `path` is the default and is missing."""
    if path != GroundTruthRewardSettings.model_fields["answer_field"].default or path in task:
        return path
    return next((name for name in fallbacks if name.partition(".")[0] in task), path)


def read_ground_truth(task: Task, path: str) -> list[str]:
    """Read the correct answers at `path`. Raises RowFormatError for anything but text and numbers."""
    try:
        answers = [*dict.fromkeys(_answers_in(read_field(task, path)))]
    except _NoAnswer as error:
        fix = "Set reward.answer_field to the field with the answer itself"
        raise RowFormatError(f'"{path}" holds {error}. {fix}.') from None
    if not answers:
        raise RowFormatError(f'"{path}" is empty.')
    return answers


class _NoAnswer(Exception):
    """A value is not an answer. The message describes what was found."""


def _answer_keys(value: Mapping[Any, Any]) -> list[str]:
    """Return the keys under which an object has answers, unless another key bears on their meaning."""
    others = (str(name) for name in value if name not in _ANSWER_KEYS)
    if not all(map(_BESIDE_ANSWERS.fullmatch, others)):
        return []
    return [name for name in _ANSWER_KEYS if name in value]


def _answers_in(given: Any) -> Iterator[str]:
    if isinstance(given, str) and _PRINTED_ARRAY.fullmatch(given.strip()):
        raise _NoAnswer(f"a printed array, which has no commas between its answers: {given:.80}")
    value = parse_if_encoded(given)
    # Written out, a list must be one of strings or objects: "[1, 2]" is one answer.
    if isinstance(value, list | tuple) and (value is given or {*map(type, value)} in ({str}, {dict})):
        for item in value:
            if isinstance(item, list | tuple):
                raise _NoAnswer(
                    f"a list of lists, which may be several answers or parts of one: {value!r:.80}"
                )
            yield from _answers_in(item)
    elif isinstance(value, Mapping) and (keys := _answer_keys(value)):
        for name in keys:
            yield from _answers_in(value[name])
    elif isinstance(given, Mapping):
        raise _NoAnswer(f"an object (with {', '.join(map(str, given)):.200}), not an answer")
    elif isinstance(given, str):
        yield from filter(None, [given.strip()])
    elif isinstance(given, float):
        if not math.isfinite(given):
            raise _NoAnswer(f"{given}, which is how a table shows a missing value")
        yield f"{Decimal(repr(given)):f}"
    elif isinstance(given, int | Decimal | datetime.date):
        yield str(given)
    else:
        raise _NoAnswer(f"{given!r:.60}, which is neither text nor a number")
