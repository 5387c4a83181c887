"""Summarizing groups of rollouts: the mean reward, its confidence interval, and pass@k."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.config.tasks import held_out_key
from sapwood.runs.episodes import transcript
from sapwood.runs.evaluations import Evaluation, student_t_interval, wilson_interval
from sapwood.training.returns import Group, roles_in

HeldOutGroups = Mapping[str, Sequence[Group]]
"""One group for each task of each held-out set, by the set's name."""


def failure_floor(failure_reward: float | None, rewards: Iterable[float | None]) -> float | None:
    """Return a failed episode's reward: `failure_reward` or 0, but never more than any of `rewards`.

    It is None while neither is known, since 0 may then be above all that the reward ever gives.
    """
    known = [reward for reward in rewards if reward is not None]
    return min([failure_reward or 0.0, *known]) if known else failure_reward


def summarize_rollouts(
    groups: Sequence[Group],
    failure_reward: float | None,
    pass_reward: float = 1.0,
    lowest_reward: float | None = None,
) -> Evaluation:
    """Summarize one group for each task. `lowest_reward` is the lowest that the run has seen before."""
    rollouts = [rollout for group in groups for rollout in group]
    failures = [rollout.failure for rollout in rollouts if rollout.failure]
    earned = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    floor = failure_floor(failure_reward, [lowest_reward, *earned])

    def role_reward(role: str) -> float | None:
        acted = [[rollout for rollout in group if role in rollout.roles] for group in groups]
        rewards = (rollout.reward_or(None, role) for group in acted for rollout in group)
        failed = failure_floor(floor, rewards)
        return _mean(_means([rollout.reward_or(failed, role) for rollout in group] for group in acted))

    def part(name: str) -> float:
        failed = failure_floor(None, (rollout.parts.get(name) for rollout in rollouts))
        values = (
            [rollout.reward_or(failed) if rollout.failure else rollout.parts.get(name) for rollout in group]
            for group in groups
        )
        return fmean(_means(values))

    scored = [_known(rollout.reward_or(floor) for rollout in group) for group in groups]
    means = _means(scored)
    is_pass_or_fail = all(reward in (0, 1) for group in scored for reward in group)
    # A failed episode never counts as a pass, whatever its reward.
    passes = [
        sum(rollout.reward is not None and rollout.reward >= pass_reward for rollout in group)
        for group in groups
    ]
    counted = [sum(rollout.reward_or(0.0) is not None for rollout in group) for group in groups]
    pass_at_k = _pass_at_k(counted, passes, max(map(len, groups)))
    return Evaluation(
        reward=_mean(means),
        interval=wilson_interval(means) if means and is_pass_or_fail else student_t_interval(means),
        episodes=len(rollouts),
        failed_episodes=len(failures),
        lost_episodes=sum(not failure.is_penalized for failure in failures),
        cut_off_replies=sum(call.finish_reason == "length" for rollout in rollouts for call in rollout.calls),
        failure_reward=floor,
        scored_reward=_mean(earned),
        lowest_reward=min(earned, default=None),
        parts={
            name: part(name) for name in dict.fromkeys(name for rollout in rollouts for name in rollout.parts)
        },
        roles={role: role_reward(role) for role in roles_in(groups)},
        pass_at={k: _mean(values) for k, values in pass_at_k.items()},
        pass_at_tasks={k: len(values) for k, values in pass_at_k.items()},
    )


def summarize_sets(
    groups: HeldOutGroups, manifest: Manifest, lowest_reward: float | None, skipped: Mapping[str, int]
) -> Evaluation:
    """Summarize the rollouts of each held-out set. `skipped` is as for `merge_sets`."""
    settings = manifest.rollout.failure_reward, manifest.eval.pass_reward, lowest_reward
    return merge_sets({name: summarize_rollouts(each, *settings) for name, each in groups.items()}, skipped)


def merge_sets(evaluations: Mapping[str, Evaluation], skipped: Mapping[str, int]) -> Evaluation:
    """Return the first set's evaluation with the others in it. `skipped` is a result's `skipped_tasks`."""
    keys = ["eval", *map(held_out_key, [*evaluations][1:])]
    first, *others = (
        evaluation.model_copy(update={"name": name or None, "skipped_tasks": skipped.get(key, 0)})
        for key, (name, evaluation) in zip(keys, evaluations.items(), strict=True)
    )
    return first.model_copy(update={"sets": {other.name: other for other in others}})


def evaluation_transcripts(step: int, groups: HeldOutGroups) -> list[dict[str, Any]]:
    """Return the stored rows of an evaluation's episodes, each with its set's name if that has one."""
    return [
        {"step": step, **({"eval_set": name} if name else {}), **transcript(rollout)}
        for name, each in groups.items()
        for group in each
        for rollout in group
    ]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _known(rewards: Iterable[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def _means(groups: Iterable[Iterable[float | None]]) -> list[float]:
    """Return the mean of each group that has any value."""
    return [fmean(rewards) for rewards in map(_known, groups) if rewards]


def _pass_at_k(scored: Sequence[int], passes: Sequence[int], samples: int) -> dict[int, list[float]]:
    """Estimate pass@k for each task with k scored episodes: the share of its k-subsets that hold a pass."""
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    tasks = list(zip(scored, passes, strict=True))
    return {
        k: [1 - math.comb(n - passed, k) / math.comb(n, k) for n, passed in tasks if n >= k] for k in sizes
    }
