"""Loading a manifest's agent, environment and rewards as the functions that a worker calls."""

from dataclasses import replace
from functools import partial
from typing import Any

from sapwood.config.environments import MultiTurnSettings, TextEnvSettings, ToolAgentSettings
from sapwood.config.rewards import CustomRewardSettings, RewardSettings, reward_terms
from sapwood.config.rollout import CommandAgentSettings
from sapwood.config.runtimes import RemoteRuntimeSettings
from sapwood.config.user_code import Function
from sapwood.core.child_environment import named_variables
from sapwood.core.processes import check_command
from sapwood.envs.rewards.judge.verifier import JudgeVerifier
from sapwood.envs.rewards.registry import make_verifier
from sapwood.rollout.agents.command import run_command
from sapwood.rollout.agents.user_code import (
    RewardFunction,
    UserCode,
    load_agent_function,
    load_reward_function,
)

AgentSpec = (
    str | Function | CommandAgentSettings | ToolAgentSettings | TextEnvSettings | RemoteRuntimeSettings | None
)


def load_user_code(agent_spec: AgentSpec, reward: Any) -> UserCode:
    """Load the agent function and the reward functions that the manifest's settings name."""
    agent, rewards = (
        _load_agent(agent_spec),
        [each for term in reward_terms(reward) for each in _load_term(term)],
    )
    if isinstance(agent_spec, TextEnvSettings):
        from sapwood.rollout.agents.multi_turn import env_reward

        rewards.insert(
            0, RewardFunction(env_reward, False, "env", agent_spec.weight, splits=agent_spec.splits)
        )
    return UserCode(agent, rewards)


def _load_agent(agent_spec: AgentSpec) -> Function:
    if isinstance(agent_spec, CommandAgentSettings):
        check_command(agent_spec.command, agent_spec.folder)
        named_variables(agent_spec.env, "agent.env")
        return partial(run_command, agent_spec)
    if not isinstance(agent_spec, MultiTurnSettings):
        return load_agent_function(None if isinstance(agent_spec, RemoteRuntimeSettings) else agent_spec)
    # Only these workers pay for importing numpy and the rest.
    from sapwood.envs.instance import EnvFactory
    from sapwood.envs.registry import load_env
    from sapwood.envs.tools.tool_env import load_tool_env
    from sapwood.rollout.agents.multi_turn import run_env_episode, run_eval_protocol_test

    if isinstance(agent_spec, ToolAgentSettings) and agent_spec.mcp and agent_spec.mcp.command:
        check_command(agent_spec.mcp.command, agent_spec.folder, "agent.mcp.command")
    source = load_tool_env(agent_spec) if isinstance(agent_spec, ToolAgentSettings) else load_env(agent_spec)
    if isinstance(source, EnvFactory):
        return partial(run_env_episode, source, agent_spec)
    return partial(run_eval_protocol_test, source)


def _load_term(term: RewardSettings) -> list[RewardFunction]:
    if isinstance(term, CustomRewardSettings):
        return [replace(load_reward_function(term.name, term.weight, term.group), splits=term.splits)]
    verifier = make_verifier(term)
    verifier.prepare()
    alone = RewardFunction(verifier.reward, True, term.name, term.weight, splits=term.splits)
    if not (isinstance(verifier, JudgeVerifier) and term.needs_group):
        return [alone]
    # A comparison within a group says nothing of how good a policy is, so held-out replies are scored alone.
    by_split = {"train": replace(alone, function=verifier.group_rewards, kind="judge"), "eval": alone}
    return [replace(by_split[split], splits=[split]) for split in term.splits]
