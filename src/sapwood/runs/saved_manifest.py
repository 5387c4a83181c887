"""The manifest as a run folder keeps it, and what may change in it when the run resumes."""

import inspect
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.contracts.errors import InputError
from sapwood.manifest.loading import RUN_MANIFEST, load_manifest
from sapwood.manifest.schema import Manifest, is_given_in_python
from sapwood.manifest.strict_yaml import dump_yaml
from sapwood.runs.files import json_lines, write_atomically

log = logging.getLogger(__name__)
FROM_PYTHON = "<given in Python>"
# With another value for one of these, the checkpoint would not be that of the run which is asked for.
_FIXED = ("seed", "model.name", "model.lora", "algorithm.name", "roles", "train.tasks_per_step")


def save_manifest(manifest: Manifest, run: Path) -> None:
    settings = _settings(manifest)
    for split in ("train", "eval"):
        if is_given_in_python(rows := getattr(manifest.tasks, split)):
            (run / "tasks").mkdir(exist_ok=True)
            try:
                write_atomically(run / "tasks" / f"{split}.jsonl", (json_lines([row]) for row in rows))
            except (TypeError, ValueError):
                continue
            settings["tasks"][split] = f"tasks/{split}.jsonl"
    write_atomically(run / RUN_MANIFEST, dump_yaml(settings))


def check_resumable(manifest: Manifest, run: Path) -> None:
    """Refuses a change that would make it another run, and mentions every other."""
    for key, old, new in _changes(_settings(load_manifest(run / RUN_MANIFEST)), _settings(manifest)):
        if key.startswith(_FIXED):
            raise InputError(f"{run} was trained with {old!r}, and cannot resume with {new!r}.", key)
        if FROM_PYTHON not in (old, new):
            log.info("%s changes from %r to %r.", key, old, new)


def _settings(manifest: Manifest) -> dict[str, Any]:
    given = {"agent": _name(manifest.agent), "reward": _name(manifest.reward)}
    own = {key: _name(value) for key, value in manifest.algorithm}
    given["algorithm"] = manifest.algorithm.model_copy(update=own)
    tasks = {it: FROM_PYTHON for it in ("train", "eval") if is_given_in_python(getattr(manifest.tasks, it))}
    named = manifest.model_copy(update={**given, "tasks": manifest.tasks.model_copy(update=tasks)})
    return named.model_dump(mode="json")


def _name(function: Any) -> Any:
    """How a later command can find a function again. A script's own would run the script."""
    if not callable(function):
        return function
    module = inspect.getmodule(function)
    name, file = getattr(function, "__name__", ""), getattr(module, "__file__", None)
    if module and file and module.__name__ != "__main__" and vars(module).get(name) is function:
        return f"{file}:{name}"
    return FROM_PYTHON


def _changes(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new | old:
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new
