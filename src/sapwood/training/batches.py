"""From a step's played groups to the examples that it trains on, and the figures that describe them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.contracts.episodes import Rollout
from sapwood.contracts.learning import Example
from sapwood.manifest.schema import Grpo
from sapwood.objectives.advantages import group_advantages
from sapwood.runs.results import Metrics
from sapwood.training.evaluation import summarise
from sapwood.training.games import Group


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    advantages: Sequence[Sequence[float | None]]
    """For each episode of each group. None leaves it out of baseline and loss."""
    examples: Sequence[Example]
    skipped: str | None
    """Why there is nothing to learn, if that is so."""

    @property
    def spares_failures(self) -> bool:
        """Whether an episode that failed ties with one that earned something."""
        return any(
            not any(values)
            and any((rollout.reward or 0) > 0 for rollout in group)
            and any(rollout.failure and rollout.failure.fault == "policy" for rollout in group)
            for group, values in zip(self.groups, self.advantages, strict=True)
        )


def make_batch(groups: Sequence[Group], algorithm: Grpo, failure_reward: float | None) -> Batch:
    advantages = [_advantages(group, algorithm, failure_reward) for group in groups]
    counted = [
        (rollout.trace, advantage, any(values))
        for group, values in zip(groups, advantages, strict=True)
        for rollout, advantage in zip(group, values, strict=True)
        if advantage is not None and rollout.trace.sampled
    ]
    # Flat groups stay in the denominator, so that skipping them changes the speed and nothing else.
    tokens = sum(len(trace.sampled) for trace, _, _ in counted)
    examples = [
        Example(
            trace,
            advantage,
            1 / (tokens if algorithm.normalize == "tokens" else len(counted) * len(trace.sampled)),
        )
        for trace, advantage, has_signal in counted
        if has_signal or not algorithm.skip_flat_groups
    ]
    skipped = None
    if not counted:
        skipped = "no scored episode called the model"
    elif not any(example.advantage for example in examples):
        skipped = "every group is flat"
    return Batch(groups, advantages, examples, skipped)


def describe(batch: Batch, step: int, failure_reward: float | None) -> Metrics:
    summary = summarise(batch.groups, failure_reward)
    rollouts = [rollout for group in batch.groups for rollout in group]
    traces = [rollout.trace for rollout in rollouts]
    faults = [rollout.failure.fault for rollout in rollouts if rollout.failure]
    return {
        "reward": summary.reward,
        **{f"reward/{name}": value for name, value in summary.parts.items()},
        "episodes": summary.episodes,
        "failed_episodes": summary.failed_episodes,
        **{f"failed/{fault}": faults.count(fault) for fault in ("policy", "plumbing", "grader")},
        "retries": sum(len(rollout.retried) for rollout in rollouts),
        "restarts": sum(rollout.restarts for rollout in rollouts),
        "flat_groups": sum(not any(values) for values in batch.advantages),
        "cut_off_replies": sum(call.finish_reason == "length" for it in rollouts for call in it.calls),
        "branches": sum(max(trace.branches - 1, 0) for trace in traces),
        "staleness": max((step - 1 - min(trace.versions) for trace in traces if trace.versions), default=0),
        "tokens": sum(len(trace.tokens) for trace in traces),
        "tokens_sampled": sum(len(trace.sampled) for trace in traces),
    }


def _advantages(
    group: Sequence[Rollout], algorithm: Grpo, failure_reward: float | None
) -> list[float | None]:
    if failure_reward is None:
        failure_reward = min((rollout.reward for rollout in group if rollout.reward is not None), default=0.0)
    rewards = [rollout.reward_or(failure_reward) for rollout in group]
    found = iter(group_advantages([it for it in rewards if it is not None], algorithm.scale_by_std))
    return [None if reward is None else next(found) for reward in rewards]
