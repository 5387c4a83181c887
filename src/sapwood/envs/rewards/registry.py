"""The registry of built-in rewards, and the checks that run on them before training."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.config.rewards import CustomRewardSettings, RegexRewardSettings, RewardSettings, reward_terms
from sapwood.core.errors import InputError
from sapwood.core.interrupts import run_to_end
from sapwood.data.tasks import TaskSet
from sapwood.envs.rewards.code.verifier import CodeVerifier
from sapwood.envs.rewards.json_schema import JsonSchemaVerifier
from sapwood.envs.rewards.judge.verifier import JudgeVerifier
from sapwood.envs.rewards.math.verifier import MathVerifier
from sapwood.envs.rewards.sanity_check import sanity_check_reward
from sapwood.envs.rewards.sql import SqlVerifier
from sapwood.envs.rewards.string_match import ExactVerifier, RegexVerifier
from sapwood.envs.rewards.verifier import Verifier

_VERIFIERS: Mapping[str, type[Verifier[Any]]] = {
    "math": MathVerifier,
    "exact": ExactVerifier,
    "regex": RegexVerifier,
    "json_schema": JsonSchemaVerifier,
    "code": CodeVerifier,
    "sql": SqlVerifier,
    "judge": JudgeVerifier,
}


def make_verifier(term: RewardSettings) -> Verifier[Any]:
    """Create the verifier for one term of a manifest's `reward`."""
    return _VERIFIERS[term.name](term)


def check_reward_tasks(reward: Any, tasks: TaskSet, *, every_task: bool = False) -> None:
    """Reject the tasks that a built-in reward cannot read, and those of a sample that it grades wrongly."""
    with tasks.collect_bad_rows():
        for verifier in _builtin_verifiers(reward):
            tasks.check(verifier.expected)
            sanity_check_reward(verifier, tasks, every_task=every_task)


def check_rewards(reward: Any, *, is_alone: bool) -> None:
    """Raise InputError for a reward that is wrong whatever the task.

    `is_alone` says that no environment adds a reward of its own.
    """
    # In a sum, a pattern such as one for brevity may well accept an empty reply.
    trained_on = reward_terms(reward, "train")
    only = trained_on[0] if is_alone and len(trained_on) == 1 else None
    if isinstance(only, RegexRewardSettings) and only.weight > 0 and re.search(only.pattern, ""):
        problem = "an empty reply gets the whole reward, so a policy would learn to say nothing"
        raise InputError(f"{problem}. Have the pattern ask for some text.", "reward.pattern")
    for verifier in _builtin_verifiers(reward):
        run_to_end(verifier.check_service())


def _builtin_verifiers(reward: Any) -> list[Verifier[Any]]:
    terms = reward_terms(reward)
    return [make_verifier(term) for term in terms if not isinstance(term, CustomRewardSettings)]
