"""Importing the user's agent and reward functions, and checking their signatures."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sapwood.config.user_code import Function, import_callable
from sapwood.core.episodes import Reward, Split
from sapwood.core.errors import InputError
from sapwood.rollout.agents.single_turn import send_prompt
from sapwood.rollout.agents.trl_rewards import has_trl_signature


@dataclass(frozen=True)
class RewardFunction:
    """One reward function, with its name and its weight in the total."""

    function: Function
    takes_episode: bool
    name: str
    weight: float
    kind: Literal["episode", "group", "trl", "judge"] = "episode"
    """How it is called. All but the first take a whole group."""
    splits: Sequence[Split] = ("train", "eval")
    """The splits in whose reward it counts."""


@dataclass(frozen=True)
class UserCode:
    """The agent and the reward functions that a worker runs."""

    agent: Function
    rewards: Sequence[RewardFunction]
    """Their weighted sum is the reward."""

    def rewards_for(self, split: Split, test_reward: Reward | None) -> list[RewardFunction]:
        """Return the terms of a split's reward, after that of a terminal's tests if there is one."""
        tests = [RewardFunction(lambda *_: test_reward, False, "tests", 1.0)] if test_reward else []
        return tests + [reward for reward in self.rewards if split in reward.splits]


def load_agent_function(source: str | Function | None) -> Function:
    """Load the user's agent function, or the default single-turn agent if there is none."""
    return load_function(send_prompt if source is None else source, "agent", "task", "llm")


def load_reward_function(source: str | Function, weight: float = 1.0, group: bool = False) -> RewardFunction:
    """Load a user's reward function, and find out from its signature how to call it."""
    reward = import_callable(source, "reward")
    if has_trl_signature(reward):  # TRL logs a partial under the name of its function
        return RewardFunction(reward, False, _name(getattr(reward, "func", reward)), weight, "trl")
    if not (_accepts(reward, 2) or _accepts(reward, 3)):
        expected = "(task, results[, episodes])" if group else "(task, result) or (task, result, episode)"
        raise InputError(f"it must take {expected}, but takes {inspect.signature(reward)}.", "reward")
    # A third parameter with a default is the user's own setting, unless its name asks for the episode.
    third = "episodes" if group else "episode"
    takes_episode = not _accepts(reward, 2) or _parameter_names(reward)[2:3] == [third]
    return RewardFunction(reward, takes_episode, _name(reward), weight, "group" if group else "episode")


def load_function(source: str | Function, key: str, *parameters: str) -> Function:
    """Load the function at the manifest key `key`, and check that it takes these parameters."""
    function = import_callable(source, key)
    if not _accepts(function, len(parameters)):
        expected = ", ".join(parameters)
        raise InputError(f"it must take ({expected}), but takes {inspect.signature(function)}.", key)
    return function


def _name(function: Function) -> str:
    return getattr(function, "__name__", "reward").strip("<>")


def _accepts(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # built-in functions may have no signature to check
        pass
    return True


def _parameter_names(function: Function) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind in positional]
