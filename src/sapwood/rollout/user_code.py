"""Finding the user's agent and reward, and checking that they can be called."""

import inspect
from dataclasses import dataclass
from functools import partial

from sapwood.contracts.errors import InputError
from sapwood.manifest.functions import Function, find_function
from sapwood.manifest.schema import Command
from sapwood.rollout.command_agent import check_command, run_command
from sapwood.rollout.prompt_agent import send_prompt


@dataclass(frozen=True)
class UserCode:
    agent: Function
    reward: Function | None
    reward_takes_episode: bool


def load_user_code(agent: str | Function | Command | None, reward: str | Function | None) -> UserCode:
    if isinstance(agent, Command):
        check_command(agent)
        agent = partial(run_command, agent)
    agent = load_function(agent or send_prompt, "agent", "task", "llm")
    if reward is None:
        return UserCode(agent, None, False)
    reward = find_function(reward, "reward")
    if not (_accepts(reward, 2) or _accepts(reward, 3)):
        wanted = "(task, result) or (task, result, episode)"
        raise InputError(f"it must take {wanted}, but takes {inspect.signature(reward)}.", "reward")
    # A third parameter with a default is the user's own setting, unless its name asks for the episode.
    return UserCode(agent, reward, not _accepts(reward, 2) or _parameter_names(reward)[2:3] == ["episode"])


def load_function(source: str | Function, key: str, *parameters: str) -> Function:
    function = find_function(source, key)
    if not _accepts(function, len(parameters)):
        raise InputError(
            f"it must take ({', '.join(parameters)}), but takes {inspect.signature(function)}.", key
        )
    return function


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
    return [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
