"""From played groups to each role's trajectories, and from values for its turns to values for its tokens."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from sapwood.contracts.episodes import Rollout, Trajectory
from sapwood.manifest.algorithms import Grouped, Rewarded


def trajectories(
    groups: Sequence[Mapping[int, Rollout]], role: str, failure_reward: float | None, algorithm: Rewarded
) -> list[dict[int, Trajectory]]:
    """By their place in each group. An episode that could not be scored is left out."""

    def scored(group: Mapping[int, Rollout], failed: float | None) -> dict[int, Trajectory]:
        rewards = {place: rollout.reward_or(failed, role) for place, rollout in group.items()}
        return {place: _trajectory(group[place], role, it) for place, it in rewards.items() if it is not None}

    if failure_reward is not None:
        return [scored(group, failure_reward) for group in groups]
    # The least from any turn on, so that no turn of a failed episode is ahead of another's.
    least = [
        min(
            (
                value
                for it in scored(group, None).values()
                for value in (*it.returns(algorithm.gamma), it.outcome)
            ),
            default=None,
        )
        for group in groups
    ]
    of_batch = min((it for it in least if it is not None), default=0.0)
    floors = [it if it is not None and isinstance(algorithm, Grouped) else of_batch for it in least]
    return list(map(scored, groups, floors))


def token_advantages(rollout: Rollout, role: str, by_turn: Sequence[float]) -> list[float]:
    by_call = dict(zip(_calls(rollout, role), by_turn, strict=True))
    return [by_call[call] for call in rollout.traces[role].calls]


def token_rewards(rollout: Rollout, role: str, trajectory: Trajectory) -> list[float]:
    """A turn's reward lies on the last token that was sampled by then, and the outcome on the last of all."""
    calls = rollout.traces[role].calls
    order = sorted(range(len(calls)), key=calls.__getitem__)
    rewards = [0.0] * len(calls)
    for call, reward in zip(_calls(rollout, role), trajectory.turn_rewards, strict=True):
        rewards[order[bisect_right(order, call, key=calls.__getitem__) - 1]] += reward
    rewards[order[-1]] += trajectory.outcome
    return rewards


def _trajectory(rollout: Rollout, role: str, reward: float) -> Trajectory:
    own = _calls(rollout, role)
    turns = tuple(rollout.turn_rewards[call] if rollout.turn_rewards else 0.0 for call in own)
    return Trajectory(tuple(rollout.calls[call] for call in own), turns, reward - math.fsum(turns))


def _calls(rollout: Rollout, role: str) -> list[int]:
    return [number for number, call in enumerate(rollout.calls) if call.role == role]
