"""The paired comparison of two evaluations, task by task."""

import math
from collections.abc import Sequence
from itertools import product
from statistics import fmean, median
from typing import Any, Literal

from sapwood.core.errors import InputError
from sapwood.runs.evaluations import Record, Text, student_t_quantile
from sapwood.runs.task_scores import TaskResult, TaskScores

_TIE = 1e-9
_MANY_REPEATS = 0.2


class ComparedModel(Record):
    """One side of a comparison."""

    name: Text
    """The run, checkpoint or kept evaluation, as it was named."""
    description: Text
    """The weights that it stands for."""
    step: int | None
    """The step of those weights, if they are a run's."""
    eval_set: str | None
    """The name of the held-out set that was compared, if it has one."""
    reward: float
    """The mean reward on the tasks that both sides have."""


class TaskChange(Record):
    """A task on which two models scored differently."""

    task_index: int
    """The task's position among B's held-out tasks."""
    task_index_a: int
    """The task's position among A's."""
    task: dict[str, Any] | None
    """The task's fields, unless they were too large to keep."""
    label: Text
    """The start of the task's text."""
    a: float
    """A's mean reward on the task."""
    b: float
    """B's mean reward on the task."""


class Comparison(Record):
    """How model B scored against model A on the held-out tasks that both were evaluated on."""

    a: ComparedModel
    """The first model, which is the reference."""
    b: ComparedModel
    """The second model."""
    difference: float
    """The mean over tasks of B's reward minus A's."""
    interval: tuple[float, float]
    """A 95% confidence interval for the difference."""
    verdict: Literal["better", "worse", "inconclusive"]
    """Whether the interval is above 0, is below it, or includes it."""
    tasks: int
    """The number of tasks that were paired."""
    unpaired_tasks: int
    """The number of tasks that only one side has a score for, which are left out."""
    better: list[TaskChange]
    """The tasks on which B scored higher, from the largest gain down."""
    worse: list[TaskChange]
    """The tasks on which B scored lower, from the largest loss down."""
    notes: list[Text]
    """Reasons to read the result with care."""

    def summary(self) -> str:
        """Describe the difference and what it shows, in two sentences."""
        low, high = self.interval
        conclusion = f"B is {self.verdict}."
        if self.verdict == "inconclusive":
            conclusion = "These tasks do not show that either is better."
        return (
            f"B - A: {self.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}) "
            f"over {self.tasks} tasks. {conclusion}"
        )


def compare_scores(a: TaskScores, b: TaskScores, eval_set: str | None = None) -> Comparison:
    """Pair two evaluations' tasks by their content, and compare the rewards on a set that both have."""
    a, b = _common_sets(a, b, eval_set)
    [tasks_a], [tasks_b] = a.sets.values(), b.sets.values()
    # One value for both, or the side whose other episodes are better would also fail more cheaply.
    floor = min((side.failure_reward for side in (a, b) if side.failure_reward is not None), default=0.0)
    pairs = [(tasks_a[key], result) for key, result in tasks_b.items() if key in tasks_a]
    if len(pairs) < 2:
        raise InputError(
            f"{a.name} and {b.name} have scores for {len(pairs)} of the same tasks, and a comparison "
            "needs 2. Evaluate both on the same ones: with runs, add tasks.eval=FILE, or a kept "
            "evaluation's folder."
        )
    changes = [_change(in_a, in_b, floor) for in_a, in_b in pairs]
    differences = [change.b - change.a for change in changes]
    rewards = [reward for change in changes for reward in (change.a, change.b)]
    low, high = paired_interval(differences, max(rewards) - min(rewards) or 1.0)
    if 0 <= min(rewards) <= max(rewards) <= 1:
        low, high = max(low, -1.0), min(high, 1.0)
    ranked = sorted(changes, key=lambda change: -abs(change.b - change.a))
    unpaired = len(tasks_a) + len(tasks_b) - 2 * len(pairs)
    return Comparison(
        a=_compared_model(a, fmean(change.a for change in changes)),
        b=_compared_model(b, fmean(change.b for change in changes)),
        difference=fmean(differences),
        interval=(low, high),
        verdict="better" if low > 0 else "worse" if high < 0 else "inconclusive",
        tasks=len(pairs),
        unpaired_tasks=unpaired,
        better=[change for change in ranked if change.b - change.a > _TIE],
        worse=[change for change in ranked if change.a - change.b > _TIE],
        notes=[*_notes(a, b, unpaired, floor), *_repeats_note(changes)],
    )


