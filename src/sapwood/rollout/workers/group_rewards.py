"""A worker's part in scoring a group: the reward terms that see all its episodes, and each one's total."""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.core.episodes import Reward, Task
from sapwood.core.errors import InvalidRewardError
from sapwood.rollout.agents.trl_rewards import NOT_APPLICABLE, call_trl_reward, one_for_each
from sapwood.rollout.agents.user_code import RewardFunction, UserCode
from sapwood.rollout.workers.messages import PhaseResult, RunGroupReward
from sapwood.rollout.workers.results import failure_from, for_transcript, reward_result, sum_terms

Caller = Callable[..., Awaitable[Any]]
"""Calls a reward function with the arguments that follow it."""


@dataclass(frozen=True)
class PartialScore:
    """What an episode takes to the worker that scores its group. Only workers unpickle it."""

    result: Any
    test_reward: Reward | None
    terms: Sequence[PhaseResult | None]
    """The value of each of the reward's terms, or None for one that needs the group."""


def pickle_partial_score(score: PartialScore, rewards: Sequence[RewardFunction]) -> bytes:
    """Pickle an episode's partial score. Only a group function of the user's needs the result itself."""
    import cloudpickle

    if isinstance(score.result, str):  # an environment's result also holds functions
        score = replace(score, result=str(score.result))
    elif all(reward.kind != "group" for reward in rewards):
        score = replace(score, result=for_transcript(score.result))
    try:
        return bytes(cloudpickle.dumps(score))
    except Exception as error:
        problem = f"a group reward gets a copy of each result, and this one cannot be pickled ({error})"
        raise InvalidRewardError(problem) from None


async def score_group(code: UserCode, call: Caller, request: RunGroupReward, task: Task) -> PhaseResult:
    """Call the terms that need the group, and add them to each episode's other terms."""
    scores: list[PartialScore] = [pickle.loads(member.partial_score) for member in request.members]
    rewards = code.rewards_for(request.members[0].episode.split, scores[0].test_reward)
    results = [score.result for score in scores]
    columns = {
        position: await _call_term(reward, call, request, task, results)
        for position, reward in enumerate(rewards)
        if reward.kind != "episode"
    }
    totals = []
    for index, (member, score) in enumerate(zip(request.members, scores, strict=True)):
        terms = [*score.terms]
        try:
            for position, values in columns.items():
                if values[index] is not NOT_APPLICABLE:
                    terms[position] = reward_result(request.id, values[index], member.episode.calls)
            totals.append(sum_terms(request.id, rewards, terms))
        except InvalidRewardError as error:
            totals.append(PhaseResult(request.id, failure=failure_from(error, "reward")))
    return PhaseResult(request.id, members=tuple(totals))


async def _call_term(
    reward: RewardFunction, call: Caller, request: RunGroupReward, task: Task, results: Sequence[Any]
) -> list[Any]:
    if reward.kind == "trl":
        return await call_trl_reward(reward.function, call, task, request.members, request.trainer_state)
    episodes = [member.episode for member in request.members]
    extra = [episodes, request.seed] if reward.kind == "judge" else [episodes] if reward.takes_episode else []
    # A list of its own, since a function may sort it.
    return one_for_each(await call(reward.function, task, [*results], *extra), len(results))
