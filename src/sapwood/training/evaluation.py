"""Summing up played groups: the mean reward, and how sure it is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from sapwood.runs.results import Evaluation
from sapwood.training.games import Group

_Z = 1.959964
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def summarise(groups: Sequence[Group], failure_reward: float | None) -> Evaluation:
    """The policy's failures score 0 unless `failure_reward` is set. Other failures are left out."""
    rollouts = [rollout for group in groups for rollout in group]
    scored = [
        [it for rollout in group if (it := rollout.reward_or(failure_reward or 0.0)) is not None]
        for group in groups
    ]
    means = [fmean(rewards) for rewards in scored if rewards]
    parts = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.parts.items():
            parts[name].append(value)
    is_pass_or_fail = all(reward in (0, 1) for rewards in scored for reward in rewards)
    return Evaluation(
        reward=fmean(means) if means else None,
        interval=_wilson(means) if means and is_pass_or_fail else _student(means),
        episodes=len(rollouts),
        failed_episodes=sum(rollout.failure is not None for rollout in rollouts),
        parts={name: fmean(values) for name, values in parts.items()},
    )


def _wilson(rates: Sequence[float]) -> tuple[float, float]:
    """Unlike the usual interval, it does not shrink to a point when every task passes or every task fails."""
    count, rate = len(rates), fmean(rates)
    centre = (count * rate + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return max(min(centre - reach, rate), 0.0), min(max(centre + reach, rate), 1.0)


def _student(means: Sequence[float]) -> tuple[float, float] | None:
    freedom = len(means) - 1
    if freedom < 1:
        return None
    series = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    reach = _STUDENT.get(freedom, series) * stdev(means) / math.sqrt(len(means))
    return fmean(means) - reach, fmean(means) + reach