def _common_sets(a: TaskScores, b: TaskScores, name: str | None) -> tuple[TaskScores, TaskScores]:
    """Narrow both sides to their first sets with mostly the same tasks. `name` need be only one side's."""

    def choices(side: TaskScores) -> list[TaskScores]:
        is_named = name and (name in side.sets or name not in {*a.sets, *b.sets})
        return [side.only(name)] if is_named else [*map(side.only, side.sets)]

    def overlap(pair: tuple[TaskScores, TaskScores]) -> float:
        [ours], [theirs] = (side.sets.values() for side in pair)
        return min(len(ours.keys() & theirs.keys()) / max(min(len(ours), len(theirs)), 1), 0.5)

    return max(product(choices(a), choices(b)), key=overlap)


def paired_interval(differences: Sequence[float], reward_range: float) -> tuple[float, float]:
    """Compute a 95% confidence interval for the mean of paired differences.

    Student's t interval is far too narrow when two models tie on most tasks, and is a point when they tie on
    all. So half a pseudo-observation is added on each side of the median, as far from it as the farthest
    difference, or `reward_range` away if all are equal. For pass-or-fail rewards, that is the adjustment of
    Agresti and Min (2005), https://doi.org/10.1002/sim.1781.
    """
    middle, count = median(differences), len(differences) + 1
    reach = max(abs(difference - middle) for difference in differences)
    if reach <= _TIE:
        reach = reward_range
    mean = (math.fsum(differences) + middle) / count
    squares = math.fsum((difference - mean) ** 2 for difference in differences)
    squares += reach**2 + (middle - mean) ** 2
    half_width = student_t_quantile(len(differences) - 1) * math.sqrt(squares) / count
    return mean - half_width, mean + half_width


def _change(a: TaskResult, b: TaskResult, failure_reward: float) -> TaskChange:
    return TaskChange(
        task_index=b.index,
        task_index_a=a.index,
        task=b.task or a.task,
        label=b.label or a.label,
        a=a.mean_reward(failure_reward),
        b=b.mean_reward(failure_reward),
    )


def _compared_model(scores: TaskScores, reward: float) -> ComparedModel:
    [eval_set] = scores.sets
    return ComparedModel(
        name=scores.name, description=scores.description, step=scores.step, eval_set=eval_set, reward=reward
    )


def _notes(a: TaskScores, b: TaskScores, unpaired: int, failure_reward: float) -> list[str]:
    notes = []
    if a.grader and b.grader and a.grader != b.grader:
        notes.append("The reward's settings or source files differ, so the two may not be graded alike.")
    if unpaired:
        notes.append(f"{unpaired} tasks have a score on one side only, and are left out.")
    for letter, side in (("A", a), ("B", b)):
        [tasks] = side.sets.values()
        if failed := sum(result.rewards.count(None) for result in tasks.values()):
            notes.append(f"{failed} of {letter}'s episodes failed, and each scores {failure_reward:g}.")
        notes += [f"{letter}: {note}" for note in side.notes]
    return notes


def _repeats_note(changes: Sequence[TaskChange]) -> list[str]:
    """Warn if the difference rests on copies of a few tasks, which the interval takes for independent."""
    labels = [change.label for change in changes if abs(change.b - change.a) > _TIE]
    repeats = len(labels) - len({*labels})
    # Where all tasks open alike, something other than their text tells them apart.
    if repeats <= _MANY_REPEATS * len(labels) or len({change.label for change in changes}) == 1:
        return []
    return [
        f"{repeats} of the {len(labels)} tasks that changed repeat another's text. "
        "If they are duplicates, the interval is too narrow."
    ]
