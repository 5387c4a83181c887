"""The fingerprint of all that decides a held-out score besides the weights, and acting on its change."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sapwood.config.classic import ClassicManifest
from sapwood.config.manifest import Manifest
from sapwood.config.rewards import RewardTerm, held_out_reward
from sapwood.config.section import Section
from sapwood.core.redaction import redact_settings
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.checksums import (
    file_checksum,
    folder_checksum,
    function_checksum,
    source_checksum,
    source_file,
    value_checksum,
)
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import read_rows
from sapwood.runs.folder import RunFolder
from sapwood.runs.results import EVALS, Run
from sapwood.runs.saved_manifest import FROM_PYTHON, as_plain

_ROLLOUT_KEYS = ("timeout", "reward_timeout", "max_turns", "history", "failure_reward")
_MODEL_KEYS = ("quantize", "context", "chat_template", "chat_template_kwargs", "images")
_MODEL_FILES = ("config.json", "tokenizer*.json", "chat_template.*")
_DATA_FOLDERS = ("databases", "corpus")
_NEWER_REWARD_DEFAULTS = (("split", None), ("group", False), ("method", "pointwise"))
"""Stored fingerprints were made without these keys, so each counts only where it has another value."""
log = logging.getLogger(__name__)


def evaluation_fingerprint(manifest: Manifest | ClassicManifest, graders: Iterable[str] = ()) -> str:
    """Compute a manifest's fingerprint. `graders` has the checksums of the tasks' own tests."""
    settings: dict[str, Any] = {"eval": {**dict(manifest.eval), "every": None}}
    if isinstance(manifest, ClassicManifest):
        opponent = manifest.self_play and manifest.self_play.eval_against
        settings |= {
            "env": [manifest.env.name, manifest.env.options, manifest.env.wrappers],
            "table": manifest.table,
            "opponent": opponent and Path(opponent).name,  # the run's own copy is named for its content
        }
    else:
        settings["model"] = {key: getattr(manifest.model, key) for key in _MODEL_KEYS}
        if (base := Path(manifest.model.name)).is_absolute():
            settings["model_files"] = [folder_checksum(base, pattern) for pattern in _MODEL_FILES]
        if manifest.has_rollouts("eval"):
            settings["player"] = manifest.agent_source  # stored fingerprints were made with this key
            settings |= {key: getattr(manifest, key) for key in ("terminal", "reward", "sampling")}
            settings["rollout"] = {key: getattr(manifest.rollout, key) for key in _ROLLOUT_KEYS}
        else:
            settings["loss"] = [manifest.algorithm.name, manifest.supervised.loss_settings()]
    return value_checksum([redact_settings(_describe_settings(settings)), list(graders)])


def reward_fingerprint(manifest: Manifest | ClassicManifest) -> str:
    """Compute the fingerprint of what gives a manifest's held-out rewards, whichever model earns them."""
    graders: list[Any]
    if isinstance(manifest, ClassicManifest):
        graders = [manifest.env.name, manifest.env.options, manifest.env.wrappers, manifest.table]
    else:
        graders = [held_out_reward(manifest.reward), manifest.env, manifest.terminal]
    return value_checksum(redact_settings(_describe_settings(graders)))


def weights_to_reevaluate(run: Run) -> dict[int, Path | None]:
    """Return, by step, the evaluated weights that a run still has. None stands for those it began with."""
    evaluated = {row["step"] for row in read_rows(run.path / EVALS)}
    kept = Checkpoints(run.path).kept()
    intact = {each.step: each.path for each in kept if each.step in evaluated and not each.find_damage()}
    # With no checkpoint the run starts again, and measures its own baseline.
    return {**({0: None} if 0 in evaluated and kept else {}), **intact}


def replace_evaluations(
    run: Run,
    fingerprint: str,
    evaluations: Mapping[int, Evaluation],
    episodes: Mapping[int, Iterable[dict[str, Any]]],
) -> None:
    """Replace a run's evaluations by those that were measured under another fingerprint."""
    folder = RunFolder(run.path)
    folder.result = run.result
    kept = folder.replace_evaluations(evaluations, episodes)
    folder.update(evaluation_fingerprint=fingerprint, graded_since=folder.result.steps)
    log.warning(
        "The grader, or how held-out tasks are run, has changed since %s was evaluated. The steps that "
        "were measured anew are: %s. The old scores move to %s, and the old training rewards stay.",
        run.path,
        ", ".join(map(str, evaluations)) or "none",
        kept,
    )


def _describe_settings(value: Any, key: str = "") -> Any:
    """Return settings with the content of code and data in place of their paths."""
    if isinstance(value, Section | dict):
        section = {str(name): item for name, item in dict(value).items()}
        if isinstance(value, RewardTerm):
            section = dict(pair for pair in section.items() if pair not in _NEWER_REWARD_DEFAULTS)
        if section.get("command") and isinstance(folder := section.get("folder"), str):
            words = (Path(folder, str(word)) for word in section["command"])
            files = (word for word in words if word.is_relative_to(folder) and os.path.isfile(word))  # noqa: PTH113
            section["files"] = [*map(_file_fingerprint, files)]
        section.pop("folder", None)
        return {name: _describe_settings(item, name) for name, item in sorted(section.items())}
    if isinstance(value, list | tuple):
        return [_describe_settings(item, key) for item in value]
    if (plain := as_plain(value)) == FROM_PYTHON and callable(value):
        return function_checksum(value)
    if not isinstance(plain, str):  # a default of 300 is read back from a saved manifest as 300.0
        return int(plain) if isinstance(plain, float) and plain.is_integer() else plain
    if file := source_file(plain):
        return [plain.rpartition(":")[2], source_checksum(file)]
    if plain.startswith("/") and os.path.isfile(plain):  # noqa: PTH113 (it does not raise on a long prompt)
        return _file_fingerprint(Path(plain))
    return folder_checksum(Path(plain)) if key in _DATA_FOLDERS and Path(plain).is_dir() else plain


def _file_fingerprint(file: Path) -> str:
    if not os.access(file, os.R_OK):
        return file.name
    return source_checksum(file) if file.suffix == ".py" else file_checksum(file)
