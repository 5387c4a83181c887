"""Measuring a judge against labels: its agreement, its biases for position and length, and its worst errors.

The pairs in a group are not independent, so each figure is a mean over groups, and so is its interval.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from sapwood.envs.rewards.extraction import result_text
from sapwood.envs.rewards.judge.labelled import Labelled
from sapwood.envs.rewards.judge.questions import Grade
from sapwood.envs.rewards.judge.verifier import Judgement
from sapwood.runs.evaluations import wilson_interval

_WORST = 5
_UNJUDGED = Grade(0.0, "The judge failed on it.")


@dataclass(frozen=True)
class Rate:
    """A share of pairs, with a 95% interval. Chance, or no bias, gives one half."""

    value: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class JudgedReply:
    """One side of a disagreement."""

    location: str
    reply: str
    label: float
    score: float
    reasoning: str


@dataclass(frozen=True)
class Disagreement:
    """A pair that the judge puts in the wrong order. `better` has the higher label."""

    prompt: str
    better: JudgedReply
    worse: JudgedReply


@dataclass(frozen=True)
class JudgeReport:
    """How well a judge agrees with labels."""

    groups: int
    pairs: int
    """The pairs of episodes in a group whose labels differ."""
    within_tasks: bool
    """Whether each pair is on one task, as in training."""
    unjudged_episodes: int
    """Those on which the judge failed. As in training, they get the lowest score."""
    agreement: Rate
    """The share of pairs that the judge orders as the labels do. A tie counts as half."""
    ties: float
    position_bias: Rate | None
    """How often the reply that is shown earlier wins, in single requests. None if none showed two."""
    length_bias: Rate | None
    """How often the longer episode wins, if the labels favoured the longer and the shorter equally often."""
    disagreements: list[Disagreement]


@dataclass(frozen=True)
class _Pair:
    """Two graded episodes, of which `better` has the higher label."""

    better: tuple[Labelled, Grade]
    worse: tuple[Labelled, Grade]

    @property
    def agreement(self) -> float:
        return _win(self.better[1].score, self.worse[1].score)

    @property
    def extra_length(self) -> int:
        return self.better[0].candidate.length - self.worse[0].candidate.length

    @property
    def error(self) -> float:
        return (self.worse[1].score - self.better[1].score) * (self.better[0].label - self.worse[0].label)


def measure(
    groups: Sequence[Sequence[Labelled]], judgements: Sequence[Judgement], within_tasks: bool
) -> JudgeReport:
    """Compare the judgements of groups with their labels, which differ within each group."""
    grades = [judgement.mean_grades() for judgement in judgements]
    pairs = [*map(_ordered_pairs, groups, grades)]
    agreement = _rate([pair.agreement for pair in group] for group in pairs)
    assert agreement
    earlier_wins = (
        [_win(*scores) for shown in judgement.shown for scores in combinations(shown, 2)]
        for judgement in judgements
    )
    # One from each group, since a single misjudged episode is in many pairs.
    worst = heapq.nlargest(_WORST, (max(group, key=_error) for group in pairs), key=_error)
    return JudgeReport(
        groups=len(groups),
        pairs=sum(map(len, pairs)),
        within_tasks=within_tasks,
        unjudged_episodes=sum(group.count(None) for group in grades),
        agreement=agreement,
        ties=fmean(fmean(pair.agreement == 0.5 for pair in group) for group in pairs),
        position_bias=_rate(earlier_wins),
        length_bias=_length_bias(pairs),
        disagreements=[_disagreement(pair) for pair in worst if pair.error > 0],
    )


def _ordered_pairs(group: Sequence[Labelled], grades: Sequence[Grade | None]) -> list[_Pair]:
    graded = zip(group, (grade or _UNJUDGED for grade in grades), strict=True)
    pairs = combinations(sorted(graded, key=lambda each: -each[0].label), 2)
    return [_Pair(better, worse) for better, worse in pairs if better[0].label > worse[0].label]


def _length_bias(groups: Sequence[Sequence[_Pair]]) -> Rate | None:
    """Average how often the longer episode wins where it is the better, and where it is the worse.

    So labels that favour length make no judge look biased. The interval joins the two by Newcombe's method.
    """
    rightly = _rate([pair.agreement for pair in group if pair.extra_length > 0] for group in groups)
    wrongly = _rate([1 - pair.agreement for pair in group if pair.extra_length < 0] for group in groups)
    if not (rightly and wrongly):
        return None
    value = (rightly.value + wrongly.value) / 2
    below, above = (
        math.hypot(*(rate.interval[end] - rate.value for rate in (rightly, wrongly))) / 2 for end in (0, 1)
    )
    return Rate(value, (value - below, value + above))


def _rate(groups: Iterable[Sequence[float]]) -> Rate | None:
    means = [fmean(group) for group in groups if group]
    return Rate(fmean(means), wilson_interval(means)) if means else None


def _win(score: float, other: float) -> float:
    return 0.5 if math.isclose(score, other) else float(score > other)


def _error(pair: _Pair) -> float:
    return pair.error


def _disagreement(pair: _Pair) -> Disagreement:
    asked = [message for message in pair.better[0].candidate.conversation if message["role"] == "user"]
    better, worse = (
        JudgedReply(episode.location, episode.candidate.reply, episode.label, grade.score, grade.reasoning)
        for episode, grade in (pair.better, pair.worse)
    )
    return Disagreement(result_text(asked or None), better, worse)
