"""Giving a step's examples their teacher's log-probs, wherever it runs and whatever its tokenizer."""

import asyncio
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sapwood.core.episodes import Call, Trace
from sapwood.core.errors import InputError, Retry, RunError
from sapwood.core.learning import Example, LearnerGroup
from sapwood.training.distillation.translation import Chunk, Translation, Translator
from sapwood.training.returns import Group
from sapwood.training.teacher import ONLY_TEMPERATURE_ONE

if TYPE_CHECKING:
    from sapwood.training.distillation.endpoint import EndpointScorer

log = logging.getLogger(__name__)
_UNSCORED = "The teacher did not score some replies, which are not trained on (see teacher_scored): %s"


@dataclass
class Teacher:
    """A teacher that scores chunks of the student's tokens, and may leave some out."""

    endpoint: "EndpointScorer | None"
    """None for a teacher that is loaded beside the student."""
    translator: Translator | None
    """None for a teacher that reads the student's own tokens."""
    _has_warned: bool = field(default=False, init=False)

    async def add_logprobs(
        self,
        minibatches: Sequence[Sequence[Example]],
        groups: Sequence[Group],
        learner_group: LearnerGroup,
        temperature: float,
    ) -> list[list[Example]]:
        """Give the examples of `groups` the columns `teacher_logprobs` and `teacher_chunks`."""
        traces = [example.trace for examples in minibatches for example in examples]
        rollouts = (rollout for group in groups for rollout in group)
        calls = {id(trace): rollout.calls for rollout in rollouts for trace in rollout.traces.values()}
        translations = await asyncio.to_thread(self._translate, traces, calls)
        scores = await self._score([each.trace for each in translations], learner_group, temperature)
        columns = [*map(teacher_columns, traces, (each.chunks for each in translations), scores)]
        problems = [problem for each in translations for problem in each.problems]
        if problems := problems + (self.endpoint.problems if self.endpoint else []):
            if all(max(each["teacher_chunks"]) < 0 for each in columns):
                raise RunError(f"The teacher scored none of a step's replies: {problems[0]}")
            if not self._has_warned:
                log.warning(_UNSCORED, problems[0])
            self._has_warned = True
        remaining = iter(columns)
        return [[example.with_columns(**next(remaining)) for example in each] for each in minibatches]

    def _translate(self, traces: Sequence[Trace], calls: Mapping[int, Sequence[Call]]) -> list[Translation]:
        if self.translator:
            return [self.translator.translate(trace, calls[id(trace)]) for trace in traces]
        return [
            Translation(trace, [Chunk([index], [index]) for index in range(len(trace.sampled))])
            for trace in traces
        ]

    async def _score(
        self, traces: Sequence[Trace], learner_group: LearnerGroup, temperature: float
    ) -> list[list[float]]:
        if not self.endpoint:
            present = [trace for trace in traces if trace.sampled]
            scores = iter(await learner_group.teacher().score(present, temperature) if present else ())
            return [next(scores) if trace.sampled else [] for trace in traces]
        if temperature != 1:  # a population's replayed schedule shows only here
            raise InputError(ONLY_TEMPERATURE_ONE, "sampling.temperature")
        try:
            return await self.endpoint.score(traces)
        except Retry as error:
            raise RunError(f"The run cannot go on, as {error}. Resume it once that is back.") from None


def teacher_columns(trace: Trace, chunks: Sequence[Chunk], scores: Sequence[float]) -> dict[str, list[float]]:
    """Share each chunk's log-prob under the teacher evenly among the student's tokens, and number the chunks.

    A token in no chunk has the number -1, and the sampler's own log-prob.
    """
    logprobs, numbers = list(trace.logprobs), [-1.0] * len(trace.sampled)
    for number, chunk in enumerate(chunks):
        if math.isnan(logprob := sum(scores[index] for index in chunk.teacher)):
            continue
        if chunk.is_variant:
            # Every variant would get the whole text's probability, and so the rarest the most reward.
            logprob = min(logprob, sum(trace.logprobs[index] for index in chunk.student))
        for index in chunk.student:
            logprobs[index], numbers[index] = logprob / len(chunk.student), number
    return {"teacher_logprobs": logprobs, "teacher_chunks": numbers}
