"""`sapwood env`: listing, checking and serving environments, each given by name or by a manifest."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from sapwood.classic.envs.checker import inspect_classic
from sapwood.config.environments import ExternalEnvSettings, is_text_env
from sapwood.config.loading import load_classic, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.config.user_code import import_callable
from sapwood.core.env_check import EnvCheckReport
from sapwood.core.episodes import Split
from sapwood.core.errors import InputError, suggest
from sapwood.core.interrupts import run_to_end
from sapwood.data.tasks import TaskSet
from sapwood.envs import randomness
from sapwood.envs.adapters.openenv_client import MAX_FRAME_BYTES
from sapwood.envs.adapters.packages import PACKAGES
from sapwood.envs.checker import check_text_env
from sapwood.envs.instance import EnvFactory
from sapwood.envs.registry import BUILTIN_ENVS, check_env_tasks, check_server, load_env
from sapwood.envs.server import EnvServer
from sapwood.envs.terminals.session import (
    SolutionCheck,
    TerminalManager,
    check_solutions,
    check_terminal_tasks,
)
from sapwood.gateway.asgi import serve_asgi
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.training.task_sets import read_held_out_set, read_training_tasks

log = logging.getLogger(__name__)
_MAX_TEXT_STEPS, _MAX_CLASSIC_STEPS = 20, 1000


def list_envs(source: str | None) -> dict[str, str]:
    """Return environments' names with a summary of each. Listing a package's environments imports it."""
    if source == "gymnasium":
        return dict.fromkeys(sorted(gymnasium.registry), "")
    if source in PACKAGES:
        return {f"{source}/{name}": "" for name in sorted(PACKAGES[source].names())}
    if source:
        raise InputError(f"there is no such source. {suggest(source, [*PACKAGES, 'gymnasium'])}")
    return {
        **{name: entry.summary for name, entry in BUILTIN_ENVS.items()},
        "world": "Your tools on a state, under a policy, graded by the state that they leave",
        "file.py:name": "Your own, an OpenEnv class, or an Eval Protocol test",
        "http://HOST:PORT": "An OpenEnv server",
        **{
            f"{name}/ID": f"One of {package.distribution}'s: sapwood env list {name}"
            for name, package in PACKAGES.items()
        },
        "ID": "For classic RL, PettingZoo's or one of Gymnasium's: sapwood env list gymnasium",
    }


def check(
    source: str, overrides: Overrides, episodes: int, steps: int | None, actions: Sequence[str]
) -> EnvCheckReport | list[SolutionCheck]:
    """Run an environment without a model and report on it, or try the tasks of a manifest with `terminal`."""
    given = source if _is_manifest(source) else {"env": source}
    may_be_classic = _is_manifest(source) or _is_classic(source, overrides)
    if may_be_classic and (classic := load_classic(given, *overrides)):
        if not classic.env.name or actions:
            raise InputError("--action is for text environments." if actions else f"{source} names no env.")
        return inspect_classic(classic.env, episodes, steps or _MAX_CLASSIC_STEPS)
    if _is_manifest(source) and (manifest := load_manifest(source, *overrides)).terminal:
        return _try_terminal(manifest)
    manifest = _text_manifest(source, overrides)
    factory, tasks = _env_factory(manifest), _tasks(manifest)
    if not tasks:
        raise InputError("required. Name a file of tasks, or how many to generate.", "tasks.train")
    return run_to_end(check_text_env(factory, [*tasks.values()], episodes, steps or _MAX_TEXT_STEPS, actions))


def _try_terminal(manifest: Manifest) -> list[SolutionCheck]:
    assert manifest.terminal
    if not (sets := _tasks(manifest).values()):
        raise InputError("required. Name a folder or a file of tasks.", "tasks.train")
    for tasks in sets:
        check_terminal_tasks(manifest.terminal, tasks)
    named = {tasks.location_of(index): task for tasks in sets for index, task in enumerate(tasks)}
    return run_to_end(check_solutions(TerminalManager(manifest.terminal), named.items()))


def serve(
    source: str, overrides: Overrides, host: str, port: int, key: str | None, announce: Callable[[str], None]
) -> None:
    """Serve a text environment over OpenEnv's protocol until interrupted. `announce` receives its URL."""
    manifest = _text_manifest(source, overrides)
    assert manifest.env
    factory, tasks = _env_factory(manifest), _tasks(manifest)
    if isinstance(manifest.env, ExternalEnvSettings) and isinstance(manifest.tasks.train, int):
        tasks = {}
    client_keys = {f"env.{key}" for key in manifest.env.model_fields_set & {"weight", "opening", "history"}}
    if client_keys := client_keys | ({"reward"} if manifest.reward else set()):
        log.warning("Not served, since they are each client's to set: %s.", ", ".join(sorted(client_keys)))
    name = str(manifest.env.name).rpartition(os.sep)[2]
    server = EnvServer(name, factory, tasks, manifest.rollout.concurrency, key)

    async def run() -> None:
        async with serve_asgi(server, host, port, ws="websockets-sansio", ws_max_size=MAX_FRAME_BYTES) as url:
            announce(url)
            await asyncio.Event().wait()

    asyncio.run(run())  # on the main thread, for environments whose time limits are signals


def _is_manifest(source: str) -> bool:
    return not is_text_env(source) and (source.endswith((".yaml", ".yml")) or os.path.exists(source))  # noqa: PTH110


def _is_classic(name: str, overrides: Overrides) -> bool:
    """Return whether a name is a classic RL environment's. A function has to be called to find out."""
    if is_text_env(name):
        return False
    if not name.rpartition(":")[2].replace(".", "_").isidentifier():
        return True
    sections = (override["env"] for override in overrides if isinstance(override.get("env"), Mapping))
    options = [{"env": {"options": section["options"]}} for section in sections if "options" in section]
    settings = _text_manifest(name, options).env
    assert isinstance(settings, ExternalEnvSettings)
    randomness.install()
    make = import_callable(settings.name, "env")
    with suppress(Exception):  # running it will say what is wrong
        env = make(**settings.options)
        is_gymnasiums = isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
        has_text = isinstance(getattr(env, "action_space", None), gymnasium.spaces.Text)
        is_classic = hasattr(env, "possible_agents") or (is_gymnasiums and not has_text)
        if not asyncio.iscoroutinefunction(close := getattr(env, "close", int)):
            close()
        return is_classic
    return False


def _text_manifest(source: str, overrides: Overrides) -> Manifest:
    """Load the manifest of a text environment."""
    given: Any = source if _is_manifest(source) else {"model": "none", "env": source}
    if not (manifest := load_manifest(given, *overrides)).env:
        raise InputError(f"{source} names no env.")
    return manifest


def _env_factory(manifest: Manifest) -> EnvFactory:
    assert manifest.env
    check_server(manifest.env)
    if not isinstance(factory := load_env(manifest.env), EnvFactory):
        raise InputError("an Eval Protocol test calls the model itself. Try it with `sapwood eval`.", "env")
    return factory


def _tasks(manifest: Manifest) -> dict[Split, TaskSet]:
    """Read the training tasks and the first held-out set, as far as they are rolled out."""

    def check(is_generated: bool, tasks: TaskSet) -> None:
        check_env_tasks(manifest.env, tasks)

    tasks: dict[Split, TaskSet] = {}
    if manifest.has_rollouts("train") and manifest.tasks.train:
        tasks["train"] = read_training_tasks(manifest, check)
    if manifest.has_rollouts("eval") and (names := [*manifest.tasks.held_out]):
        tasks["eval"] = read_held_out_set(manifest, names[0], check, is_alone=not tasks)
    return tasks
