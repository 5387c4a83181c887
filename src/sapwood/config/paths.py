"""Making a manifest's paths absolute, so that it means the same from any folder and in a run's copy."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.config.tasks import is_hub_dataset

Rule = Callable[[Any, Sequence[Path]], Any]
"""Makes the paths in a value absolute. A value of the wrong type is left for validation to reject."""


def resolve_paths(settings: Mapping[str, Any], *folders: Path, is_remote: bool = False) -> dict[str, Any]:
    """Make the paths in unvalidated settings absolute.

    Each path is resolved against the first of `folders` in which it exists, or else against the first.
    `is_remote` means that `model.name` is a model's name at an endpoint, and not a path.
    """
    rules = {**_RULES, "model": _as_given} if is_remote else _RULES
    staged = _in_stages(settings, lambda stage: resolve_paths(stage, *folders))
    return {key: rules.get(key, _as_given)(value, folders) for key, value in staged.items()}


def set_working_folder(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Set `folder` as the working folder of the agent and of the runtime's command, unless they have one."""

    def with_folder(section: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**section, "folder": section.get("folder") or os.path.normpath(folder)}

    settings = _in_stages(settings, lambda stage: set_working_folder(stage, folder))
    rollout = settings.get("rollout")
    if isinstance(rollout, Mapping):
        runtime = rollout.get("runtime")
        if isinstance(runtime, Mapping) and "command" in runtime:
            settings["rollout"] = {**rollout, "runtime": with_folder(runtime)}
    if isinstance(agent := settings.get("agent"), Mapping):
        settings["agent"] = with_folder(agent)
    return settings


def strip_attribute(reference: str) -> str:
    """Strip `:name` from `file.py:name`. Other paths are returned unchanged."""
    file, colon, _ = reference.rpartition(".py:")
    return f"{file}.py" if colon else reference


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested settings, with `change` applied to every string value."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _in_stages(settings: Mapping[str, Any], change: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Apply `change` to each stage. `stages` is a list or, in an override, a mapping by stage number."""

    def changed(stage: Any) -> Any:
        return change(stage) if isinstance(stage, Mapping) and "stages" not in stage else stage

    if isinstance(stages := settings.get("stages"), Mapping):
        return {**settings, "stages": {number: changed(stage) for number, stage in stages.items()}}
    if isinstance(stages, list | tuple):
        return {**settings, "stages": [*map(changed, stages)]}
    return {**settings}


def _as_given(value: Any, folders: Sequence[Path]) -> Any:
    return value


def _section(bare: Rule = _as_given, /, **rules: Rule) -> Rule:
    """Make a rule from rules for some of a section's keys. `bare` applies to the section's shorthand."""

    def rule(value: Any, folders: Sequence[Path]) -> Any:
        if not isinstance(value, Mapping):
            return bare(value, folders)
        return {key: rules.get(key, _as_given)(item, folders) for key, item in value.items()}

    return rule


def _each(place: Rule) -> Rule:
    """Make a rule that applies `place` to one value, or to each value of a list or mapping."""

    def rule(value: Any, folders: Sequence[Path]) -> Any:
        if isinstance(value, Mapping):
            return {key: place(item, folders) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [place(item, folders) for item in value]
        return place(value, folders)

    return rule


def _file(value: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    # Unlike pathlib's, these two do not raise on an unknown user or an impossible name.
    paths = [os.path.normpath(folder / os.path.expanduser(value)) for folder in folders]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0])


def _program(name: Any, folders: Sequence[Path]) -> Any:
    return name if isinstance(name, str) and os.sep not in name else _file(name, folders)


def _model(name: Any, folders: Sequence[Path]) -> Any:
    """Resolve a model's name if it looks like a path or such a folder exists. Otherwise it is a hub name."""
    path = _file(name, folders)
    if isinstance(name, str) and not name.startswith((".", "/", "~")):
        return path if name and os.path.isdir(path) else name  # noqa: PTH112
    return path


def _data(name: Any, folders: Sequence[Path]) -> Any:
    """Resolve an offline dataset's name. A Minari dataset's id ends in its version, and may not be a path."""
    is_id = isinstance(name, str) and re.search(r"-v[0-9]+$", name)
    return _model(name, folders) if is_id else _file(name, folders)


def _data_section(value: Any, folders: Sequence[Path]) -> Any:
    expanded = {"name": value} if value and not isinstance(value, Mapping) else value
    return _section(name=_each(_data))(expanded, folders)


def _environment(value: Any, folders: Sequence[Path]) -> Any:
    return _section(databases=_file, corpus=_file)(_code(value, folders), folders)


def _code(value: Any, folders: Sequence[Path]) -> Any:
    """Resolve the functions that a section names, at any depth. Options and prompts are left alone."""
    if isinstance(value, Mapping):
        verbatim = ("options", "opening")
        return {key: item if key in verbatim else _code(item, folders) for key, item in value.items()}
    return [_code(item, folders) for item in value] if isinstance(value, list) else _function(value, folders)


def _reward(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, list | tuple):
        return [_reward(term, folders) for term in value]
    return _section(_function, name=_function, databases=_file)(value, folders)


def _function(value: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(value, str) or ":" not in value:
        return value
    module, _, name = value.rpartition(":")
    if module.endswith(".py"):
        return f"{_file(module, folders)}:{name}"
    # A module that lies beside the manifest must still be found from the run folder.
    sibling = _file(module.replace(".", os.sep) + ".py", folders)
    return f"{sibling}:{name}" if os.path.isfile(sibling) else value  # noqa: PTH113


def _held_out(value: Any, folders: Sequence[Path]) -> Any:
    has_names = type(value) is dict and not is_hub_dataset(value)
    return (_each(_tasks) if has_names else _tasks)(value, folders)


def _tasks(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, Mapping) and not is_hub_dataset(value):
        return value  # a DatasetDict, which a copy would make into named sets
    return _section(_file, dataset=_model)(value, folders)


_TEACHER = _section(_model, tokenizer=_model, chat_template=_file)
_RULES: Mapping[str, Rule] = {
    "model": _section(_model, name=_model, adapter=_file, chat_template=_file),
    "algorithm": _section(_function, name=_function, loss=_function, estimator=_function, teacher=_TEACHER),
    "tasks": _section(train=_tasks, eval=_held_out, eval_from=_tasks),
    "agent": _section(_function, folder=_file, tools=_code),
    "env": _environment,
    "reward": _reward,
    "rollout": _section(runtime=_section(folder=_file)),
    "sampler": _section(folder=_file),
    "backend": _section(folder=_file, python=_program),
    "drift": _section(prompts=_file, replay_prompts=_file),
    "population": _section(replay=_each(_file)),
    "callbacks": _code,
    "network": _code,
    "curriculum": _code,
    "data": _data_section,
    "self_play": _section(eval_against=_each(_file)),
    "skills": _section(policies=_each(_file)),
}
