"""The manifest as a run folder keeps it: writing it, and reading it back as flat settings."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST
from sapwood.config.manifest import Manifest
from sapwood.config.migration import SAVED_IN
from sapwood.config.section import Section
from sapwood.config.strict_yaml import dump_yaml, parse_yaml
from sapwood.config.tasks import is_python_iterable
from sapwood.core.errors import InputError
from sapwood.core.redaction import WITHHELD, redact_settings
from sapwood.core.text_files import read_text
from sapwood.data.recorded.snapshots import RecordingSnapshot
from sapwood.runs.files import json_lines, write_atomically
from sapwood.runs.recording_snapshots import save_snapshot
from sapwood.runs.results import STAGES

FROM_PYTHON = "<given in Python>"
_SECTIONS_WITH_SECRETS = ("model.base_url", "agent", "reward", "rollout", "terminal", "sampler", "backend")
FlatSettings = Mapping[str, Any]
_FREE_FORM = {"options", "command", "args", "opening", "shape", "processor", "chat_template_kwargs"}
_SECRET_NAME = re.compile(r"key|pass|secret|token(?!s)|pin\b", re.IGNORECASE)
_URL = re.compile(r"://(?:[^\s/?#]*@)?([^\s/?#]*)(\S*)")


def save_manifest(manifest: Manifest | ClassicManifest, run: Path, root: Path | None = None) -> None:
    """Write a run's manifest into its folder. For a stage, `root` is the whole run's."""
    if isinstance(manifest, ClassicManifest):
        _write_settings(as_plain(manifest), run)
        return
    settings, stages = _with_tasks_saved(manifest, run), os.path.normpath((root or run).absolute() / STAGES)
    for key in ("name", "adapter"):  # an earlier stage's weights move with the run
        if Path(weights := settings["model"][key] or "").is_relative_to(stages):
            settings["model"][key] = os.path.join(os.curdir, os.path.relpath(weights, run))  # noqa: PTH118
    _write_settings(settings, run)


def save_stages(manifests: Sequence[Manifest], run: Path) -> None:
    """Write the manifest of a run that trains in stages."""
    stages = [_with_tasks_saved(manifest, run, f"-{number}") for number, manifest in enumerate(manifests)]
    _write_settings({"version": manifests[0].version, "stages": stages}, run)


def _write_settings(settings: dict[str, Any], run: Path) -> None:
    """Write settings without their API keys, and with the folder that their paths are relative to."""
    saved = {**redact_settings(settings), SAVED_IN: os.path.normpath(run.absolute())}
    write_atomically(run / RUN_MANIFEST, dump_yaml(saved))


def _with_tasks_saved(manifest: Manifest, run: Path, suffix: str = "") -> dict[str, Any]:
    def saved(key: str, rows: Any) -> Any:
        if isinstance(rows, RecordingSnapshot):
            save_snapshot(rows, run)
        elif is_python_iterable(rows):
            (run / "tasks").mkdir(exist_ok=True)
            name = f"tasks/{key}{suffix}.jsonl"
            with suppress(TypeError, ValueError):  # rows that JSON cannot hold get a placeholder
                write_atomically(run / name, (json_lines([row]) for row in rows))
                return name
        return rows

    return as_saved(manifest.model_copy(update={"tasks": manifest.tasks.with_sources(saved)}))


def check_nothing_from_python(manifest: Section, within: str | tuple[str, ...] = "") -> None:
    """Raise InputError if a saved manifest has a placeholder for a Python object or a secret."""
    for key, value in _leaf_values(manifest):
        if key.startswith(within) and isinstance(value, str) and value == FROM_PYTHON:
            raise InputError("this was given in Python, and the run could not keep it. Give it again.", key)
        is_needed = key.startswith(within) or key.startswith(_SECTIONS_WITH_SECRETS)
        if is_needed and isinstance(value, str) and WITHHELD in value:
            fix = "Give it again, or resume from the project's manifest."
            raise InputError(f"the run did not keep the key that this held. {fix}", key)


def check_importable(manifest: Manifest, who: str) -> None:
    """Raise InputError unless another process could load the run's code from its saved manifest."""
    saved = as_saved(manifest)
    for key, value in _leaf_values({key: saved[key] for key in ("agent", "env", "reward")}):
        if isinstance(value, str) and value == FROM_PYTHON:
            raise InputError(f"{who} must be able to import it. Name it as file.py:name.", key)
    for key in ("agent", "env", "reward", "rollout"):
        if redact_settings(saved[key]) != saved[key]:
            fix = "Name its variable in api_key_env, or write ${NAME} in the URL."
            raise InputError(f"{who} read the saved manifest, which keeps no key. {fix}", key)


