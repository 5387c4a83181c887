"""The registry of text environments, which turns a manifest's `env` into a factory and its tasks."""

import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.config.environments import ExternalEnvSettings, TextEnvSettings, WorldEnvSettings
from sapwood.config.user_code import import_callable
from sapwood.core.episodes import Split, Task
from sapwood.core.errors import InputError, Retry, suggest
from sapwood.data.formats.field_paths import Fields
from sapwood.data.formats.rows import parse_prompt
from sapwood.data.generated import code, maths, search, sql
from sapwood.data.generated.splits import generate_split, seed_tasks
from sapwood.data.recorded.selection import RowUse
from sapwood.data.shares import Share
from sapwood.data.tasks import TaskSet, read_tasks
from sapwood.envs import randomness
from sapwood.envs.adapters.eval_protocol import EvalProtocolAdapter, disable_side_effects
from sapwood.envs.adapters.openenv import OpenEnvAdapter
from sapwood.envs.adapters.openenv_client import OpenEnvClient, action_schema
from sapwood.envs.adapters.packages import PACKAGES
from sapwood.envs.builtin import world
from sapwood.envs.builtin.questions import CodeQuestionEnv, MathQuestionEnv, QuestionEnv, SqlQuestionEnv
from sapwood.envs.builtin.search import SearchQuestionEnv
from sapwood.envs.builtin.world import WorldEpisode
from sapwood.envs.instance import EnvFactory
from sapwood.envs.protocol import task_seed
from sapwood.envs.rewards.code.verifier import CodeVerifier
from sapwood.envs.rewards.math.verifier import MathVerifier
from sapwood.envs.rewards.sanity_check import sanity_check_reward
from sapwood.envs.rewards.sql import SqlVerifier
from sapwood.envs.rewards.string_match import ExactVerifier
from sapwood.envs.rewards.verifier import Verifier


@dataclass(frozen=True)
class BuiltinEnvSpec:
    """A built-in environment, with its verifier and its task generator."""

    summary: str
    env_class: type[QuestionEnv]
    verifier: Callable[[Any], Verifier[Any]]
    make_task: Callable[[random.Random], Task]


BUILTIN_ENVS = {
    "math": BuiltinEnvSpec(
        "A problem, graded as mathematics", MathQuestionEnv, MathVerifier, maths.generate_task
    ),
    "code": BuiltinEnvSpec(
        "Python, graded by hidden tests in a sandbox", CodeQuestionEnv, CodeVerifier, code.generate_task
    ),
    "sql": BuiltinEnvSpec(
        "Queries on a read-only database, graded by result", SqlQuestionEnv, SqlVerifier, sql.generate_task
    ),
    "search": BuiltinEnvSpec(
        "Searches in a corpus, then an answer", SearchQuestionEnv, ExactVerifier, search.generate_task
    ),
}


@dataclass(frozen=True)
class _EnvHandler:
    """The operations that differ between built-in environments, worlds and external environments."""

    load: Callable[[], EnvFactory | EvalProtocolAdapter]
    check_task: Callable[[Task], Any]
    generate: Callable[[Split, int], Any] | str
    """Generates that many tasks, or is the advice to show if this environment cannot generate any."""


def load_env(env: TextEnvSettings) -> EnvFactory | EvalProtocolAdapter:
    """Import an environment and return its factory. Raises InputError if it cannot run here."""
    return _handler_for(env).load()


def load_split(
    env: TextEnvSettings | None,
    split: Split,
    source: Any,
    fields: Fields,
    check: Callable[[TaskSet], None] | None = None,
    skip_bad_rows: bool = False,
    use: RowUse | None = None,
    *,
    key: str | None = None,
    share: Share | None = None,
) -> TaskSet:
    """Read or generate the tasks of one split.

    `source` is the value of `tasks.train` or `tasks.eval`. The other arguments are those of `read_tasks`.
    """
    key = key or f"tasks.{split}"
    read = partial(read_tasks, key=key, fields=fields, check=check, skip_bad_rows=skip_bad_rows)
    if not (env and isinstance(source, int)):
        return read(source, use=use, share=share)
    if isinstance(generate := _handler_for(env).generate, str):
        raise InputError(generate, key)
    return read(generate(split, source), where=f"generated {split} task {{}}".format)


def check_env_tasks(env: TextEnvSettings | None, tasks: TaskSet) -> None:
    """Reject the tasks that the environment cannot run, as far as that shows without user code."""
    if env is not None:
        tasks.check(_handler_for(env).check_task)


def sanity_check_env_reward(env: TextEnvSettings | None, tasks: TaskSet, *, every_task: bool = False) -> None:
    """Reject the tasks that a built-in environment's verifier grades wrongly, in a sample or in all."""
    if env is not None and not isinstance(env, WorldEnvSettings | ExternalEnvSettings):
        sanity_check_reward(BUILTIN_ENVS[env.name].verifier(env), tasks, every_task=every_task)


def check_server(env: TextEnvSettings | None) -> None:
    """Check that a remote environment's server answers.

    A run waits for a server that was up and went down, but a wrong address should fail at once.
    """
    if isinstance(env, ExternalEnvSettings) and env.is_remote:
        try:
            action_schema.__wrapped__(str(env.name), env.api_key_env)
        except Retry as error:
            raise InputError(f"{error}.", "env") from None


def _handler_for(env: TextEnvSettings) -> _EnvHandler:
    if isinstance(env, WorldEnvSettings):
        fix = "name a file of tasks. `sapwood synthesize` writes one."
        return _EnvHandler(partial(_load_world, env), world.check_task, fix)
    if isinstance(env, ExternalEnvSettings):
        if str(env.name).startswith("skyrl/"):
            fix = "skyrl-gym makes no tasks. Name a file of SkyRL's rows."
            return _EnvHandler(partial(_load_external, env), parse_prompt, fix)
        return _EnvHandler(partial(_load_external, env), task_seed, seed_tasks)
    spec = BUILTIN_ENVS[env.name]
    verifier = spec.verifier(env)
    make = partial(spec.env_class, env, verifier)

    def load() -> EnvFactory:
        verifier.prepare()
        return EnvFactory(make, is_seeded=False)

    return _EnvHandler(load, make().reset, partial(generate_split, spec.make_task))


def _load_world(env: WorldEnvSettings) -> EnvFactory:
    world_class = import_callable(env.source, "env.source")
    return EnvFactory(
        partial(WorldEpisode, world_class, env.user),
        is_seeded=False,
        takes_llm=True,
        truncation_reward=WorldEpisode.grade,
        check_solution=partial(world.check_solution, world_class),
    )


def _load_external(env: ExternalEnvSettings) -> EnvFactory | EvalProtocolAdapter:
    if env.is_remote:
        connect = partial(OpenEnvClient, str(env.name), env.api_key_env)
        return EnvFactory(lambda: OpenEnvAdapter(connect(), env, env.options), env.timeout)
    randomness.install()
    disable_side_effects()
    package, _, id = env.name.partition("/") if isinstance(env.name, str) else ("", "", "")
    if package and ":" not in id and package not in PACKAGES and ":" not in package:
        raise InputError(f'no environment is named "{package}/...". {suggest(package, PACKAGES)}', "env")
    make = PACKAGES[package].find(id) if package in PACKAGES else import_callable(env.name, "env")
    if hasattr(make, "__ep_params__"):
        return EvalProtocolAdapter(make)
    try:
        inspect.signature(make).bind(**env.options)
    except TypeError as error:
        raise InputError(f"it takes {inspect.signature(make)}: {error}.", "env.options") from None
    return EnvFactory(partial(make, **env.options), env.timeout, settings=env)
