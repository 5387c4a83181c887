"""The choice of a run's settings and checkpoint, when it is evaluated, served or exported."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.config.loading import RUN_MANIFEST, ManifestSource, load_manifest, manifest_file
from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError
from sapwood.runs.base_model import check_same_base, resolve_base_model
from sapwood.runs.checkpoint_rule import (
    ChosenCheckpoint,
    choose_checkpoint,
    describe_checkpoint,
    is_checkpoint,
)
from sapwood.runs.checkpoints import MARKER, verify_if_checkpoint
from sapwood.runs.folder import BORROWED, TRAINER
from sapwood.runs.results import Run, is_run

Overrides = Sequence[Mapping[str, Any]]
log = logging.getLogger(__name__)


def run_for_manifest(source: ManifestSource) -> Run | None:
    """Return the run that a manifest or a checkpoint belongs to, if any."""
    if source is None or isinstance(source, Mapping):
        return None
    if is_checkpoint(path := Path(source).expanduser()):
        return Run(path.resolve().parent.parent)
    file = manifest_file(source)
    return Run(file.parent) if file.name == RUN_MANIFEST and is_run(file.parent) else None


def open_manifest_or_run(
    source: ManifestSource, overrides: Overrides, *, latest: bool = False
) -> tuple[Manifest, Path | None]:
    """Load the settings and checkpoint of a run or of one of its checkpoints, or a manifest's and None."""
    if isinstance(source, str | os.PathLike) and (run := run_for_manifest(source)):
        named = Path(source).expanduser()
        return open_run(run, overrides, latest=latest, named=named if is_checkpoint(named) else None)
    manifest = resolve_base_model(load_manifest(source, *overrides), latest=latest)
    verify_if_checkpoint(manifest.model.adapter)
    return manifest, None


def open_run(
    run: Run, overrides: Overrides, *, latest: bool = False, named: Path | None = None
) -> tuple[Manifest, Path | None]:
    """Load a run's settings, and choose its checkpoint unless one is `named`.

    With stages, both are those of the latest stage.
    """
    run = Run(run.path.absolute()).latest  # an agent may change the working folder before the weights load
    saved = load_manifest(run.path / RUN_MANIFEST)
    requested = resolve_base_model(load_manifest(run.path / RUN_MANIFEST, *overrides))
    models = [override["model"] for override in overrides if isinstance(override.get("model"), Mapping)]
    model = requested.model
    wants_base = model.lora and model.adapter is None and any("adapter" in given for given in models)
    if model.base_url or wants_base:
        checkpoint = None
    elif _weights(model) == _weights(saved.model):
        if (run.path / TRAINER).exists() and run.checkpoint is None:
            where = f"{saved.backend.name} keeps its own in {run.path / TRAINER}."
            raise InputError(f"{run.path} has no checkpoint yet. {where}")
        checkpoint = choose_checkpoint(named or run.path, latest=latest).path
    else:
        # As a mere adapter to start from, a checkpoint would also replace the frozen roles' weights.
        adapter = Path(model.adapter) if model.adapter else None
        checkpoint = adapter if adapter and saved.roles and (adapter / MARKER).exists() else None
    verify_if_checkpoint(checkpoint or model.adapter)
    is_on_own_base = model.name == saved.model.name and not model.base_url
    if is_on_own_base and saved.model.lora and (checkpoint or model.adapter):
        check_same_base(run, model)
    if checkpoint and requested.roles != saved.roles:
        raise InputError(f"the checkpoints of {run.path} hold the roles that it was trained with.", "roles")
    if checkpoint and model.name != saved.model.name:
        names = (checkpoint, saved.model.name, model.name)
        log.warning("%s was trained on %s, and is put on %s. model.adapter=null leaves it off.", *names)
    return requested, checkpoint


def checkpoint_in_use(
    manifest: Manifest, checkpoint: Path | None, *, latest: bool
) -> ChosenCheckpoint | None:
    """Describe the run's checkpoint that these settings load, or return None for other weights."""
    path = checkpoint or Path(manifest.model.adapter or manifest.model.name)
    is_local = path.is_absolute() and not manifest.model.base_url
    # A run's copy of another's checkpoint has lost the evaluations that would describe it.
    if is_local and is_checkpoint(path) and path.parent.parent.parent.name != BORROWED:
        return describe_checkpoint(path)
    if latest:
        raise no_run_error()
    return None


def no_run_error() -> InputError:
    """Make the error for `--latest` where there are no checkpoints to choose among."""
    return InputError("--latest chooses among a run's checkpoints. Name a run, such as runs/NAME-1.")


def _weights(model: ModelSettings) -> str | None:
    return model.adapter if model.lora else model.name
