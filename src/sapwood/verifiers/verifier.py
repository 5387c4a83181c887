"""What a built-in reward is, and how it reads a task."""

import json
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from sapwood.contracts.episodes import Episode, Reward, Task
from sapwood.data.shapes import ShapeError
from sapwood.manifest.rewards import Answered, Term
from sapwood.verifiers.replies import text_of

T = TypeVar("T", bound=Term, covariant=True)


class Verifier(Generic[T]):
    """Where it cannot tell, it raises, which is the grader's failure and never a score."""

    def __init__(self, settings: T) -> None:
        self.settings = settings

    def prepare(self) -> None:
        """Does what is slow the first time, and raises InputError if it cannot work here."""

    def expected(self, task: Task) -> Any:
        """What it needs of a task. Raises ShapeError if that is not there."""

    async def grade(self, expected: Any, reply: str, episode: Episode | None) -> float | None:
        """None is a reply with no answer in it."""
        raise NotImplementedError

    async def reward(self, task: Task, result: Any, episode: Episode | None = None) -> Reward:
        grade = await self.grade(self.expected(task), text_of(result), episode)
        if not isinstance(self.settings, Answered):
            return Reward(grade)
        value = self.settings.no_answer if grade is None else float(grade)
        return Reward(value, {"answered": float(grade is not None)})


def field(task: Task, path: str, fix: str = "Set reward.answer_field.") -> Any:
    value: Any = task
    for name in [path] if path in task else path.split("."):
        value = unpacked(value)
        if not isinstance(value, Mapping) or name not in value:
            found = ", ".join(map(str, value)) if isinstance(value, Mapping) else repr(value)
            raise ShapeError(f'no "{path}" field (found: {found:.300}). {fix}')
        value = value[name]
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ShapeError(f'"{path}" is empty.')
    return value


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except (ValueError, RecursionError):
        return value
