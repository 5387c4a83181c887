"""`sapwood export`: writing a run's weights to a new folder, atomically, with a model card."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sapwood.api.hub import HubRepository
from sapwood.config.backends import TinkerSettings
from sapwood.core.episodes import DEFAULT_ROLE, Call
from sapwood.core.errors import InputError
from sapwood.core.interrupts import run_to_end, uninterrupted
from sapwood.core.transcripts import read_calls
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.checkpoints import MARKER
from sapwood.runs.episodes import episode_file, stored_steps
from sapwood.runs.files import fsync, read_rows
from sapwood.runs.model_card import MODEL_CARD, Library, model_card
from sapwood.runs.results import is_run
from sapwood.serving.model_source import INFERENCE_KEYS, ModelSource, check_override_keys, locate_model


@dataclass(frozen=True)
class ExportOptions:
    """What to export, and in which form."""

    format: Literal["hf", "gguf"] = "hf"
    merge: bool = False
    bits: int | None = None
    role: str | None = None
    latest: bool = False
    repository: HubRepository | None = None


@dataclass(frozen=True)
class Export:
    """What an export took, and where it was pushed."""

    chosen: ChosenCheckpoint | None
    url: str | None


def export(run: Path, folder: Path, overrides: Overrides, options: ExportOptions) -> Export:
    """Export a run's or a checkpoint's weights as a PEFT adapter, a transformers model or a GGUF file."""
    folder = folder.resolve()
    if folder == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} is already in use, and nothing is overwritten. Name a new folder.")
    if not (is_run(run) or (run / MARKER).exists()):
        raise InputError(f"{run} is not a run folder, nor one of a run's checkpoints.")
    if options.bits is not None and (options.format != "gguf" or options.bits not in (16, 8)):
        raise InputError("this is 16 or 8, and goes with --format gguf.", "--bits")
    check_override_keys(overrides, (*INFERENCE_KEYS, "backend."), "an export")
    weights = locate_model(run, [*overrides, {"model": {"device": "cpu"}}], latest=options.latest)
    if not isinstance(weights.manifest.backend, TinkerSettings):
        weights.check()
    if not options.role and any(role.trains_own_adapter for role in weights.manifest.roles.values()):
        known = ", ".join(weights.manifest.roles)
        raise InputError(f"the roles of {run} have different weights. Choose one with --role: {known}.")
    if options.repository:
        options.repository.check()
    run_to_end(_write(weights, folder, options))
    return Export(weights.chosen, options.repository.push(folder) if options.repository else None)


async def _write(weights: ModelSource, folder: Path, options: ExportOptions) -> None:
    manifest = weights.manifest
    role = options.role or next(
        (name for name, role in manifest.roles.items() if not role.frozen), DEFAULT_ROLE
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".sapwood-export-", dir=folder.parent)
    except OSError as error:
        raise InputError(f"cannot write to {folder.parent}: {error.strerror}.") from None
    with scratch:
        from sapwood.engine.builder import role_weights_path
        from sapwood.engine.model.export import write_export, write_gguf_export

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
        model, sampling = manifest.model, manifest.sampling
        if options.format == "gguf":
            calls = _latest_calls(weights.chosen.run.path) if weights.chosen else []
            writing = asyncio.to_thread(
                write_gguf_export, model, source, draft, options.bits or 16, sampling, calls
            )
        else:
            writing = asyncio.to_thread(write_export, model, source, draft, options.merge, sampling)
        await uninterrupted(writing)
        (draft / MODEL_CARD).write_text(_card(weights, options), encoding="utf-8")
        for path in (*draft.rglob("*"), draft):
            fsync(path)
        draft.rename(folder)  # which fails if anything has been put there since


def _card(weights: ModelSource, options: ExportOptions) -> str:
    library: Library = "peft" if weights.manifest.model.lora and not options.merge else "transformers"
    notes = [f"These are the weights of the role `{options.role}`."] if options.role else []
    if options.format == "gguf":
        library = "gguf"
        notes.append(
            f"The file has {'8 bits (Q8_0)' if options.bits == 8 else '16 bits (F16)'} for each weight."
        )
    repository = options.repository.name if options.repository else None
    return model_card(weights.manifest, weights.chosen, library, repository, notes)


def _latest_calls(run: Path) -> list[Call]:
    """Read the model calls of a run's last training episodes and of its last held-out ones."""
    files = [episode_file(run, split, step) for split, step in dict(stored_steps(run)).items()]
    return [call for file in files for row in read_rows(file) if "calls" in row for call in read_calls(row)]
