"""A worker's part in scoring a group: the reward terms that see all its episodes, and each one's total."""

import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.core.episodes import Reward, Task
from sapwood.core.errors import InvalidRewardError
from sapwood.envs.rewards.extraction import result_text
from sapwood.rollout.agents.trl_rewards import NOT_APPLICABLE, call_trl_reward, one_for_each
from sapwood.rollout.agents.user_code import RewardFunction, UserCode
from sapwood.rollout.workers.messages import PhaseResult, RunGroupReward
from sapwood.rollout.workers.results import failure_from, read_terms, sum_terms

Caller = Callable[..., Awaitable[Any]]
"""Calls a reward function with the arguments that follow it."""


@dataclass(frozen=True)
class PartialScore:
    """What an episode takes to the worker that scores its group. Only workers unpickle it."""

    result: Any
    test_reward: Reward | None
    terms: Mapping[int, PhaseResult]
    """The value of each term that does not need the group, by its position in the reward."""


def pickle_partial_score(score: PartialScore, rewards: Sequence[RewardFunction]) -> bytes:
    """Pickle an episode's partial score. Only a group function of the user's needs the result itself."""
    import cloudpickle

    result, kinds = score.result, {reward.kind for reward in rewards}
    if "group" not in kinds:
        result = result_text(result) if "judge" in kinds and result is not None else None
    if isinstance(result, str):  # only the text, since an environment's result also holds functions
        result = str.__str__(result)
    try:
        return bytes(cloudpickle.dumps(replace(score, result=result)))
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
        values = {at: column[index] for at, column in columns.items() if column[index] is not NOT_APPLICABLE}
        try:
            terms = {**score.terms, **read_terms(request.id, values, member.episode.calls)}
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
