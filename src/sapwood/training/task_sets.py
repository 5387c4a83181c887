"""Reading a manifest's training tasks and held-out sets, which may be shares of one source."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sapwood.config.environments import ExternalEnvSettings, MultiTurnSettings
from sapwood.config.manifest import Manifest
from sapwood.config.tasks import TaskSettings, held_out_key
from sapwood.core.episodes import Split
from sapwood.core.errors import InputError
from sapwood.data.readers.sources import make_rereadable
from sapwood.data.recorded.selection import RowUse
from sapwood.data.shares import Share
from sapwood.data.tasks import TaskSet
from sapwood.envs.registry import load_split
from sapwood.runs.saved_manifest import FROM_PYTHON

Check = Callable[[bool, TaskSet], None]
"""Rejects a set's bad rows. It is first told whether an environment generated them."""


def with_rereadable_sources(tasks: TaskSettings, purpose: Split) -> TaskSettings:
    """Spool the Python iterables that will be read. A share reads them twice, and a run keeps a copy."""

    def rereadable(key: str, source: Any) -> Any:
        is_unused = key == "train" and purpose == "eval" and not tasks.held_out_share
        return source if is_unused else make_rereadable(source, f"tasks.{key}")

    return tasks.with_sources(rereadable)


def read_training_tasks(manifest: Manifest, check: Check) -> TaskSet:
    """Read `tasks.train`, without the share that is held out."""
    tasks, share = manifest.tasks, None
    if tasks.held_out_share:
        share = Share(tasks.held_out_share, 1, tasks.group_fields, "tasks.eval", takes_bad_rows=True)
    return _read(manifest, "train", "train", tasks.train, share, check)


def read_held_out_set(manifest: Manifest, name: str, check: Check, *, is_alone: bool) -> TaskSet:
    """Read the held-out set of that name. `is_alone` says that the training tasks are not read as well."""
    tasks, key = manifest.tasks, held_out_key(name)
    if not isinstance(size := tasks.held_out[name], float):
        return _read(manifest, "eval", key, size, None, check)
    source_key = "train" if tasks.eval_from is None else "eval_from"
    if (source := getattr(tasks, source_key)) is None or isinstance(source, int):
        fix = "Give a number of tasks to generate, such as 100." if manifest.env else "Name a file there."
        raise InputError(f"a share is taken from tasks.train, which names no rows. {fix}", f"tasks.{key}")
    shares = {other: share for other, share in tasks.held_out.items() if isinstance(share, float)}
    start = sum([*shares.values()][: [*shares].index(name)])
    # The training side reports and counts the rows that cannot be placed, if it reads them too.
    takes_bad_rows = not start and (source_key != "train" or (is_alone and not tasks.skip_bad_rows))
    share = Share(
        round(start, 12), round(start + size, 12), tasks.group_fields, f"tasks.{key}", takes_bad_rows
    )
    return _read(manifest, "eval", source_key, source, share, check)


def _read(
    manifest: Manifest, split: Split, key: str, source: Any, share: Share | None, check: Check
) -> TaskSet:
    settings, key = manifest.tasks, f"tasks.{key}"
    if isinstance(source, str) and source.endswith(FROM_PYTHON):
        raise InputError("this run's tasks were given in Python. Give them again.", key)
    if (is_generated := isinstance(source, int)) and not (manifest.env and manifest.has_rollouts(split)):
        raise InputError("only an env's tasks can be generated. For a share, write one such as 0.2.", key)
    agent = manifest.agent_source
    is_built_in = isinstance(agent, MultiTurnSettings) and not isinstance(agent, ExternalEnvSettings)
    has_own_agent = agent is not None and not is_built_in
    return load_split(
        manifest.env,
        split,
        source,
        settings.fields,
        partial(check, is_generated),
        settings.skip_bad_rows,
        RowUse(not manifest.has_rollouts(split), settings.min_reward, split == "eval", has_own_agent),
        key=key,
        share=share,
    )
