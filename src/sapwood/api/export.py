"""`sapwood export`: writing a run's weights to a new folder, atomically."""

import asyncio
import tempfile
from pathlib import Path

from sapwood.config.backends import TinkerSettings
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.errors import InputError
from sapwood.core.interrupts import uninterrupted
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.checkpoints import MARKER
from sapwood.runs.files import fsync
from sapwood.runs.results import is_run
from sapwood.serving.model_source import INFERENCE_KEYS, check_override_keys, locate_model


async def export(
    run: Path, folder: Path, overrides: Overrides, *, merge: bool, role: str | None, latest: bool = False
) -> ChosenCheckpoint | None:
    """Export a run's or a checkpoint's weights as a PEFT adapter or, with `merge`, as a whole model.

    Return the checkpoint that it took.
    """
    folder = folder.resolve()
    if folder == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} is already in use, and nothing is overwritten. Name a new folder.")
    if not (is_run(run) or (run / MARKER).exists()):
        raise InputError(f"{run} is not a run folder, nor one of a run's checkpoints.")
    check_override_keys(overrides, (*INFERENCE_KEYS, "backend."), "an export")
    weights = locate_model(run, [*overrides, {"model": {"device": "cpu"}}], latest=latest)
    manifest = weights.manifest
    if not isinstance(manifest.backend, TinkerSettings):
        weights.check()
    if not role and any(role.trains_own_adapter for role in manifest.roles.values()):
        known = ", ".join(manifest.roles)
        raise InputError(f"the roles of {run} have different weights. Choose one with --role: {known}.")
    role = role or next((name for name, role in manifest.roles.items() if not role.frozen), DEFAULT_ROLE)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".sapwood-export-", dir=folder.parent)
    except OSError as error:
        raise InputError(f"cannot write to {folder.parent}: {error.strerror}.") from None
    with scratch:
        from sapwood.engine.builder import role_weights_path
        from sapwood.engine.model.export import write_export

        source = role_weights_path(manifest, weights.checkpoint, role)
        if source is None and not manifest.model.lora:
            source = Path(manifest.model.name)
        if source is None:
            raise InputError(f'"{role}" is frozen or has no adapter: its weights are {manifest.model.name}.')
        if isinstance(manifest.backend, TinkerSettings):
            from sapwood.backends.tinker.session import download_adapter

            (fetched := Path(scratch.name, "fetched")).mkdir()
            await download_adapter(manifest.backend, source, fetched)
            source = fetched
        draft = Path(scratch.name, "draft")
        draft.mkdir()
        await uninterrupted(
            asyncio.to_thread(write_export, manifest.model, source, draft, merge, manifest.sampling)
        )
        for path in (*draft.rglob("*"), draft):
            fsync(path)
        draft.rename(folder)  # which fails if anything has been put there since
    return weights.chosen
