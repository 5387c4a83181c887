"""The `judge` reward, in which another model scores a reply, or compares a group's replies, by a rubric."""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from sapwood.config.rewards import JudgeRewardSettings
from sapwood.core.episode_clock import queued
from sapwood.core.episodes import Episode, Reward, Task
from sapwood.core.errors import Retry
from sapwood.envs.rewards.judge.questions import Candidate, Grade, listwise, pairwise, pointwise
from sapwood.envs.rewards.verifier import Verifier

if TYPE_CHECKING:
    from sapwood.envs.rewards.judge.endpoint import JudgeEndpoint, Method

T = TypeVar("T")
log = logging.getLogger(__name__)
METHODS: "dict[str, Method]" = {"pointwise": pointwise, "listwise": listwise, "pairwise": pairwise}
_MAX_LIST = 16
_UNOPPOSED = Grade(0.5, "There was no other reply to compare it with.")


@dataclass
class Judgement:
    """A judge's grades for a group, in which each distinct candidate has a number."""

    numbers: list[int]
    """The number of each of the group's candidates."""
    grades: dict[int, list[Grade]]
    """Each number's grades. It has none if the judge failed on it."""
    shown: list[list[float]] = field(default_factory=list)
    """For each request that compared candidates, their scores in the order in which they were shown."""

    def mean_grades(self) -> list[Grade | None]:
        """Return each candidate's mean score, with all its reasoning, or None if it has no grade."""
        return [
            Grade(fmean(grade.score for grade in own), "\n".join(grade.reasoning for grade in own))
            if (own := self.grades[number])
            else None
            for number in self.numbers
        ]


class JudgeVerifier(Verifier[JudgeRewardSettings]):
    """Asks a model behind an OpenAI-compatible API for scores from 0 to 1."""

    check_size = 0  # it has no references, and each call costs money

    @cached_property
    def endpoint(self) -> "JudgeEndpoint":
        """The judge's endpoint. Only a process that uses it imports `openai`."""
        from sapwood.envs.rewards.judge.endpoint import JudgeEndpoint

        return JudgeEndpoint(self.settings)

    async def check_service(self) -> None:
        """Have the judge score the control reply. An outage is only a warning, since a run waits it out."""
        by_split = {"train": METHODS[self.settings.method], "eval": pointwise}
        methods = {by_split[split] for split in self.settings.splits}
        async with self.endpoint.client:
            try:
                await _gather_all(map(self.endpoint.check, methods))
            except Retry as error:
                log.warning("reward: %s. A run waits for it.", error)
            finally:
                del self.endpoint

    async def reward(self, task: Task, result: Any, episode: Episode | None = None) -> Reward:
        """Score a reply alone. One that the judge fails on, while it scores others, gets the worst score."""
        with queued():  # the judge's slowness is not the policy's
            grades = await self.endpoint.ask(pointwise, [_candidate(task, result, episode)])
        return self._to_reward(grades[0] if grades else None)

    async def group_rewards(
        self, task: Task, results: Sequence[Any], episodes: Sequence[Episode], seed: int
    ) -> list[Reward]:
        """Score a group's replies by comparing them with each other."""
        with queued():
            judgement = await self.judge([*map(partial(_candidate, task), results, episodes)], seed)
        return [*map(self._to_reward, judgement.mean_grades())]

    async def judge(self, candidates: Sequence[Candidate], seed: int) -> Judgement:
        """Grade a group by the settings' method.

        Equal candidates are shown once, so they tie. The others are shuffled, and each comparison is made
        again in reverse, so that a judge's position bias favours no place in the group.
        """
        texts = [candidate.text for candidate in candidates]
        distinct = [*dict(zip(texts, candidates, strict=True)).values()]
        random.Random(seed).shuffle(distinct)
        number_of = {candidate.text: number for number, candidate in enumerate(distinct)}
        judgement = Judgement([number_of[text] for text in texts], {n: [] for n in number_of.values()})
        method, comparisons = METHODS[self.settings.method], self._comparisons(len(distinct))
        orders = [order for numbers in comparisons for order in (numbers, numbers[::-1])]
        answers = await _gather_all(
            self.endpoint.ask(method, [distinct[number] for number in order]) for order in orders
        )
        for numbers, forward, backward in zip(comparisons, answers[::2], answers[1::2], strict=True):
            if forward and backward:  # one order alone would be biased
                judgement.shown += [[grade.score for grade in grades] for grades in (forward, backward)]
                for number, *grades in zip(numbers, forward, backward[::-1], strict=True):
                    judgement.grades[number] += grades
        left = [number for number, grades in judgement.grades.items() if not grades]
        alone = await _gather_all(self._grade_alone(method, distinct[number]) for number in left)
        judgement.grades.update(zip(left, alone, strict=True))
        return judgement

    def _comparisons(self, count: int) -> list[list[int]]:
        """Choose the candidates to show together: in even lists, or each with its neighbours in a ring."""
        if count < 2 or self.settings.method == "pointwise":
            return []
        if self.settings.method == "pairwise":
            return [[number, (number + 1) % count] for number in range(count if count > 2 else 1)]
        lists = math.ceil(count / _MAX_LIST)
        return [[*range(first, count, lists)] for first in range(lists)]

    async def _grade_alone(self, method: "Method", candidate: Candidate) -> list[Grade]:
        """Grade a candidate that was in no comparison. If those failed, this finds whose fault it was."""
        if method is pairwise:
            return [_UNOPPOSED] if await self.endpoint.ask(pairwise, [candidate] * 2) else []
        return await self.endpoint.ask(pointwise, [candidate]) or []

    def _to_reward(self, grade: Grade | None) -> Reward:
        if grade is None:
            return Reward(self.worst_score, {"judged": 0.0})
        return Reward(grade.score, {"judged": 1.0}, notes={"reasoning": grade.reasoning})


def _candidate(task: Task, result: Any, episode: Episode | None) -> Candidate:
    return Candidate.of_calls(task, result, episode.calls if episode else ())


async def _gather_all(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Await requests concurrently. The first error is raised once all have ended, so that none lingers."""
    answers: list[Any] = await asyncio.gather(*requests, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers
