"""The record of an evaluation, its confidence intervals, and the score that ranks a run's checkpoints."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from sapwood.runs.checkpoints import HeldOutScore
from sapwood.runs.files import escape_surrogates

Text = Annotated[str, BeforeValidator(escape_surrogates)]
"""Text that a model or a grader may have written, with lone surrogates escaped."""
_Z = 1.959964
_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


class Record(BaseModel):
    """A frozen record that reads as `record.reward`, or like its stored JSON: `record["reward"]`."""

    model_config = ConfigDict(frozen=True)

    def __getitem__(self, key: str) -> object:
        return self.model_dump(mode="json")[key]


class Evaluation(Record):
    """The result of evaluating a model on held-out tasks, rows or episodes."""

    reward: float | None = None
    """The mean over tasks, or None if no episode could be scored."""
    interval: tuple[float, float] | None = None
    """A 95% confidence interval for the mean."""
    episodes: int = 0
    """The number of episodes, including those that failed."""
    failed_episodes: int = 0
    """Episodes without a reward of their own. Each scores `failure_reward`, unless it was lost."""
    lost_episodes: int = 0
    """The failed episodes that are left out, after a lasting outage or a reward of None."""
    skipped_tasks: int = 0
    """Held-out rows that `tasks.skip_bad_rows` left out."""
    cut_off_replies: int = 0
    """Replies that reached their token limit."""
    failure_reward: float | None = None
    """What each failed episode scored."""
    scored_reward: float | None = None
    """The mean reward of the episodes that did not fail."""
    lowest_reward: float | None = None
    """The lowest reward of the episodes that did not fail."""
    parts: dict[Text, float] = {}
    """The mean of each part of the reward."""
    roles: dict[Text, float | None] = {}
    """Each role's mean reward, if the agent has roles."""
    pass_at: dict[int, float | None] = {}
    """For each k, the chance that at least one of k episodes on a task passes."""
    pass_at_tasks: dict[int, int] = {}
    """For each k, the tasks that had k scored episodes. The others cannot count toward pass@k."""
    rows: int | None = None
    """In place of episodes: the demonstrations or preferences on which the next three were measured."""
    loss: float | None = None
    """The mean loss on those rows."""
    accuracy: float | None = None
    """For preferences, the share of pairs in which the chosen reply is preferred."""
    margin: float | None = None
    """For preferences, the mean margin of the chosen reply over the rejected one."""
    name: str | None = None
    """The name of the held-out set that all of the above is of, if `tasks.eval` names its sets."""
    sets: dict[str, "Evaluation"] = {}
    """The evaluations on the held-out sets after the first, by name."""

    def by_name(self) -> dict[str, "Evaluation"]:
        """Return the evaluation on each held-out set, the first included. A set without a name is `eval`."""
        return {self.name or "eval": self.model_copy(update={"sets": {}}), **self.sets}

    def summaries(self) -> list[str]:
        """Describe each held-out set's evaluation in one line, after its name if it has one."""
        return [
            f"{name}: {each.summary()}" if each.name else each.summary()
            for name, each in self.by_name().items()
        ]

    def summary(self) -> str:
        """Describe the evaluation in one line."""
        if self.rows is not None:
            ranked = f", accuracy {self.accuracy:.3f}" if self.accuracy is not None else ""
            return f"loss {_format_number(self.loss)}{ranked} over {self.rows} rows{self.caveats()}"
        interval = " (95% interval {:.3f} to {:.3f})".format(*self.interval) if self.interval else ""
        roles = ", ".join(f"{role} {_format_number(reward)}" for role, reward in self.roles.items())
        overall = f"reward {_format_number(self.reward)}{interval} over {self.episodes} episodes"
        return "; ".join(filter(None, [overall + self.caveats(), roles, self._pass_at_summary()]))

    def caveats(self) -> str:
        """Describe failed, lost, skipped and truncated episodes. Each item begins with a comma."""
        counts = {
            "failed": self.failed_episodes - self.lost_episodes,
            "lost and left out": self.lost_episodes,
            "bad row skipped" if self.skipped_tasks == 1 else "bad rows skipped": self.skipped_tasks,
            "reply cut off" if self.cut_off_replies == 1 else "replies cut off": self.cut_off_replies,
        }
        return "".join(f", {count} {words}" for words, count in counts.items() if count)

    def _pass_at_summary(self) -> str:
        if len(self.pass_at) < 2:
            return ""
        tasks = self.episodes // max(self.pass_at)
        notes = {k: f" ({n} of {tasks} tasks)" for k, n in self.pass_at_tasks.items() if n < tasks}
        rates = (f"pass@{k} {_format_number(rate)}{notes.get(k, '')}" for k, rate in self.pass_at.items())
        return ", ".join(rates)


def _format_number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def score_evaluations(evaluations: Sequence[Mapping[str, Any]]) -> dict[int, HeldOutScore]:
    """Score each of a run's evaluations, by step. Higher is better.

    An episode without a reward, whether it failed or was lost, counts as the lowest that any of the
    evaluations knows of. Otherwise a checkpoint could win by failing on the tasks where it scores badly.
    """
    known = (row.get(key) for row in evaluations for key in ("reward", "lowest_reward", "failure_reward"))
    floor = min([0.0, *(reward for reward in known if reward is not None)])
    scores: dict[int, HeldOutScore] = {}
    for row in evaluations:
        if row.get("reward") is not None:
            reward = round(_pessimistic_reward(row, floor), 12)
            scores[row["step"]] = (True, reward, -row.get("failed_episodes", 0))
        elif row.get("loss") is not None:
            scores[row["step"]] = (False, -row["loss"], 0)
    return scores


def _pessimistic_reward(row: Mapping[str, Any], floor: float) -> float:
    """Compute an evaluation's mean reward as if each episode without a reward had scored `floor`."""
    reward: float = row["reward"]
    if not row.get("failed_episodes"):
        return reward
    failed = row["failed_episodes"] / row["episodes"]
    if (scored := row.get("scored_reward")) is None:
        # Format 1 does not say which failures counted as 0 and which were left out, so take the worse.
        return float(min(reward, reward * (1 - failed)) + floor * failed)
    return float(scored * (1 - failed) + floor * failed)


def wilson_interval(rates: Sequence[float]) -> tuple[float, float]:
    """Compute the 95% Wilson score interval for a pass rate.

    Unlike the normal approximation, it does not shrink to a point when every task passes or every task fails.
    """
    count, rate = len(rates), fmean(rates)
    centre = (count * rate + _Z**2 / 2) / (count + _Z**2)
    half_width = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return max(min(centre - half_width, rate), 0.0), min(max(centre + half_width, rate), 1.0)


def student_t_interval(means: Sequence[float]) -> tuple[float, float] | None:
    """Compute the 95% Student's t interval for a mean, or None for fewer than two values."""
    if len(means) < 2:
        return None
    half_width = student_t_quantile(len(means) - 1) * stdev(means) / math.sqrt(len(means))
    return fmean(means) - half_width, fmean(means) + half_width


def student_t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t distribution with these degrees of freedom."""
    series = _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
    return _T_QUANTILES.get(degrees, series)