def _leaf_values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Section | dict | list):
        for name, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _leaf_values(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def as_plain(value: Any, is_option: bool = False) -> Any:
    """Convert settings to what YAML can hold, with a name or a placeholder for each Python object.

    An environment's option is kept only if it would be read back the same, as a tuple would not.
    """
    if isinstance(value, Section | dict):
        return {key: as_plain(item, is_option or key == "options") for key, item in dict(value).items()}
    if isinstance(value, list) or (isinstance(value, tuple) and not is_option):
        return [as_plain(item, is_option) for item in value]
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if type(value) in (str, int, float, bool, type(None)):
        return value
    return _importable_name(value) if callable(value) and not is_option else FROM_PYTHON


def as_saved(manifest: Manifest) -> dict[str, Any]:
    """Convert a language-model run's manifest to the settings that are saved."""
    given: dict[str, Any] = dict.fromkeys(code := ("agent", "env", "reward", "callbacks"))
    algorithm_keys = {key: _importable_name(value) for key, value in manifest.algorithm}
    given["algorithm"] = manifest.algorithm.model_copy(update=algorithm_keys)
    tasks = manifest.tasks.with_sources(lambda _, rows: FROM_PYTHON if is_python_iterable(rows) else rows)
    named = manifest.model_copy(update={**given, "tasks": tasks})
    return named.model_dump(mode="json") | {key: as_plain(getattr(manifest, key)) for key in code}


def _importable_name(function: Any) -> Any:
    """Return the `file.py:name` by which a later command can find a function again, or a placeholder.

    A script's own function has none, since importing it would run the script.
    """
    if not callable(function):
        return function
    module = inspect.getmodule(function)
    name, file = getattr(function, "__name__", ""), getattr(module, "__file__", None)
    if module and file and module.__name__ != "__main__" and vars(module).get(name) is function:
        return f"{file}:{name}"
    return FROM_PYTHON


def read_settings(run: Path) -> FlatSettings:
    """Read a run's saved settings, under the dotted keys that an override takes.

    They are not validated, so that those of any version can be redacted.
    """
    if not (file := run / RUN_MANIFEST).exists():
        return {}
    return _parse_settings(read_text(file, max_megabytes=16), str(file))


def without_secrets(settings: FlatSettings) -> FlatSettings:
    """Withhold the settings that may hold a secret.

    Sapwood's own settings only name a key's variable, but a key can be typed into any free-form setting.
    """

    def redacted(key: str, value: Any) -> Any:
        if _FREE_FORM.isdisjoint(key.split(".")):
            return _without_paths_of_urls(value)
        is_harmless = isinstance(value, int | float | None) and not _SECRET_NAME.search(key)
        return value if is_harmless or value in ([], {}) else WITHHELD

    return {key: redacted(key, value) for key, value in settings.items()}


def with_hosts_only(text: str) -> str:
    """Cut each URL in a text down to its host.

    Any other part of a URL may be a secret. So may what looks like the host, if an @ comes later.
    """
    return _URL.sub(lambda found: f"://{WITHHELD if '@' in found[2] else found[1]}", text)


def _without_paths_of_urls(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_without_paths_of_urls, value)]
    return with_hosts_only(value) if isinstance(value, str) else value


@lru_cache(maxsize=1024)
def _parse_settings(text: str, source: str) -> FlatSettings:
    return {key: value for key, value in _flatten(parse_yaml(text, source), "") if key not in ("", SAVED_IN)}


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
