"""From a manifest's `env` to something that makes the environment, and to its tasks."""

import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sapwood.contracts.episodes import Split, Task
from sapwood.contracts.errors import InputError, Retry, suggest
from sapwood.data.generated import code, maths, search, sql
from sapwood.data.generated.splits import drawn, seeds
from sapwood.data.shapes import prompt_of
from sapwood.data.tasks import Fields, TaskSet, read_tasks
from sapwood.envs import randomness
from sapwood.envs.adapters.eval_protocol import EvaluationTest, keep_quiet
from sapwood.envs.adapters.openenv import OpenEnv
from sapwood.envs.adapters.openenv_client import ServerLink, action_schema
from sapwood.envs.adapters.packages import PACKAGES
from sapwood.envs.protocol import seed_of
from sapwood.envs.questions import CodeQuestion, MathQuestion, Question
from sapwood.envs.running import Maker
from sapwood.envs.search import SearchQuestion
from sapwood.envs.sql import SqlQuestion
from sapwood.envs.world import Visit, check_task
from sapwood.manifest.environments import Environment, OutsideEnv, WorldEnv
from sapwood.manifest.functions import find_function
from sapwood.verifiers.code import CodeVerifier
from sapwood.verifiers.maths import MathVerifier
from sapwood.verifiers.sql import SqlVerifier
from sapwood.verifiers.text import ExactVerifier
from sapwood.verifiers.verifier import Verifier


@dataclass(frozen=True)
class BuiltIn:
    summary: str
    kind: type[Question]
    verifier: Callable[[Any], Verifier[Any]]
    make_task: Callable[[random.Random], Task]


BUILT_IN = {
    "math": BuiltIn("A problem, graded as mathematics", MathQuestion, MathVerifier, maths.make),
    "code": BuiltIn("Python, graded by hidden tests in a sandbox", CodeQuestion, CodeVerifier, code.make),
    "sql": BuiltIn("Queries on a read-only database, graded by result", SqlQuestion, SqlVerifier, sql.make),
    "search": BuiltIn("Searches in a corpus, then an answer", SearchQuestion, ExactVerifier, search.make),
}


def load_env(env: Environment) -> Maker | EvaluationTest:
    """Imports what it needs. Raises InputError if it cannot work here."""
    if isinstance(env, WorldEnv):
        kind = find_function(env.source, "env.source")
        return Maker(partial(Visit, kind, env.user), is_seeded=False, takes_llm=True)
    if not isinstance(env, OutsideEnv):
        built_in = BUILT_IN[env.name]
        (verifier := built_in.verifier(env)).prepare()
        return Maker(partial(built_in.kind, env, verifier), is_seeded=False)
    if env.is_remote:
        return Maker(
            lambda: OpenEnv(ServerLink(str(env.name), env.api_key_env), env, env.options), env.timeout
        )
    randomness.install()
    keep_quiet()
    package, _, id = env.name.partition("/") if isinstance(env.name, str) else ("", "", "")
    if package and ":" not in id and package not in PACKAGES and ":" not in package:
        raise InputError(f'no environment is named "{package}/...". {suggest(package, PACKAGES)}', "env")
    make = PACKAGES[package].find(id) if package in PACKAGES else find_function(env.name, "env")
    if hasattr(make, "__ep_params__"):
        return EvaluationTest(make)
    try:
        inspect.signature(make).bind(**env.options)
    except TypeError as error:
        raise InputError(f"it takes {inspect.signature(make)}: {error}.", "env.options") from None
    return Maker(partial(make, **env.options), env.timeout, settings=env)


def tasks_of(env: Environment | None, split: Split, source: Any, fields: Fields) -> TaskSet:
    """`source` is as `tasks.train`."""
    if env and isinstance(source, int):
        if str(env.name).startswith("skyrl/"):
            raise InputError("skyrl-gym makes no tasks. Name a file of SkyRL's rows.", f"tasks.{split}")
        if isinstance(env, WorldEnv):
            raise InputError("name a file of tasks. `sapwood synthesize` writes one.", f"tasks.{split}")
        is_built_in = not isinstance(env, OutsideEnv)
        source = drawn(BUILT_IN[env.name].make_task, split, source) if is_built_in else seeds(split, source)
        return replace(
            read_tasks(source, f"tasks.{split}", fields), where=f"generated {split} task {{}}".format
        )
    return read_tasks(source, f"tasks.{split}", fields)


def check_env_tasks(env: Environment | None, tasks: TaskSet) -> None:
    """Raises InputError at the first task that it could not play, as far as shows without a user's code."""
    if env is None:
        return
    check: Callable[[Task], Any] = seed_of
    if isinstance(env, WorldEnv):
        check = check_task
    elif not isinstance(env, OutsideEnv):
        check = BUILT_IN[env.name].kind(env, BUILT_IN[env.name].verifier(env)).reset
    elif str(env.name).startswith("skyrl/"):
        check = prompt_of
    for index, task in enumerate(tasks):
        with tasks.naming(index):
            check(task)


def check_server(env: Environment | None) -> None:
    """A wrong address is not worth waiting for, as a server that was up is."""
    if isinstance(env, OutsideEnv) and env.is_remote:
        try:
            action_schema.__wrapped__(str(env.name), env.api_key_env)
        except Retry as error:
            raise InputError(f"{error}.", "env") from None
