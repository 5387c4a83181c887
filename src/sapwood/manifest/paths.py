"""Making a manifest's paths absolute, so that it means the same from any folder and in a run's copy."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


def anchor(settings: Mapping[str, Any], *folders: Path, is_remote: bool = False) -> dict[str, Any]:
    """Each path goes under the first folder where it exists, or else under the first.

    `is_remote` says that the model's name is an endpoint's, and no path.
    """
    anchored = _in_stages(settings, lambda stage: anchor(stage, *folders))
    for key, rule in (("agent", _function), ("reward", _reward)):
        if key in anchored:
            anchored[key] = rule(anchored[key], folders)
    if isinstance(agent := anchored.get("agent"), Mapping):
        anchored["agent"] = _by_key(agent, folders, folder=_file, tools=_code)
    if isinstance(tasks := anchored.get("tasks"), Mapping):
        anchored["tasks"] = {split: _tasks(split, source, folders) for split, source in tasks.items()}
    if isinstance(algorithm := anchored.get("algorithm"), Mapping):
        anchored["algorithm"] = _by_key(
            algorithm, folders, loss=_function, estimator=_function, teacher=_model
        )
    anchored |= {key: _code(anchored[key], folders) for key in _HOLD_CODE & anchored.keys()}
    if isinstance(env := anchored.get("env"), Mapping):
        anchored["env"] = _by_key(env, folders, databases=_file, corpus=_file)
    if isinstance(backend := anchored.get("backend"), Mapping):
        anchored["backend"] = _by_key(backend, folders, folder=_file, python=_program)
    if isinstance(sampler := anchored.get("sampler"), Mapping):
        anchored["sampler"] = _by_key(sampler, folders, folder=_file)
    anchored = _in_runtime(anchored, lambda runtime: _by_key(runtime, folders, folder=_file))
    for section, (key, place) in _PLACES.items():
        if isinstance(own := anchored.get(section), Mapping):
            anchored[section] = {**own, key: _each(own[key], place, folders)} if key in own else own
        elif own and section == "data":
            anchored[section] = {key: _each(own, place, folders)}
    if is_remote:
        return anchored
    if isinstance(model := anchored.get("model"), Mapping):
        anchored["model"] = _by_key(model, folders, name=_model, adapter=_file, chat_template=_file)
    elif model is not None:
        anchored["model"] = _model(model, folders)
    return anchored


def place_command(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Gives an agent's section, or a runtime's program, that has no folder yet this one."""

    def placed(section: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**section, "folder": section.get("folder") or os.path.normpath(folder)}

    settings = _in_stages(settings, lambda stage: place_command(stage, folder))
    settings = _in_runtime(settings, lambda runtime: placed(runtime) if "command" in runtime else runtime)
    return {**settings, "agent": placed(it)} if isinstance(it := settings.get("agent"), Mapping) else settings


def _in_runtime(settings: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    if isinstance(rollout := settings.get("rollout"), Mapping) and isinstance(
        rollout.get("runtime"), Mapping
    ):
        return {**settings, "rollout": {**rollout, "runtime": change(rollout["runtime"])}}
    return settings


def _by_key(
    section: Mapping[str, Any], folders: Sequence[Path], **rules: Callable[[Any, Sequence[Path]], Any]
) -> dict[str, Any]:
    return {key: rules[key](it, folders) if key in rules else it for key, it in section.items()}


def _in_stages(settings: Mapping[str, Any], change: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """`stages` is a list, or in an override some stages by their numbers."""

    def changed(stage: Any) -> Any:
        return change(stage) if isinstance(stage, Mapping) and "stages" not in stage else stage

    if isinstance(stages := settings.get("stages"), Mapping):
        return {**settings, "stages": {number: changed(stage) for number, stage in stages.items()}}
    return (
        {**settings, "stages": [*map(changed, stages)]} if isinstance(stages, list | tuple) else {**settings}
    )


def _file(value: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    # Unlike pathlib's, these two do not raise on an unknown user or an impossible name.
    paths = [os.path.normpath(folder / os.path.expanduser(value)) for folder in folders]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0])


def _program(name: Any, folders: Sequence[Path]) -> Any:
    return name if isinstance(name, str) and os.sep not in name else _file(name, folders)


def _tasks(split: str, source: Any, folders: Sequence[Path]) -> Any:
    if split == "fields":
        return source
    if isinstance(source, Mapping) and "dataset" in source:
        return {**source, "dataset": _model(source["dataset"], folders)}
    return _file(source, folders)


def _model(name: Any, folders: Sequence[Path]) -> Any:
    """A name is the hub's unless it is written like a path, or there is such a folder."""
    path = _file(name, folders)
    if isinstance(name, str) and not name.startswith((".", "/", "~")):
        return path if name and os.path.isdir(path) else name  # noqa: PTH112
    return path


def _each(value: Any, place: Callable[[Any, Sequence[Path]], Any], folders: Sequence[Path]) -> Any:
    if isinstance(value, Mapping):
        return {key: place(it, folders) for key, it in value.items()}
    return [place(it, folders) for it in value] if isinstance(value, list | tuple) else place(value, folders)


def _data(name: Any, folders: Sequence[Path]) -> Any:
    """A Minari data set's id ends in its version."""
    is_id = isinstance(name, str) and re.search(r"-v[0-9]+$", name)
    return _model(name, folders) if is_id else _file(name, folders)


def _code(value: Any, folders: Sequence[Path]) -> Any:
    """The functions that a section names, however deep. Options and prompts are the user's own."""
    if isinstance(value, Mapping):
        return {key: it if key in ("options", "opening") else _code(it, folders) for key, it in value.items()}
    return [_code(it, folders) for it in value] if isinstance(value, list) else _function(value, folders)


def _reward(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, list | tuple):
        return [_reward(it, folders) for it in value]
    if isinstance(value, Mapping):
        return _by_key(value, folders, name=_function, databases=_file)
    return _function(value, folders)


def _function(value: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(value, str) or ":" not in value:
        return value
    module, _, name = value.rpartition(":")
    if module.endswith(".py"):
        return f"{_file(module, folders)}:{name}"
    # A module that lies beside the manifest must still be found from the run folder.
    beside = _file(module.replace(".", os.sep) + ".py", folders)
    return f"{beside}:{name}" if os.path.isfile(beside) else value  # noqa: PTH113


_HOLD_CODE = {"env", "network", "curriculum"}
_PLACES = {
    "data": ("name", _data),
    "self_play": ("eval_against", _file),
    "skills": ("policies", _file),
    "population": ("replay", _file),
}
