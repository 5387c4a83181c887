"""Finding the user's agent and reward, and checking that they can be called."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.contracts.errors import InputError
from sapwood.manifest.environments import Environment, Playing, ToolAgent
from sapwood.manifest.functions import Function, find_function
from sapwood.manifest.rewards import Own, Term, terms_of
from sapwood.manifest.rollout import Command
from sapwood.manifest.runtimes import Remote
from sapwood.rollout.command_agent import check_command, run_command
from sapwood.rollout.prompt_agent import send_prompt
from sapwood.verifiers.catalog import verifier_of

Player = str | Function | Command | ToolAgent | Environment | Remote | None


@dataclass(frozen=True)
class Grader:
    function: Function
    takes_episode: bool
    name: str
    weight: float


@dataclass(frozen=True)
class UserCode:
    agent: Function
    graders: Sequence[Grader]
    """Their weighted sum is the reward."""


def load_user_code(player: Player, reward: Any) -> UserCode:
    agent, graders = _agent(player), [*map(_grader, terms_of(reward))]
    if isinstance(player, Environment):
        from sapwood.rollout.player import env_reward

        graders.insert(0, Grader(env_reward, False, "env", player.weight))
    return UserCode(agent, graders)


def _agent(player: Player) -> Function:
    if isinstance(player, Command):
        check_command(player)
        return partial(run_command, player)
    if not isinstance(player, Playing):
        return load_function(
            send_prompt if isinstance(player, Remote | None) else player, "agent", "task", "llm"
        )
    # Only these workers pay for importing numpy and the rest.
    from sapwood.envs.catalog import load_env
    from sapwood.envs.running import Maker
    from sapwood.envs.toolbox import toolbox_maker
    from sapwood.rollout.player import play, play_test

    if isinstance(player, ToolAgent) and player.mcp and player.mcp.command:
        check_command(Command(command=player.mcp.command, folder=player.folder), "agent.mcp.command")
    found = toolbox_maker(player) if isinstance(player, ToolAgent) else load_env(player)
    return partial(play, found, player) if isinstance(found, Maker) else partial(play_test, found)


def _grader(term: Term) -> Grader:
    if not isinstance(term, Own):
        (verifier := verifier_of(term)).prepare()
        return Grader(verifier.reward, True, term.name, term.weight)
    reward = find_function(term.name, "reward")
    if not (_accepts(reward, 2) or _accepts(reward, 3)):
        wanted = "(task, result) or (task, result, episode)"
        raise InputError(f"it must take {wanted}, but takes {inspect.signature(reward)}.", "reward")
    # A third parameter with a default is the user's own setting, unless its name asks for the episode.
    takes_episode = not _accepts(reward, 2) or _parameter_names(reward)[2:3] == ["episode"]
    return Grader(reward, takes_episode, getattr(reward, "__name__", "reward").strip("<>"), term.weight)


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
